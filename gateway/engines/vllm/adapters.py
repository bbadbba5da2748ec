"""The LoRA adapters of the core that this process owns.

A worker evicts adapters and reads them again from their paths, and the core dies if that fails. Its
prefix cache tells adapters apart by name and path alone. So each load gets a copy of the files
under a new path, which stays until the last request that uses it has ended.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gateway.engines.controls import ControlRefusedError
from gateway.engines.vllm.core import Core
from gateway.errors import quoted


class Adapters:
    """`on_unused` gets each adapter that has lost its name and its requests, to `discard` it."""

    def __init__(self, core: Core, on_unused: Callable[[Any], object]) -> None:
        self._core = core
        self._on_unused = on_unused
        self._numbers = itertools.count(1)
        self._named: dict[str, Any] = {}
        """vLLM's `LoRARequest` of each."""
        self._by_request: dict[str, Any] = {}
        self._uses: Counter[Any] = Counter()
        """Its requests, and one more while it has a name."""

    @property
    def names(self) -> list[str]:
        return list(self._named)

    async def load(self, name: str, path: str, *, in_place: bool, is_3d: bool = False) -> None:
        from vllm.lora.request import LoRARequest

        self._check(name, in_place=in_place)
        copy = await asyncio.to_thread(_copy, path)
        adapter = LoRARequest(name, next(self._numbers), copy, is_3d_lora_weight=is_3d)
        try:
            if not await self._core.client.add_lora_async(adapter):
                raise ValueError("vLLM did not take it.")
        except Exception as error:  # The client raises no narrower type.
            await self.discard(adapter)
            reason = str(error).replace(copy, path)
            raise ControlRefusedError(f"Cannot load an adapter from {path}: {reason}") from None
        self._release(self._named.get(name))
        self._named[name] = adapter
        self._uses[adapter] += 1

    def unload(self, name: str) -> None:
        if name not in self._named:
            raise ControlRefusedError(f"No adapter named {quoted(name)} is loaded.")
        self._release(self._named.pop(name))

    def lend(self, name: str, request_id: str) -> bool:
        """The request keeps this adapter to its end, even if another takes the name."""
        if (adapter := self._named.get(name)) is not None:
            self._by_request[request_id] = adapter
            self._uses[adapter] += 1
        return adapter is not None

    def lent_to(self, request_id: str) -> Any:
        return self._by_request.get(request_id)

    def take_back(self, request_id: str) -> None:
        self._release(self._by_request.pop(request_id, None))

    async def evict_all(self) -> None:
        """After the base weights have changed. The workers read each again when it is next used."""
        for adapter in list(self._uses):
            await self._core.client.remove_lora_async(adapter.lora_int_id)

    async def discard(self, adapter: Any) -> None:
        """The core must have been sent the abort of any request that used it."""
        try:
            with contextlib.suppress(Exception):  # The core is gone, and the engine says so.
                await self._core.client.remove_lora_async(adapter.lora_int_id)
        finally:
            await asyncio.to_thread(shutil.rmtree, adapter.lora_path, ignore_errors=True)

    def close(self) -> None:
        for adapter in self._uses:
            shutil.rmtree(adapter.lora_path, ignore_errors=True)

    def _check(self, name: str, *, in_place: bool) -> None:
        if self._core.config.lora_config is None:
            raise ControlRefusedError("To load an adapter, start with --enable-lora after the --.")
        if not name or name in self._core.info.names:
            raise ControlRefusedError("An adapter needs a name, and not one of the base model's.")
        if name in self._named and not in_place:
            raise ControlRefusedError(
                f"An adapter named {quoted(name)} is already loaded. To replace it, set "
                "load_inplace."
            )

    def _release(self, adapter: Any) -> None:
        if adapter is not None:
            self._uses[adapter] -= 1
            if not self._uses[adapter]:
                del self._uses[adapter]
                self._on_unused(adapter)


def _copy(path: str) -> str:
    """Only the adapter's own files: a trainer's folder may also hold its optimizer's state."""
    from vllm.lora.utils import get_adapter_absolute_path

    copy = tempfile.mkdtemp(prefix="tokenwire-adapter-")
    try:
        source = Path(get_adapter_absolute_path(path))  # It downloads a Hub name.
        for file in (source / "adapter_config.json", *source.glob("adapter_model.*")):
            shutil.copyfile(file, Path(copy, file.name))
    except (OSError, ValueError) as error:
        shutil.rmtree(copy)
        raise ControlRefusedError(f"Cannot load an adapter from {path}: {error}") from None
    return copy
