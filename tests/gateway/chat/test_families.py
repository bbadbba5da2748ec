import json

import pytest

from gateway.chat import dialect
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


def family_file(folder, **family):
    path = folder / "family.json"
    path.write_text(json.dumps(family))
    return str(path)


def test_a_familys_data_picks_its_renderer_and_delimiters(monkeypatch, tmp_path, toy, ids):
    monkeypatch.setitem(dialect.RENDERERS, "bare", BareRenderer)
    reasoning = {"open": "<|im_start|>", "close": "<|im_start|>"}
    family = family_file(tmp_path, renderer="bare", reasoning=reasoning)
    with MemoryGateway(toy, reply_format=family) as gateway:
        (engine,) = gateway.engines
        engine.script = [*ids("one"), START, *ids("two"), END]
        body = {"messages": [{"role": "user", "content": "Hello"}], "stream": True}
        text = gateway.http.post("/v1/chat/completions", json=body).text

    assert engine.last.prompt == [*ids("Hello"), START]
    assert '"delta":{"reasoning":"one",' in text and '"delta":{"content":"two"}' in text
    assert '"finish_reason":"stop"' in text


@pytest.mark.parametrize("family", [{"renderer": "missing"}, {"missing": 1}])
def test_a_name_that_is_not_registered_stops_the_start(tmp_path, toy, family):
    with pytest.raises(StartupError, match="missing"):
        make_dialect(toy, None, family_file(tmp_path, **family))
