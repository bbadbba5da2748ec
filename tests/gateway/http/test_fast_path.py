"""The fast path under a real socket that fills up."""

from harness.scripted import chain
from harness.servers import eventually
from tests.support.sse import read_events, unread_stream


def test_a_reader_that_falls_behind_gets_every_id_in_order(new_engine, new_gateway, toy):
    engine = new_engine()
    engine.context = 10**6
    gateway = new_gateway([engine], "--served-model-name", "long" * 250)
    output = chain([5], 20_000)
    engine.script = [step for i in range(0, 20_000, 100) for step in (*output[i : i + 100], 0.005)]
    body = {"prompt": [5], "n": 2, "max_tokens": 20_000, "stream": True, "return_token_ids": True}
    with unread_stream(gateway, "/v1/completions", body) as slow:
        eventually(lambda: gateway.metric("tokenwire_completion_tokens_total") > 16_000, 90)
        chunks = [event["data"] for event in read_events(slow) if "data" in event][:-1]
    for index in range(2):
        choices = [c for chunk in chunks for c in chunk["choices"] if c["index"] == index]
        assert [i for choice in choices for i in choice["token_ids"]] == output
        assert "".join(choice["text"] for choice in choices) == toy.decode(output)
        assert max(len(choice["token_ids"]) for choice in choices) > 100
