"""Whatever a grammar allows must parse to what was asked for, under both grammar libraries."""

import pytest

from gateway.chat.families import spellings
from gateway.engines.tags.remainder import remainder
from tests.support.grammars import (
    CHOICES,
    FAMILIES,
    LIBRARIES,
    accepts,
    model_of,
    random_reply,
)

MODELS = [
    *[(name, ("special", "ordinary")[number % 2]) for number, name in enumerate(FAMILIES)],
    ("hermes", "spelled"),
    ("qwen3-coder", "spelled"),
]


def replies(name, model, library):
    """Families take turns in which choices start inside a thought."""
    thought = model.family.reasoning
    endings = ["", spellings(thought.open)[0]] if thought else [""]
    for number, fields in enumerate(CHOICES.values()):
        ending = endings[(number + FAMILIES.index(name)) % len(endings)]
        chat, prompt = model.request(ending, **fields)
        grammar = model.grammar(chat, prompt)
        matcher = library(grammar, model.source, model.stop_ids)
        if (ids := random_reply(model, chat, matcher, 100 * number)) is not None:
            yield chat, prompt, grammar, ids


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(("name", "markers"), MODELS)
def test_a_random_reply_is_valid_also_if_it_moves_on_the_way(name, markers, library):
    model = model_of(name, markers)
    calls = moves = 0
    for chat, prompt, grammar, ids in replies(name, model, library):
        calls += len(model.check(chat, prompt, ids))
        for cut in {1, len(ids) // 2, len(ids)}:
            if rest := remainder(grammar, ids[:cut], model.tokenizer.token_bytes):
                moves += 1
                said = model.tokenizer.decode(ids[:cut], skip_special_tokens=False)
                matcher = library(rest, model.source, model.stop_ids)
                assert accepts(matcher, ids[cut:] + model.stop_ids), (
                    said,
                    model.tokenizer.decode(ids[cut:], skip_special_tokens=False),
                )
                other = random_reply(model, chat, library(rest, model.source, model.stop_ids), cut)
                if other is not None:
                    model.check(chat, prompt, ids[:cut] + other)
    assert calls and moves
