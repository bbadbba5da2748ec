"""Tokenizers for models whose vocabulary we lack: the 256 bytes, and the model's added tokens.

Every letter is a token of its own, which is the hardest case for a parser that holds text back.
"""

import json
from functools import cache

from tokenizers import AddedToken, decoders, models, pre_tokenizers
from tokenizers import Tokenizer as Backend
from transformers import TokenizersBackend

from detok import Tokenizer


def stand_in_source(added_tokens, template=None, **named_tokens):
    """As transformers has it. `added_tokens` maps each spelling to whether it is special."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Backend(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_tokens(
        [AddedToken(text, special=flag, normalized=False) for text, flag in added_tokens.items()]
    )
    named = {name: token for name, token in named_tokens.items() if token}
    return TokenizersBackend(tokenizer_object=backend, chat_template=template, **named)


def stand_in(added_tokens, template=None, **named_tokens):
    return Tokenizer(stand_in_source(added_tokens, template, **named_tokens), speed_up=False)


def family_source(folder, template=None, *, all_special=False):
    """For a folder of `families/` in the outside data. Most of its `special` flags are assumed."""
    listed = json.loads((folder / "tokens.json").read_text())
    added = {t["content"]: all_special or t["special"] for t in listed.pop("added_tokens")}
    return stand_in_source(added, template, **listed)


@cache
def family_tokenizer(folder, *, all_special=False):
    return Tokenizer(family_source(folder, all_special=all_special), speed_up=False)
