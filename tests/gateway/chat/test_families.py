import json

import pytest

from gateway.chat import dialect
from gateway.chat.events import EventWriter
from gateway.chat.parsing.base import ParsingPlan
from gateway.chat.parsing.plain import PlainFormat
from gateway.chat.rendering.base import Prompt
from gateway.errors import StartupError
from tests.support.chats import make_dialect
from tests.support.memory_gateway import MemoryGateway

START, END = 2, 3


class BareRenderer:
    """Has no template: each message's ids, and a marker."""

    eos_ids = frozenset({END})

    def __init__(self, setup):
        self._tokenizer = setup.tokenizer

    def render(self, chat):
        ids = [i for m in chat.messages for i in (*self._tokenizer.encode_plain(m.text), START)]
        return Prompt.of_ids(ids, self._tokenizer, chat)


class IdParser:
    """All is reasoning up to the id `START`, which has no text."""

    has_called = False

    def __init__(self):
        self._events, self._kind = EventWriter(), "reasoning"

    def feed(self, token_ids, text):
        if START in token_ids:
            self._kind = "text"
        if text:
            self._events.add(self._kind, text)
        return self._events.take()

    def finish(self, token_ids, text, *, is_whole):
        events = self.feed(token_ids, text)
        self._events.end()
        return events + self._events.take()


class IdFormat(PlainFormat):
    def plan_parsing(self, chat, prompt_ending, skip_special_tokens):
        return ParsingPlan(IdParser)


def family_file(folder, **family):
    path = folder / "family.json"
    path.write_text(json.dumps(family))
    return str(path)


def test_a_familys_data_picks_its_renderer_and_parser(monkeypatch, tmp_path, toy, ids):
    monkeypatch.setitem(dialect.RENDERERS, "bare", BareRenderer)
    monkeypatch.setitem(dialect.REPLY_FORMATS, "by-id", IdFormat)
    family = family_file(tmp_path, renderer="bare", parser="by-id")
    with MemoryGateway(toy, reply_format=family) as gateway:
        (engine,) = gateway.engines
        engine.script = [*ids("one"), START, *ids("two"), END]
        body = {"messages": [{"role": "user", "content": "Hello"}], "stream": True}
        text = gateway.http.post("/v1/chat/completions", json=body).text

    assert engine.last.prompt == [*ids("Hello"), START]
    assert '"delta":{"reasoning":"one",' in text and '"delta":{"content":"two"}' in text
    assert '"finish_reason":"stop"' in text


@pytest.mark.parametrize(
    "family", [{"renderer": "missing", "parser": "plain"}, {"parser": "missing"}]
)
def test_a_name_that_is_not_registered_stops_the_start(tmp_path, toy, family):
    with pytest.raises(StartupError, match="missing"):
        make_dialect(toy, None, family_file(tmp_path, **family))
