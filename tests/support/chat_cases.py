"""The recorded chat cases and family turns of the outside data, and how an answer is judged.

The tests and `benchmarks/families.py` share this, so that a published score means what a test does.
"""

import json
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import cycle
from pathlib import Path

from transformers import AutoTokenizer

from detok import Tokenizer
from tests.support.stand_ins import family_source

BATCHINGS = {"one id a step": [1], "uneven steps": [2, 5, 1, 3], "one step": [1 << 20]}
"""How many ids the engine sends in each step, over and over."""

_NEXT_ROLE = {"glm": {"stop": "<|user|>", "tool_calls": "<|observation|>"}}
"""GLM ends a reply with the next role's token, which its template writes with the next message."""


@dataclass(frozen=True)
class Case:
    """A request, the reply that the engine emits, and what a client must get."""

    name: str
    group: str
    """The kind of fault, or the family of a turn."""
    folder: Path
    """Has a tokenizer, or the `tokens.json` from which to make a stand-in."""
    template: Path | None
    """As `--chat-template`."""
    request: dict
    reply: str
    expect: dict
    collected_only: bool = False

    @cached_property
    def reply_ids(self):
        return tokenizer_of(self.folder).encode(self.reply, add_special_tokens=False)


@dataclass
class Answer:
    """What a client has in the end, whether it was collected or streamed."""

    content: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)
    """Each has a `name`, and its `arguments` as JSON text."""
    finish_reason: str | None = None
    prompt: str = ""
    error: str | None = None

    @classmethod
    def of_choices(cls, choices):
        """Joins the choices of OpenAI's chunks. A collected reply is a single one."""
        answer, calls = cls(), {}
        for choice in choices:
            piece = choice.get("message") or choice.get("delta") or {}
            answer.content += piece.get("content") or ""
            answer.reasoning += piece.get("reasoning") or ""
            answer.finish_reason = choice.get("finish_reason") or answer.finish_reason
            for position, call in enumerate(piece.get("tool_calls") or ()):
                joined = calls.setdefault(
                    call.get("index", position), {"name": "", "arguments": ""}
                )
                for key in joined:
                    joined[key] += (call.get("function") or {}).get(key) or ""
        answer.calls = list(calls.values())
        return answer


@cache
def source_of(folder):
    """The tokenizer as transformers has it: the real vocabulary if there is one."""
    if (folder / "tokenizer.json").exists():
        return AutoTokenizer.from_pretrained(folder)
    return family_source(folder)


@cache
def tokenizer_of(folder):
    return Tokenizer(source_of(folder), speed_up=False)


def load_chat_cases(data):
    cases = []
    for line in _read_lines(data / "chat-cases.jsonl"):
        options = dict(zip(line["serve_args"][::2], line["serve_args"][1::2], strict=True))
        template = options.pop("--chat-template", None)
        assert not options and line["expect"].pop("status") == 200
        cases.append(
            Case(
                name=line["name"],
                group=line["kind"],
                folder=data / "tokenizers" / line["tokenizer"],
                template=template and data / template,
                request=line["request"],
                reply=line["reply"],
                expect=line["expect"],
                collected_only=line.get("collected_only", False),
            )
        )
    return cases


def load_turns(data):
    files = sorted(data.glob("families/*/turns.jsonl"))
    return [_case_of_turn(file.parent, turn) for file in files for turn in _read_lines(file)]


def _case_of_turn(folder, turn):
    assistant = turn["assistant"]
    calls = [call["function"] for call in assistant.get("tool_calls", ())]
    # DeepSeek V3.1's template takes arguments only as text.
    calls = [_parsed(call) if isinstance(call["arguments"], str) else call for call in calls]
    finish_reason = "tool_calls" if calls else "stop"
    request = {name: turn[name] for name in ("messages", "tools")}
    return Case(
        name=f"{folder.name}/{Path(turn['template']).stem}/{turn['case']}",
        group=folder.name,
        folder=folder,
        template=folder / turn["template"],
        request=request | {"chat_template_kwargs": turn["variables"]},
        # A template may write a newline after the end of the turn, where a model has stopped.
        reply=turn["reply"].removesuffix("\n")
        + _NEXT_ROLE.get(folder.name, {}).get(finish_reason, ""),
        expect={
            "content": assistant["content"],
            "reasoning": assistant.get("reasoning_content"),
            "calls": calls,
            "finish_reason": finish_reason,
        },
    )


def _read_lines(path):
    with path.open(encoding="utf-8") as file:
        return list(map(json.loads, file))


def in_steps(token_ids, sizes):
    steps, start = [], 0
    for size in cycle(sizes):
        if start >= len(token_ids):
            return steps
        steps.append(token_ids[start : start + size])
        start += size


def faults(expect, answer, *, trim=False):
    """How `answer` falls short. `trim` forgives white space around content and reasoning."""
    if answer.error:
        return [answer.error]
    found = [
        f"the prompt lacks {text!r}"
        for text in expect.get("prompt_has", ())
        if text not in answer.prompt
    ]
    for name in ("content", "reasoning", "finish_reason"):
        wanted, got = expect.get(name) or "", getattr(answer, name) or ""
        if name in expect and (got.strip() != wanted.strip() if trim else got != wanted):
            found.append(f"{name} is {got!r}, not {wanted!r}")
    if "calls" in expect and not _is_same(list(map(_parsed, answer.calls)), expect["calls"]):
        found.append(f"calls are {answer.calls}, not {expect['calls']}")
    return found


def _parsed(call):
    try:
        return call | {"arguments": json.loads(call["arguments"])}
    except ValueError:
        return None


def _is_same(one, other):
    """As JSON values. To Python, `True` is 1."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_is_same(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return one == other and isinstance(one, bool) == isinstance(other, bool)
