"""What the gateway knows about the model that it serves."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from detok import Tokenizer
from detok.apart import load_apart
from detok.files import ModelFiles
from gateway.errors import StartupError

log = logging.getLogger(__name__)

_QUICK_BYTES = 256 << 10
_children = threading.Semaphore(2)  # Each takes hundreds of megabytes while it runs.
_CHILD_WAIT_SECONDS = 60  # Or two that hang would keep every later model out.

CONFIGURABLE = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)
"""The sampling values whose defaults a generation config sets."""


LoadOptions = Mapping[str, Any]
"""`revision`, `trust_remote_code` and the like, as transformers' `from_pretrained` takes them."""


class ModelInfo(msgspec.Struct, kw_only=True):
    """A model's names, sizes and sampling defaults, as its engine or its files give them."""

    names: list[str]
    """What a request may give as `model`. The first is the default."""
    root: str
    """The Hub name or folder that the engine loaded."""
    context_length: int
    vocab_size: int | None = None
    """Rows of the model's embedding, which may be more than the tokenizer has ids."""
    eos_ids: list[int] = []
    max_tokens: int | None = None
    """The default for a request that sets none."""
    max_tokens_cap: int | None = None
    """The most ids that any request gets, whatever it asks for."""
    sampling: dict[str, int | float] = {}
    """Defaults for what a request leaves out."""

    def apply_generation_config(self, config: Mapping[str, Any]) -> None:
        """Take what vLLM takes from a generation config."""
        eos = config.get("eos_token_id")
        self.eos_ids = [eos] if isinstance(eos, int) else list(eos or ())
        self.max_tokens = config.get("max_new_tokens")
        self.sampling = {
            name: config[name] for name in CONFIGURABLE if config.get(name) is not None
        }

    def read_files(self, sources: Iterable[str], options: LoadOptions) -> None:
        """Fill in from the first source that has a config, as an upstream does not tell us this."""
        for source in dict.fromkeys(sources):
            files = ModelFiles.of(source, options)
            config = files.read_json("config.json")
            generation = files.read_json("generation_config.json")
            if config or generation:
                config = config | (config.get("text_config") or {})
                self.vocab_size = config.get("vocab_size")
                self.apply_generation_config(
                    generation or {"eos_token_id": config.get("eos_token_id")}
                )
                return
        log.warning("Found no config for %s, so sampling defaults are neutral.", self.root)


def load_tokenizer(source: str, options: LoadOptions, *, spares_loop: bool = False) -> Tokenizer:
    """`spares_loop` is for a thread of a process that is serving. It takes longer."""
    try:
        if spares_loop and ModelFiles.of(source, options).vocabulary_bytes() > _QUICK_BYTES:
            has_turn = _children.acquire(timeout=_CHILD_WAIT_SECONDS)
            try:
                return load_apart(source, **options)
            finally:
                if has_turn:
                    _children.release()
        return Tokenizer.load(source, speed_up=False, **options)
    except Exception as error:  # The tokenizers library and a model's own code raise any kind.
        raise loading_error(
            f"Cannot load a tokenizer from {source!r}; name one with --tokenizer. {error}"
        ) from error


def loading_error(message: str) -> StartupError:
    """Where a library's message names its own argument, this names our option."""
    return StartupError(message.replace("`trust_remote_code=True`", "--trust-remote-code"))
