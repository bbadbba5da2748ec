"""OpenAI's SDK over real sockets."""

import openai
import pytest

from harness.scripted import CUT

EOS = 1
HELLO = {"model": "toy", "messages": [{"role": "user", "content": "Hello"}]}


def test_a_chat_streamed_and_collected(sdk, engine, ids):
    engine.script = [*ids("<think>hm</think>Hello 철"), EOS]
    with sdk.chat.completions.stream(**HELLO) as stream:
        streamed = stream.get_final_completion()
    for reply in (streamed, sdk.chat.completions.create(**HELLO)):
        message = reply.choices[0].message
        assert (message.reasoning, message.content) == ("hm", "Hello 철")


def test_a_broken_stream_raises(sdk, engine):
    engine.script = [5, 6, 7, 0.05, CUT]
    with pytest.raises(openai.APIError, match="ended before"):
        list(sdk.chat.completions.create(**HELLO, stream=True))
    with pytest.raises(openai.InternalServerError):
        sdk.completions.create(model="toy", prompt="a")


def test_keep_alives_do_not_trouble_the_sdk(new_engine, new_gateway, ids):
    engine = new_engine()
    engine.script = [*ids("up"), 1.2, *ids(" down"), EOS]
    gateway = new_gateway([engine], "--keep-alive", "0.4")
    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none", max_retries=0) as sdk:
        chunks = sdk.completions.create(model="toy", prompt="a", stream=True)
        assert "".join(chunk.choices[0].text for chunk in chunks) == "up down"
