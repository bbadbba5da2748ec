"""Loads the tokenizers of upstreams' models, and those with equal files only once."""

from __future__ import annotations

import asyncio
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from importlib import import_module
from typing import TypeVar

from detok import Tokenizer
from detok.files import ModelFiles
from gateway.engines.model_info import LoadOptions, load_tokenizer

T = TypeVar("T")

_OTHER_FILES_SECONDS = 1.0
"""How long a load waits to learn whether one that began earlier has the same files."""


def in_own_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """For work that may wait for the Hub. It takes no other work's thread, and delays no exit."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name="loading", daemon=True).start()
    return asyncio.wrap_future(result)


class _Load:
    """One tokenizer, from the start of its load until no model has it."""

    def __init__(
        self, asked: object, digest: asyncio.Future[str | None], work: Callable[[], Tokenizer]
    ) -> None:
        self.asked = asked
        """Its source and options."""
        self.digest = digest
        self._running: asyncio.Future[Tokenizer] | None = in_own_thread(work)
        self._running.add_done_callback(self._let_go)
        self._loaded: Callable[[], Tokenizer | None] = lambda: None

    def _let_go(self, done: asyncio.Future[Tokenizer]) -> None:
        self._running = None
        if not done.exception():
            self._loaded = weakref.ref(done.result())

    @property
    def is_live(self) -> bool:
        return bool(self._running or self._loaded())

    async def tokenizer(self) -> Tokenizer:
        """It must be live."""
        tokenizer = await asyncio.shield(self._running) if self._running else self._loaded()
        assert tokenizer is not None
        return tokenizer


class Tokenizers:
    """Keeps no tokenizer alive: each is freed with the last model that has it."""

    def __init__(self, is_serving: Callable[[], bool]) -> None:
        self._is_serving = is_serving
        self._loads: list[_Load] = []
        self._import: asyncio.Future[object] | None = None

    def import_libraries(self) -> asyncio.Future[object]:
        """Once, as threads that import transformers side by side see it half made."""
        self._import = self._import or in_own_thread(lambda: import_module("detok.loading"))
        return asyncio.shield(self._import)

    async def load(self, source: str, options: LoadOptions) -> Tokenizer:
        """Raises a `StartupError`."""
        await self.import_libraries()
        asked = source, options
        for load in self._loads:
            if load.is_live and load.asked == asked:
                return await load.tokenizer()
        digest = in_own_thread(lambda: _digest(source, options))
        if earlier := [load.digest for load in self._loads if load.is_live]:
            await asyncio.wait([digest])
            await asyncio.wait(earlier, timeout=_OTHER_FILES_SECONDS)
        self._loads = [load for load in self._loads if load.is_live]
        for load in self._loads:
            if load.asked == asked or _are_equal(load.digest, digest):
                return await load.tokenizer()
        work = partial(load_tokenizer, source, options, spares_loop=self._is_serving())
        self._loads.append(load := _Load(asked, digest, work))
        return await load.tokenizer()


def _are_equal(one: asyncio.Future[str | None], other: asyncio.Future[str | None]) -> bool:
    return one.done() and other.done() and one.result() == other.result() is not None


def _digest(source: str, options: LoadOptions) -> str | None:
    """None if it is shared with no other. A model's own code may read any file."""
    try:
        files = ModelFiles.of(source, options)
        if options.get("trust_remote_code") and "auto_map" in files.read_json(
            "tokenizer_config.json"
        ):
            return None
        return files.tokenizer_digest()
    except Exception:  # The load says what is wrong.
        return None
