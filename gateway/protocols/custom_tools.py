"""OpenAI's custom tools, whose input is one text, for models that know only functions.

The model sees a function with one string parameter. The client sees that string alone. Nothing
here knows a wire format, so every protocol with such tools can use it.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from typing import Any, cast

from msgspec.structs import replace

from gateway.chat.messages import Message, Tool, ToolCall

_PARAMETER = "input"
_SYNTAXES = {"lark": "Lark grammar", "regex": "regular expression"}

_OPENING = re.compile(rf'\s*\{{\s*"{_PARAMETER}"\s*:\s*"')
_LONGEST_OPENING = 64
_STRING = re.compile(r'(?:[^"\\]++|\\.?)*+', re.DOTALL)
_HEX = "[0-9a-fA-F]"
_HIGH, _LOW = f"u[dD][89abAB]{_HEX}{{2}}", f"u[dD][c-fC-F]{_HEX}{{2}}"
_STRAY_BACKSLASH = re.compile(  # Also that of half a surrogate pair.
    rf'\\(?!["/bfnrt]|u(?![dD][89a-fA-F]){_HEX}{{4}}|{_HIGH}\\{_LOW}|(?<=\\{_HIGH}\\){_LOW})'
)
_OPEN_ESCAPE = re.compile(rf"(?:\\{_HIGH})?(?:\\(?:u{_HEX}{{0,3}})?)?\Z")
_LONGEST_ESCAPE = 12
_PROPER_END = re.compile(r'"\s*(?:\}\s*$|,\s*"|,?\s*$)')


def custom_tool(name: str, description: str | None, grammar: tuple[str, str] | None) -> Tool:
    """`grammar` is a syntax and a definition in it."""
    paragraphs = [description] if description else []
    if grammar:
        syntax, definition = grammar
        paragraphs.append(f"The input must match this {_SYNTAXES[syntax]}:\n{definition}")
    parameters = {
        "type": "object",
        "properties": {_PARAMETER: {"type": "string", "description": "The input, as plain text."}},
        "required": [_PARAMETER],
        "additionalProperties": False,
    }
    function = {"name": name, "description": "\n\n".join(paragraphs), "parameters": parameters}
    return Tool(name, parameters, {"type": "function", "function": function})


def custom_call(call_id: str | None, name: str, text: str) -> ToolCall:
    return ToolCall(call_id, name, {_PARAMETER: text})


def input_of(call: ToolCall) -> str:
    """The text that a call in a reply gives its custom tool."""
    assert isinstance(call.arguments, str)
    reader = InputReader()
    return reader.feed(call.arguments) + reader.finish()


def as_sent_back(custom_names: Collection[str], reply: Message) -> Message:
    """A reply as its client will repeat it, having seen only the input of each custom call."""
    parts = [
        custom_call(part.id, part.name, input_of(part))
        if isinstance(part, ToolCall) and part.name in custom_names
        else part
        for part in reply.parts
    ]
    return replace(reply, parts=tuple(parts))


class InputReader:
    """Takes a call's arguments in pieces, and gives its input in pieces, in linear time.

    Arguments that start with the one parameter stream. Any others are held until they end.
    """

    __slots__ = ("_held", "_state")

    def __init__(self) -> None:
        self._held: list[str] = []
        self._state = "opening"
        """Then "string" and "rest", or else "other"."""

    def feed(self, piece: str) -> str:
        self._held.append(piece)
        if self._state in ("rest", "other"):
            return ""
        text = "".join(self._held)
        self._held = [text]
        if self._state == "string":
            return self._read_string(text, 0)
        if opening := _OPENING.match(text, 0, _LONGEST_OPENING):
            self._state = "string"
            return self._read_string(text, opening.end())
        if len(text) >= _LONGEST_OPENING:
            self._state = "other"
        return ""

    def finish(self) -> str:
        """What was held back. Text that cannot be read is passed on as the model wrote it."""
        held = "".join(self._held)
        if self._state == "rest":
            return "" if _PROPER_END.match(held) else held
        return held if self._state == "string" else _input_of_other(held)

    def _read_string(self, text: str, position: int) -> str:
        end = cast(re.Match[str], _STRING.match(text, position)).end()
        body = text[position:end].replace("\\\\", "\\u005c")  # Now each backslash starts an escape.
        if end < len(text):
            self._state, self._held = "rest", [text[end:]]
        else:
            tail = cast(re.Match[str], _OPEN_ESCAPE.search(body, len(body) - _LONGEST_ESCAPE))
            body, self._held = body[: tail.start()], [tail[0]]
        body = _STRAY_BACKSLASH.sub(r"\\u005c", body)
        return cast(str, json.loads(f'"{body}"', strict=False))


def _input_of_other(arguments: str) -> str:
    """The parameter in a later place, or a lone string under any name or none."""
    try:
        value: Any = json.loads(arguments, strict=False)
        if isinstance(value, dict) and len(value) <= 1:
            value = next(iter(value.values()), "")
        elif isinstance(value, dict):
            value = value.get(_PARAMETER)
        if isinstance(value, str):
            value.encode()  # Raises for half of a surrogate pair.
            return value
    except (ValueError, RecursionError):
        pass
    return arguments
