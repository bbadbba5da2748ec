"""What a drain waits for."""

from gateway.errors import draining
from tests.support.memory_engine import HANG, chained


def test_a_resumable_stream_is_awaited_until_its_reply_has_ended(gateway, engine):
    engine.script = lambda request: [*chained(request)[:1], HANG]
    reply = gateway.start("/v1/generate", {"prompt": "Hi", "max_tokens": 4, "resumable": True})
    reply.delay_sends()
    gateway.call(lambda: gateway.parts.admission.end_all(draining()))
    assert b"event: error" in reply.body
    assert not reply.is_done
    assert gateway.parts.resumable.awaits_readers

    reply.read_on()
    assert reply.is_done
    assert not gateway.parts.resumable.awaits_readers
