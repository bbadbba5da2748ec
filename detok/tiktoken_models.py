"""Converts a tiktoken vocabulary, as Kimi and Qwen 4 ship, for the tokenizers library.

A `tiktoken.model` holds only the ranks of byte strings. The pattern that splits a text before they
are merged is in the model's own Python code, and the added tokens are in `tokenizer_config.json`.
transformers converts such a file with Llama 3's pattern, whatever the model, which gives wrong ids
with no error. Here the pattern comes from the model's code if that may run, and else from a table.
"""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tiktoken
from tokenizers import AddedToken, normalizers
from transformers import TokenizersBackend
from transformers.convert_slow_tokenizer import TikTokenConverter

from detok.encoders import PROBES
from detok.files import ModelFiles
from detok.table import UnsupportedTokenizerError

FILE_NAME = "tiktoken.model"
_PLAIN_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
"""A model that names one of these has chosen transformers' own conversion."""


@dataclass(frozen=True, slots=True)
class Splitting:
    """What is done to a text before its bytes are merged."""

    pattern: str
    composes: bool = False
    """Whether the text is first normalized to NFC."""


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"

KNOWN_VOCABULARIES = {
    # Kimi K2 to K3.
    "b6c497a7469b33ced9c38afb1ad6e47f03f5e5dc05f15930799210ec050c5103": Splitting(
        rf"[\p{{Han}}]+|{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?"
        rf"|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
        rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
    ),
    # Qwen 3.5's ordinary tokens, which Qwen 4 keeps.
    "8dde380a6405e935f5de16a99eb61c824f3f814dd1ed298784c72babb7a03cdd": Splitting(
        rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}"
        rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",
        composes=True,
    ),
}
"""By the SHA-256 of the file, with a line feed after each line."""


def from_file(path: Path, files: ModelFiles) -> Any:
    """Load a model's `tiktoken.model` without running its code."""
    lines, config = path.read_bytes().strip().splitlines(), files.read_json("tokenizer_config.json")
    try:
        ranks = {
            base64.b64decode(token, validate=True): int(rank)
            for token, rank in map(bytes.split, filter(None, lines))
        }
    except ValueError:
        message = f"Each line of {FILE_NAME} must be a token in base64, and its rank."
        raise UnsupportedTokenizerError(message) from None
    digest = hashlib.sha256(b"\n".join(lines) + b"\n").hexdigest()
    splitting = KNOWN_VOCABULARIES.get(digest) or _declared_splitting(config)
    listed = config.get("added_tokens_decoder", {})
    added = {int(token_id): AddedToken(**token) for token_id, token in listed.items()}
    backend = _convert(ranks, splitting, added)

    class Converted(TokenizersBackend):  # type: ignore[misc]
        """Reads the model's config and templates as usual, around the backend made above."""

        @classmethod
        def convert_to_native_format(cls, **options: Any) -> dict[str, Any]:
            return options | {"tokenizer_object": backend}

    source = Converted.from_pretrained(files.name_or_folder, **files.hub_options)
    if len(source) != backend.get_vocab_size():
        raise UnsupportedTokenizerError(
            "tokenizer_config.json names special tokens to which added_tokens_decoder gives no id."
        )
    return source


def _declared_splitting(config: dict[str, Any]) -> Splitting:
    """For a vocabulary that we do not know. A guess would give wrong ids with no error."""
    if "auto_map" in config:
        raise UnsupportedTokenizerError(
            f"Only the model's own code knows how to split text for its {FILE_NAME}. "
            "Running that needs `trust_remote_code=True`."
        )
    if config.get("tokenizer_class") not in _PLAIN_CLASSES:
        raise UnsupportedTokenizerError(
            f"Nothing says how to split text for this {FILE_NAME}. "
            "Load the tokenizer from a folder that has its tokenizer.json, or its Python code."
        )
    return Splitting(TikTokenConverter().pattern)


def from_python_tokenizer(source: Any) -> Any:
    """Convert a tokenizer that a model's own code has built on tiktoken, and check the result."""
    name = type(source).__name__
    held = [value for value in vars(source).values() if isinstance(value, tiktoken.Encoding)]
    if not held:
        raise UnsupportedTokenizerError(
            f"{name} is backed by neither the tokenizers library nor tiktoken."
        )
    encoding = held[0]  # Its parts have no public names. tiktoken's README reads these three.
    added = {
        token_id: AddedToken(text, special=True, normalized=False)
        for text, token_id in encoding._special_tokens.items()
    } | source.added_tokens_decoder

    def their_ids(text: str) -> list[int]:
        return list(source(text)["input_ids"])

    splitting = Splitting(encoding._pat_str, composes=their_ids("u\u0308") == their_ids("\u00fc"))
    converted = TokenizersBackend(
        tokenizer_object=_convert(encoding._mergeable_ranks, splitting, added),
        chat_template=source.chat_template,
        response_template=source.response_template,
        add_bos_token=their_ids("") == [source.bos_token_id],
        **source.special_tokens_map,
    )
    for text in (*PROBES, "a".join(map(str, added.values()))):
        if converted.encode(text) != their_ids(text):
            raise UnsupportedTokenizerError(
                f"{name} does more than tiktoken does: its ids for {text[:40]!r} cannot be matched."
            )
    return converted


def _convert(ranks: dict[bytes, int], splitting: Splitting, added: Mapping[int, Any]) -> Any:
    """A `tokenizers.Tokenizer` in which every token has the id that the model gives it."""
    if not ranks or sorted(ranks.values()) != list(range(len(ranks))):
        raise UnsupportedTokenizerError("The tiktoken ranks do not count up from 0.")
    converter = TikTokenConverter(pattern=splitting.pattern)
    # tiktoken's reader keeps a copy of each path for good, and would miss a change of the file.
    converter.load_tiktoken_bpe = lambda _: ranks
    backend = converter.converted()
    if splitting.composes:
        backend.normalizer = normalizers.NFC()

    # The library numbers added tokens itself, so a gap between them must be filled.
    reserved = {
        token_id: AddedToken(f"<|reserved_token_{token_id}|>", special=True, normalized=False)
        for token_id in range(len(ranks), max(added, default=0))
    }
    tokens = dict(sorted((reserved | dict(added)).items()))
    backend.add_tokens(list(tokens.values()))
    for token_id, token in tokens.items():
        if backend.token_to_id(token.content) != token_id:
            raise UnsupportedTokenizerError(f"{token.content!r} cannot have its id, {token_id}.")
    return backend
