"""Text to send. Every call gives another piece, so that no cache sees one twice by accident."""

import argparse
import asyncio
import inspect
import random
import typing
from functools import cache
from pydoc_data.topics import topics

from detok import Tokenizer
from harness.servers import MODEL

KINDS = ("english", "code", "cjk")
_random = random.Random(0)


@cache
def tokenizer():
    return Tokenizer.load(MODEL)


@cache
def corpus(kind):
    if kind == "english":
        return " ".join(" ".join(topics.values()).split())
    if kind == "code":
        modules = (argparse, asyncio.base_events, inspect, typing, random)
        return "".join(map(inspect.getsource, modules))
    letters = "的一是不了人我在有他这中大来上国个到说们为子和你地出道也时年得就那要下以生会自着去之"
    letters += "철수라는이가을를에서하다있그것あいうえおかきくけこのはを🫠😀"
    words = ["".join(_random.choices(letters, k=_random.randint(1, 4))) for _ in range(5000)]
    return "".join(
        word + _random.choice(["", "", "", "。", " "]) for word in _random.choices(words, k=150_000)
    )


@cache
def _letters_per_token(kind):
    return len(corpus(kind)) / tokenizer().count(corpus(kind))


def text(tokens, kind="english"):
    """About this many tokens."""
    source, length = corpus(kind), int(tokens * _letters_per_token(kind))
    start = _random.randrange(len(source))
    return (source * (2 + length // len(source)))[start : start + length]
