"""Every family's parser, on replies that are put together at random from its own markup."""

import json
import random
import sys

import pytest

from gateway.chat.families import known_families
from gateway.chat.parsing.base import TextOptions
from tests.support.replies import WITH_CALLS, around_a_value, parts_in, replies_of, written

FAMILIES = list(known_families())
WORDS = [*"{}[]():,=;\"'\\<> \n", "find", "city", "철", "1", "null", '"name"', "\\u12", "<|other|>"]


def random_reply(name, chance):
    family = known_families()[name]
    markup = [written(delimiter) for delimiter in family.delimiters()]
    if family.calls:
        start, end = around_a_value(name)
        markup += [
            start,
            end,
            start + "a" + end,
            (start + end)[: chance.randrange(len(start + end))],
        ]
    pieces = [chance.choice(chance.choice([markup, WORDS])) for _ in range(chance.randrange(12))]
    return "".join(pieces)


def test_each_family_reads_a_call_as_its_data_writes_it():
    for name in WITH_CALLS:
        for special in (False, True):
            found = replies_of(name, special=special).read("a b".join(around_a_value(name)))
            assert found == ("", "", [("find", {"text": "a b"})]), name


@pytest.mark.parametrize("name", FAMILIES)
def test_any_reply_gives_well_formed_parts_however_it_is_split(name):
    chance, replies = random.Random(name), replies_of(name)
    for _ in range(60):
        text, is_whole = random_reply(name, chance), chance.random() < 0.7
        collected = replies.parts(text, is_whole=is_whole)
        for kind, _, content in collected:
            content.encode()  # No mark is left in it.
            assert kind != "call" or isinstance(json.loads(content), dict), text

        parser, marked = replies.parser(), replies.format.marks.mark(text.replace("<|other|>", ""))
        cuts = sorted(chance.randrange(len(marked) + 1) for _ in range(chance.randrange(5)))
        for start, end in zip([0, *cuts], [*cuts, None], strict=True):
            parser._cursor.feed(marked[start:end])  # As tokens that span a delimiter's edge would.
        in_pieces = parts_in(parser.finish([], "", is_whole=is_whole))
        assert in_pieces == replies.parts(text.replace("<|other|>", ""), is_whole=is_whole), text

        streamed = replies.parts(text, is_whole=is_whole, is_streamed=True)
        calls = [[part for part in parts if part[0] == "call"] for parts in (streamed, collected)]
        assert calls[0] != calls[1] or streamed == collected, text
        assert all(call in calls[0] for call in calls[1]), text


@pytest.mark.parametrize("name", FAMILIES)
def test_no_word_between_markup_is_lost(name):
    """Unless it fills a gap in a delimiter, as a name does. So each word has a line to itself."""
    chance, replies = random.Random(name), replies_of(name)
    markup = [written(delimiter) for delimiter in known_families()[name].delimiters()]
    for _ in range(30):
        words = [f"\nword {number}\n" for number in range(chance.randrange(1, 8))]
        text = "".join(chance.choice(markup) + word for word in words)
        said = "".join(name + content for _, name, content in replies.parts(text))
        assert all(word.strip() in said for word in words), text


def steps_to_parse(replies, text):
    """Calls into Python and C, and the letters that searches pass over, in place of a time."""
    parser, steps = replies.parser("", TextOptions(is_streamed=True)), 0
    cursor = parser._cursor

    def count(frame, event, _):
        nonlocal steps
        steps += 1 + (event == "c_call") * len(cursor._text) // 1024

    ids = replies.ids(text)
    sys.setprofile(count)
    try:
        parser.finish(ids, "", is_whole=True)
    finally:
        sys.setprofile(None)
    return steps


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hermes", "gpt-oss", "gemma4", "qwen3-coder", "minimax-m3"])
def test_work_grows_no_faster_than_the_reply(name):
    family, replies, chance = known_families()[name], replies_of(name), random.Random(name)
    start, end = around_a_value(name)
    thought = written(family.reasoning.open) if family.reasoning else ""
    repeated = [
        "a\n",
        " ",
        start,
        end,
        start + end,
        *(random_reply(name, chance) for _ in range(3)),
    ]
    for opening in ("", start, thought + start, start + end):
        for piece in filter(None, repeated):
            count = 200 // len(piece) + 2
            short, long = (steps_to_parse(replies, opening + piece * n) for n in (count, 5 * count))
            assert long < 8 * short, (opening, piece)
