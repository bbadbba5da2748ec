"""Parses a reply with one format, on a tokenizer that has that format's markers as tokens."""

import json
import re
from functools import cache

from gateway.chat.events import MessageBuilder, PartDelta, PartEnd, PartStart
from gateway.chat.families import known_families, spellings
from gateway.chat.messages import ChatInput, Message, Text, Tool
from gateway.chat.parsing.base import TextOptions
from gateway.chat.parsing.family_format import FamilyFormat
from gateway.chat.rendering.base import Prompt
from tests.support.stand_ins import stand_in

MARKER = re.compile(
    r"<\|[^<>]+>|<[^<>]+\|>|<｜[^<>｜D]+｜>|｜DSML｜|\[[/A-Z_]+\]|\]<\]minimax\[>\["
    r"|</?(?:[a-z]+:)?(?:think|tool_call|arg_key|arg_value)>"
)
WITH_CALLS = [name for name, family in known_families().items() if family.calls]
ASKED = [Message("user", (Text("?"),))]


def tool(name, **properties):
    """A property is a schema, or the name of a type."""
    schemas = {k: {"type": v} if isinstance(v, str) else v for k, v in properties.items()}
    return Tool(name, {"type": "object", "properties": schemas}, {})


TOOLS = [
    tool("find", city="string", days="integer", tags="array", more="object", text="string"),
    tool("ping"),
]


class Replies:
    """Text becomes ids with its markers as tokens. What is inside ‹ and › has ordinary tokens."""  # noqa: RUF002

    def __init__(self, reply_format, tokenizer):
        self.format, self.tokenizer = reply_format, tokenizer

    def ids(self, text):
        ids = []
        for number, piece in enumerate(re.split("[‹›]", text)):
            if number % 2:
                ids += [self.tokenizer.byte_ids[byte] for byte in piece.encode()]
            else:
                ids += self.tokenizer.encode(piece, add_special_tokens=False)
        return ids

    def parser(self, prompt="", options=None, **chat):
        chat = ChatInput(**{"messages": ASKED, "tools": TOOLS} | chat)
        plan = self.format.plan_parsing(chat, Prompt([], prompt), options or TextOptions())
        return plan.make_parser()

    def parts(self, text, *, is_whole=True, prompt="", chat=None, **options):
        """Each part's kind, name and text."""
        parser = self.parser(prompt, TextOptions(**options), **chat or {})
        events = [event for i in self.ids(text) for event in parser.feed([i], "")]
        return parts_in(events + parser.finish([], "", is_whole=is_whole))

    def read(self, text, *, is_whole=True, prompt="", chat=None, **options):
        """The reasoning, the content and the calls, whose arguments are parsed."""
        parser, builder = (
            self.parser(prompt, TextOptions(**options), **chat or {}),
            MessageBuilder(),
        )
        builder.add(parser.finish(self.ids(text), "", is_whole=is_whole))
        message = builder.message()
        calls = [(call.name, json.loads(call.arguments)) for call in message.tool_calls]
        return message.reasoning, message.text, calls


@cache
def replies_of(name, *, special=False, words=()):
    """`words` are further tokens, which may span the edge of a delimiter."""
    family = known_families()[name]
    markers = {token: special for d in family.delimiters() for token in MARKER.findall(d)}
    tokenizer = stand_in(markers | {"<|other|>": True} | dict.fromkeys(words, False))
    return Replies(FamilyFormat(family, tokenizer), tokenizer)


def written(delimiter, **values):
    values = {"name": "find", "key": "text", "type": "true", "index": "0", "any": "x"} | values
    return re.sub(r"\{(\w+)\}", lambda match: values[match[1]], spellings(delimiter)[0])


def around_a_value(name):
    """What the family writes before and after the string that is a call's one argument."""
    calls = known_families()[name].calls
    if calls.argument:
        start = written(calls.argument.open, type=calls.string_type)
        end = written(calls.argument.close)
    elif calls.syntax == "literals":
        start, end = f"text{calls.assign}{calls.quote or chr(34)}", calls.quote or '"'
    else:
        start, end = '{"text": "', '"}'
    if calls.syntax == "object":
        start, end = f'{{"name": "find", "{written(calls.arguments_key)}": {start}', end + "}"
    start, end = written(calls.open) + start, end + written(calls.close)
    if calls.wrapper:
        start, end = written(calls.wrapper.open) + start, end + written(calls.wrapper.close)
    return start, end


def parts_in(events):
    """Fails unless each part starts, grows and ends before the next."""
    parts, is_open = [], False
    for event in events:
        assert is_open != isinstance(event, PartStart)
        if isinstance(event, PartStart):
            assert bool(event.call_id) == bool(event.name) == (event.kind == "call")
            parts.append([event.kind, event.name, ""])
        assert event.kind == parts[-1][0]
        if isinstance(event, PartDelta):
            parts[-1][2] += event.text
        is_open = not isinstance(event, PartEnd)
    assert not is_open
    return [tuple(part) for part in parts]
