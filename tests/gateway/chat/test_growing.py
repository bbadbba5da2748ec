"""A parser's `grow`, which a fast path calls for each id, against its `feed`."""

import random

import pytest

from gateway.chat.events import PartDelta, PartStart
from gateway.chat.families import known_families
from gateway.chat.parsing.base import TextOptions
from tests.gateway.chat.test_fuzz import random_reply
from tests.support.replies import WITH_CALLS, around_a_value, replies_of

PROSE = ["red", " green", ".\n", "\n\n", " ", "é철", "<", '"', "\\n", "<|other|>", " " * 300]


def without_call_ids(events):
    return [PartStart(e.kind, "", e.name) if isinstance(e, PartStart) else e for e in events]


@pytest.mark.parametrize("name", known_families())
def test_growing_gives_what_feeding_does(name):
    chance = random.Random(name)
    for _ in range(20):
        replies = replies_of(name, special=chance.random() < 0.5, words=(" green", ".\n", "b<"))
        pieces = [random_reply(name, chance) for _ in range(3)]
        pieces += around_a_value(name) if name in WITH_CALLS else ()
        text = "".join(piece + "".join(chance.choices(PROSE, k=6)) for piece in pieces)
        options = TextOptions(
            is_streamed=True,
            skip_special_tokens=chance.random() < 0.7,
            stop=chance.choice([(), (), ("n g",)]),
        )
        fast, slow = (replies.parser("", options) for _ in range(2))
        for token_id in replies.ids(text):
            expected = without_call_ids(slow.feed([token_id], ""))
            if grown := chance.random() < 0.9 and fast.grow(token_id):
                assert [(type(event), event.text) for event in expected] == [(PartDelta, grown)]
            else:
                assert without_call_ids(fast.feed([token_id], "")) == expected, text
        is_whole = chance.random() < 0.5
        ends = [without_call_ids(p.finish([], "", is_whole=is_whole)) for p in (fast, slow)]
        assert ends[0] == ends[1], text
        assert fast.reasoning_tokens == slow.reasoning_tokens, text
