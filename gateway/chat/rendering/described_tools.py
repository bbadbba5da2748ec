"""Tools, calls and results as plain text, for a template that has no place for them."""

from __future__ import annotations

import json
import re
from dataclasses import replace
from itertools import groupby

from gateway.chat.families import Calls
from gateway.chat.rendering.call_markup import write_calls
from gateway.chat.rendering.entries import SYSTEM_ROLES, Call, Entry
from gateway.chat.rendering.template import Json

TAGS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
EXAMPLE = Call("example01", "function_name", {"argument_name": "..."})


def with_description(entries: list[Entry], tools: list[Json], example: str) -> list[Entry]:
    """The history with the tools in its system message. `example` is `EXAMPLE` as it is written."""
    listing = "\n".join([_json(tool["function"]) for tool in tools])
    description = (
        f"You can call these functions:\n{listing}\n\nIf you need none, answer as usual. "
        "To call one, reply with only its name and arguments, in this form:\n"
        + _with_real_names(example, tools)
    )
    if not entries or entries[0].role not in SYSTEM_ROLES:
        return [Entry("system", description), *entries]
    return [replace(entries[0], text=f"{entries[0].text}\n\n{description}".lstrip()), *entries[1:]]


def calls_as_text(entries: list[Entry], markup: Calls, *, results_too: bool) -> list[Entry]:
    """Calls go into their reply's text, and the results in a row into one user message."""
    written: list[Entry] = []
    for is_result, run in groupby(entries, lambda entry: entry.role == "tool"):
        if is_result and results_too:
            results = list(run)
            texts = [f"<tool_response>\n{_defused(r.text)}\n</tool_response>" for r in results]
            written.append(Entry("user", "\n".join(texts), is_stored=results[0].is_stored))
        else:
            written += [_without_calls(entry, markup) for entry in run]
    return written


def _with_real_names(example: str, tools: list[Json]) -> str:
    """Those of the first tool that takes a string. A small model would copy made-up ones."""
    for tool in tools:
        properties = (tool["function"].get("parameters") or {}).get("properties")
        for key, schema in properties.items() if isinstance(properties, dict) else ():
            if isinstance(schema, dict) and schema.get("type") == "string":
                return _renamed(example, function_name=tool["function"]["name"], argument_name=key)
    return example


def _renamed(text: str, **names: str) -> str:
    return re.sub("|".join(names), lambda old: _json(names[old[0]])[1:-1], text)


def _without_calls(entry: Entry, markup: Calls) -> Entry:
    if entry.role != "assistant":
        return replace(entry, text=_defused(entry.text))
    if not entry.calls:
        return entry
    calls = write_calls([_defused_call(call, markup) for call in entry.calls], markup)
    return replace(entry, text=f"{entry.text}\n{calls}" if entry.text else calls, calls=[])


def _defused_call(call: Call, markup: Calls) -> Call:
    arguments = call.arguments
    if isinstance(arguments, str):
        arguments = _defused(arguments)
    elif markup.syntax in ("object", "json"):
        arguments = _json(arguments)
    return Call(call.id, _defused(call.name), arguments)


def _defused(text: str, bracket: str = "&lt;") -> str:
    """Where the tags are no tokens, only other letters can tell a user's from ours."""
    for tag in TAGS:
        start = tag[:-1]
        text = text.replace(start, bracket + start[1:])
    return text


def _json(value: object) -> str:
    return _defused(json.dumps(value, ensure_ascii=False), "\\u003c")
