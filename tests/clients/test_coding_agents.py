"""Sessions in the shape that Codex's source and Claude Code's manual give. Neither program runs."""

import itertools
import json

from tests.support.anthropic_api import folded
from tests.support.responses import checked_events, events_of, text_of
from tests.support.weather import call, offered_tools

PATCH = '*** Begin Patch\n*** Add File: a.py\n+print("é")\n*** End Patch\n'
TOO_LONG = "x" * 5000


def takes(name):
    properties = {name: {"type": "string"}}
    return {"type": "object", "properties": properties, "required": [name]}


def function(name, parameter):
    return {"type": "function", "name": name, "strict": False, "parameters": takes(parameter)}


def play(model, *replies):
    thoughtful = (f"<think>Step {step}.</think>{reply}" for step, reply in enumerate(replies))
    model.play(lambda prompt: next(thoughtful))


def check_prompts_only_grow(model):
    """As the engine's prefix cache needs."""
    for step, (earlier, later) in enumerate(itertools.pairwise(model.prompts)):
        assert later.startswith(f"{earlier}<think>Step {step}.</think>")


CODEX = {
    "model": "toy",
    "instructions": "You write code.",
    "tools": [
        function("exec_command", "cmd"),
        {
            "type": "custom",
            "name": "apply_patch",
            "description": "Edits files.",
            "format": {"type": "grammar", "syntax": "lark", "definition": "start: /(.|\\n)+/"},
        },
        {"type": "namespace", "name": "mcp__docs", "description": "", "tools": [function("find", "word")]},
        {"type": "web_search", "external_web_access": False},
    ],
    "tool_choice": "auto",
    "parallel_tool_calls": False,
    "reasoning": {"effort": "medium", "summary": "auto"},
    "store": False,
    "stream": True,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "0199-session",
    "text": {"verbosity": "low"},
    "client_metadata": {"x-codex-installation-id": "1"},
}  # fmt: skip


def codex_says(role, text):
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}


def as_codex_keeps(item):
    """Without its id. Reasoning that has no content gets a null for it."""
    kept = {key: value for key, value in item.items() if key != "id"}
    return kept | {"content": item.get("content") or None} if item["type"] == "reasoning" else kept


def test_codex(model):
    history = [codex_says("developer", "No network."), codex_says("user", "Add a file.")]

    def turn(*new):
        history.extend(new)
        reply = model.gateway.http.post("/v1/responses", json=CODEX | {"input": history})
        assert "web_search" in reply.headers["x-ignored-fields"]
        response = checked_events(reply.content)[-1]["response"]
        assert response["status"] == "completed"
        assert response["usage"]["output_tokens"] == len(model.sampled[-1])
        history.extend(map(as_codex_keeps, response["output"]))
        thought, item = response["output"]
        assert thought["summary"][0]["text"] == f"Step {len(model.sampled) - 1}."
        return item

    def output(item, value):
        return {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": value}

    play(
        model,
        call("exec_command", {"cmd": "ls"}),
        call("mcp__docs__find", {"word": "print"}),
        call("apply_patch", {"input": PATCH}),
        "Done.",
        "Welcome.",
    )
    run = turn()
    assert (run["name"], json.loads(run["arguments"])) == ("exec_command", {"cmd": "ls"})
    find = turn(output(run, "b.py"))
    assert (find["namespace"], find["name"]) == ("mcp__docs", "find")
    patch = turn(output(find, [{"type": "input_text", "text": "A function."}]))
    assert (patch["type"], patch["input"]) == ("custom_tool_call", PATCH)
    assert text_of(turn(output(patch, "Added."))) == "Done."
    assert (
        text_of(turn(codex_says("developer", "Read only."), codex_says("user", "Thanks.")))
        == "Welcome."
    )

    check_prompts_only_grow(model)
    last = model.prompts[-1]
    assert list(offered_tools(last)) == ["exec_command", "apply_patch", "mcp__docs__find"]
    told = ("You write code.", "No network.", "b.py", "A function.", "Added.", "Read only.")
    assert sorted(told, key=last.index) == list(told)


def test_codex_learns_of_an_overflow_from_a_failed_response(model):
    body = CODEX | {"input": [codex_says("user", TOO_LONG)]}
    last = events_of(model.gateway.http.post("/v1/responses", json=body).content)[-1]
    assert last["type"] == "response.failed"
    assert last["response"]["error"]["code"] == "context_length_exceeded"


def ask_as_claude_code(model, messages, path="/v1/messages"):
    cached = {"cache_control": {"type": "ephemeral"}}
    billing = f"x-anthropic-billing-header: cc_version=2.1; cch={len(messages)};"
    body = {
        "model": "toy",
        "system": [{"type": "text", "text": billing}, {"type": "text", "text": "You write code."} | cached],
        "messages": messages,
        "tools": [{"name": "Read", "description": "Reads a file.", "input_schema": takes("file_path")}],
        "thinking": {"type": "adaptive"},
    }  # fmt: skip
    if path == "/v1/messages":
        body |= {"max_tokens": 32000, "stream": True, "metadata": {"user_id": "1"}}
        body |= {"output_config": {"effort": "high"}}
        body |= {
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
        }
    headers = {"anthropic-version": "2023-06-01", "anthropic-beta": "claude-code-20250219"}
    return model.gateway.http.post(f"{path}?beta=true", json=body, headers=headers)


def test_claude_code(model):
    history = []

    def turn(content, reminder):
        history.extend(
            [{"role": "user", "content": content}, {"role": "system", "content": reminder}]
        )
        count = ask_as_claude_code(model, history, "/v1/messages/count_tokens").json()
        message = folded(ask_as_claude_code(model, history))
        assert count["input_tokens"] == len(model.engine.last["token_ids"])
        for block in message["content"]:
            if block["type"] == "tool_use":
                block["input"] = json.loads(block["input"])
        history.append({"role": "assistant", "content": message["content"]})
        return message["stop_reason"], message["content"][1:]

    reads = [call("Read", {"file_path": name}) for name in ("a.py", "b.py")]
    play(model, "\n".join(reads), "Only a.py is there.", "Welcome.")
    ending, (a, b) = turn("Read both.", "Plan first.")
    assert ending == "tool_use"
    assert [a["input"], b["input"]] == [{"file_path": "a.py"}, {"file_path": "b.py"}]
    results = [
        {
            "type": "tool_result",
            "tool_use_id": a["id"],
            "content": [{"type": "text", "text": "pass"}],
        },
        {
            "type": "tool_result",
            "tool_use_id": b["id"],
            "content": "No such file.",
            "is_error": True,
        },
    ]
    ending, (text,) = turn(results, "The list is empty.")
    assert (ending, text["text"]) == ("end_turn", "Only a.py is there.")
    turn("Thanks.", "The date changed.")

    check_prompts_only_grow(model)
    last = model.prompts[-1]
    told = (
        "You write code.",
        "Plan first.",
        "No such file.",
        "The list is empty.",
        "The date changed.",
    )
    assert sorted(told, key=last.index) == list(told)
    assert "billing" not in last


def test_claude_code_learns_of_an_overflow_from_its_wording(model):
    reply = ask_as_claude_code(model, [{"role": "user", "content": TOO_LONG}])
    error = reply.json()["error"]
    assert (reply.status_code, error["type"]) == (400, "invalid_request_error")
    assert error["message"].startswith("prompt is too long")
