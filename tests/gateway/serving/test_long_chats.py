from types import SimpleNamespace

import pytest

from gateway.errors import UnavailableError
from gateway.http.connection import SCOPE_KEY
from gateway.http.exchange import Exchange
from tests.support.memory_gateway import MemoryGateway
from tests.support.sse import refusal

CHAT = "/v1/chat/completions"
OPEN = SimpleNamespace(writer=SimpleNamespace(is_closed=False))
ASK = {"role": "user", "content": "up"}


def test_a_chat_that_cannot_fit_is_refused_before_it_is_rendered(gateway):
    body = {"messages": [{"role": "user", "content": "x" * 10**6}]}
    error = refusal(gateway.http.post(CHAT, json=body))
    assert error.code == "context_length_exceeded" and "1000000 characters" in error.message


@pytest.mark.parametrize("path", [CHAT, f"/conversations/long{CHAT}"])
def test_a_long_thought_that_was_cut_goes_on_as_a_thought(toy, ids, path):
    thought = "<think>" + "Hello world " * 8000
    with MemoryGateway(toy) as gateway:
        (engine,) = gateway.add_model("long", toy, context_length=10**6).ready
        body = {"model": "long", "messages": [ASK]}
        engine.script = ids(thought)
        cut = gateway.http.post(path, json=body | {"max_tokens": len(engine.script)}).json()
        reply = (
            cut["choices"][0]["message"]
            if path != CHAT
            else {"role": "assistant", "content": thought}
        )

        engine.script = ids("up</think>down<|im_end|>")
        body |= {"messages": [ASK, reply], "continue_final_message": True}
        message = gateway.http.post(path, json=body).json()["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("up", "down")


def test_a_conversation_that_has_its_memory_is_read_on_in_a_full_budget(new_gateway):
    gateway = new_gateway()
    exchange = Exchange({"headers": [], SCOPE_KEY: OPEN}, None, None, gateway.parts.budget, None)
    with exchange.holding() as hold:
        hold(1 << 28)
        gateway.parts.budget.in_sockets = gateway.parts.budget.capacity
        hold(0)
        with pytest.raises(UnavailableError):
            hold(1)
