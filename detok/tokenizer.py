"""The package's entry point: it loads a tokenizer, encodes text and makes decoding streams."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from detok.encoders import ReferenceEncoder, StoredReference, TextEncoder, TextLimit, fastest_equal
from detok.files import ModelFiles
from detok.stream import Stream
from detok.table import UnsupportedTokenizerError, View, build_table

_UTF8_BYTES = {*range(0xC0), *range(0xC2, 0xF5)}


class Tokenizer:
    """A model's tokenizer. Threads may share one; a `Stream` belongs to one output."""

    def __init__(
        self, source: Any, *, speed_up: bool = True, files: ModelFiles | None = None
    ) -> None:
        """Wrap a tokenizer that transformers has loaded."""
        backend = getattr(source, "backend_tokenizer", None)
        if backend is None:
            raise UnsupportedTokenizerError(
                f"{type(source).__name__} is not backed by the tokenizers library."
            )
        backend.no_truncation()
        backend.no_padding()
        added = backend.get_added_tokens_decoder()

        self.files = files
        """The model's other files, if the tokenizer was loaded by name."""
        self.added_tokens: dict[str, int] = {added[i].content: i for i in sorted(added)}
        """The id of each added token, special or not, by its spelling."""
        self.named_tokens: dict[str, str] = {
            name: str(token) for name, token in source.special_tokens_map.items()
        }
        """`bos_token`, `eos_token` and the like, as a chat template sees them."""
        self.bos_id: int | None = source.bos_token_id
        self.eos_id: int | None = source.eos_token_id
        self.chat_template: str | dict[str, str] | None = source.chat_template
        self.response_template: dict[str, Any] | None = source.response_template

        table = build_table(
            backend.decoder and json.loads(backend.decoder.__getstate__()),
            backend.get_vocab(with_added_tokens=False),
            {token_id: token.content for token_id, token in added.items()},
            {token_id for token_id, token in added.items() if token.special},
        )
        self.special_ids = table.special
        self.vocab_size = len(table.data)
        self.longest_token_bytes = max(map(len, table.data))
        self._whole = View.of(table)
        self._views = {frozenset[int](): self._whole.skipping_all_but(frozenset())}
        self.byte_ids = {data[0]: i for i, data in enumerate(table.data) if len(data) == 1}
        """An id for each byte value that has a token to itself."""
        self._limit, self._slow_limit = TextLimit(), TextLimit()
        self._encoder: TextEncoder = ReferenceEncoder(backend, self._slow_limit)
        self.may_speed_up = True
        """False once that has been tried, as each try stops other threads for a while."""
        if speed_up:
            self.speed_up()

    @classmethod
    def load(
        cls, name_or_folder: str | os.PathLike[str], *, speed_up: bool = True, **options: Any
    ) -> Tokenizer:
        """Load from the Hugging Face Hub or a folder. `options` go to `AutoTokenizer`."""
        from detok.loading import load_source  # transformers takes a second to import.

        name = os.fspath(name_or_folder)
        files = ModelFiles.of(name, options)
        return cls(load_source(name, **options), speed_up=speed_up, files=files)

    def speed_up(self) -> bool:
        """Switch to the fastest encoder that gives the same ids. It takes about a second to build.

        `load` does this unless told not to. Other threads may use the tokenizer meanwhile.
        False if only the tokenizers library gives its ids.
        """
        if self.may_speed_up and isinstance(self._encoder, ReferenceEncoder | StoredReference):
            self.may_speed_up = False
            has_every_byte = self.byte_ids.keys() >= _UTF8_BYTES
            self._encoder = fastest_equal(self._encoder, list(self.added_tokens), has_every_byte)
        return not isinstance(self._encoder, ReferenceEncoder | StoredReference)

    def drop_reference(self) -> None:
        """Before it is sped up, keep only what can be pickled for another process."""
        assert isinstance(self._encoder, ReferenceEncoder)
        self._encoder = StoredReference(self._encoder, list(self.added_tokens), self._slow_limit)

    def limit_texts(self, *, max_bytes: int, max_slow_bytes: int) -> None:
        """Raise `TextTooLongError` for longer texts, as encoding takes many times their memory.

        `max_slow_bytes` is for a text that needs the tokenizers library, which takes the most.
        """
        self._limit.max_bytes, self._slow_limit.max_bytes = max_bytes, max_slow_bytes

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids that transformers gives. A special token spelled in `text` becomes its id."""
        self._limit.check(text)
        return self._encoder.encode(text, add_special_tokens).ids

    def encode_plain(self, text: str) -> list[int]:
        """Encode text from between two added tokens, taking no part of it for an added token."""
        self._limit.check(text)
        return self._encoder.encode_plain(text)

    def count(self, text: str, *, add_special_tokens: bool = True) -> int:
        """`len(encode(text))`, without building tokens or offsets."""
        self._limit.check(text)
        return len(self._encoder.encode(text, add_special_tokens))

    def decode(self, token_ids: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        """The text that a stream with no prompt gives for these ids."""
        return self._view(skip_special_tokens, ()).join(list(token_ids)).decode(errors="replace")

    def token_bytes(self, token_id: int) -> bytes:
        """The bytes of one id, which may be part of a character. Empty past the vocabulary."""
        return self._whole.bytes_of(token_id)

    def stream(
        self,
        prompt_ids: Sequence[int] = (),
        *,
        skip_special_tokens: bool = True,
        stop: str | Sequence[str] = (),
        min_tokens: int = 0,
        keep: Collection[int] = (),
    ) -> Stream:
        """Start decoding the output that follows `prompt_ids`.

        A `stop` string counts only if a token after the first `min_tokens` completes it. Special
        tokens in `keep` are shown though the others are skipped, and no stop matches part of one.

        >>> stream = tokenizer.stream(prompt_ids, stop=["END"])
        >>> text = "".join(map(stream.push, output_ids)) + stream.flush()
        """
        stops = [stop] if isinstance(stop, str) else stop
        return Stream(self._view(skip_special_tokens, keep), prompt_ids, stops, min_tokens)

    def _view(self, skip_special_tokens: bool, keep: Collection[int]) -> View:
        if not skip_special_tokens:
            return self._whole
        kept = frozenset(keep)
        if kept not in self._views:
            self._views[kept] = self._whole.skipping_all_but(kept & self.special_ids)
        return self._views[kept]
