"""Agent frameworks, at their defaults but for the address and key: loops.py and loops.js."""

import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from tests.support.weather import (
    ARGUMENTS,
    FIRST_THOUGHT,
    FORECAST,
    KEY,
    LAST_THOUGHT,
    call,
    offered_tools,
)

pytestmark = pytest.mark.tools

HERE = Path(__file__).parent
CHAINED = [
    "openai, chained",
    "agents, chained",
    "langchain, chained",
    "anthropic, tool runner",
    "@anthropic-ai/sdk, tool runner",
]
"""These send only what is new, after a response's or a message's id."""
CLIENTS = [
    *CHAINED,
    "openai",
    "anthropic",
    "agents",
    "pydantic-ai, responses",
    "pydantic-ai, messages",
    "langchain, responses",
    "langchain, messages",
    "litellm",
    "@ai-sdk/openai",
    "@ai-sdk/open-responses",
    "@ai-sdk/anthropic",
]
HIDE_REASONING = {"@ai-sdk/openai", "langchain, responses", "langchain, chained"}
"""These show only a summary, and do not ask for one by default."""
ENVIRONMENT = {
    "OPENAI_API_KEY": KEY,
    "ANTHROPIC_API_KEY": KEY,
    "DO_NOT_TRACK": "1",
    "OTEL_SDK_DISABLED": "true",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_OFFLINE_MODE": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "LITELLM_MODE": "PRODUCTION",  # Or it reads any .env file that it finds.
}


@pytest.fixture(scope="module")
def run_loop(tmp_path_factory):
    """One process for each language, so that a library loads once, and sees only `ENVIRONMENT`."""
    home = tmp_path_factory.mktemp("home")
    env = ENVIRONMENT | {"PATH": os.environ["PATH"], "HOME": str(home)}
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def run(name, url, stream):
        process = node if name.startswith("@") else python
        print(json.dumps([name, url, stream]), file=process.stdin, flush=True)
        result = json.loads(process.stdout.readline())
        assert "error" not in result, result["error"]
        return result

    with (
        subprocess.Popen([sys.executable, HERE / "loops.py"], env=env, **options) as python,
        subprocess.Popen(["node", HERE / "loops.js"], env=env, **options) as node,
    ):
        try:
            yield run
        finally:
            python.kill()
            node.kill()


def forecast(prompt):
    """Some clients take a typed answer as a call to a tool of their own."""
    if "<tool_response>" not in prompt:
        return f"<think>{FIRST_THOUGHT}</think>{call('get_weather', ARGUMENTS)}"
    own = [name for name in offered_tools(prompt) if name != "get_weather"]
    return f"<think>{LAST_THOUGHT}</think>{call(*own, FORECAST) if own else json.dumps(FORECAST)}"


def check_loop(model, result, client):
    thoughts = [] if client in HIDE_REASONING else [FIRST_THOUGHT, LAST_THOUGHT]
    assert result == {"answer": FORECAST, "thoughts": thoughts, "asked": ["Paris"]}
    first, last = model.prompts
    assert "get_weather" in offered_tools(first)
    assert first.count("Be brief.") == first.count("Weather in Paris?") == 1
    assert last == (
        f"{first}{forecast(first)}<|im_end|>\n"
        "<|im_start|>tool\n<tool_response>sunny, 21 °C</tool_response><|im_end|>\n"
        "<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "collected"])
@pytest.mark.parametrize("client", CLIENTS)
def test_a_tool_loop(model, run_loop, client, stream):
    model.play(forecast)
    check_loop(model, run_loop(client, model.gateway.url, stream), client)
    assert model.extends(1, 0) or client not in CHAINED


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "collected"])
@pytest.mark.parametrize("client", CLIENTS)
def test_a_tool_loop_in_a_conversation_is_token_exact(model, run_loop, client, stream):
    model.play(forecast)
    conversation = f"{model.gateway.url}/conversations/{uuid.uuid4()}"
    check_loop(model, run_loop(client, conversation, stream), client)
    (branch,) = model.gateway.http.get(conversation).json()["branches"]
    ids = branch["token_ids"]
    assert ids == model.engine.last["token_ids"] + model.sampled[-1]
    assert [ids[turn["start"] : turn["end"]] for turn in branch["turns"]] == model.sampled
