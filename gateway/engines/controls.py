"""What a trainer may ask of one engine: to pause, to sleep, and to load weights and adapters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

PauseMode = Literal["abort", "wait", "keep"]
"""What an engine does with its requests: it drops them, finishes them, or freezes them."""

TransferCall = Literal[
    "init_weight_transfer_engine",
    "start_weight_update",
    "update_weights",
    "finish_weight_update",
    "shutdown_weight_transfer_engine",
]
"""vLLM's routes by which a trainer sends weights to one engine itself."""


class ControlError(Exception):
    """An engine did not do what it was asked. The message is for the operator, and says why."""


class ControlRefusedError(ControlError):
    """The call was wrong, or this engine cannot do it. The engine is as it was before."""


class ControlState(NamedTuple):
    """An engine's own answer, which is newer than what its `Engine` has noted."""

    is_paused: bool
    is_sleeping: bool
    weight_version: str


class Controls:
    """One engine's controls, under vLLM's names. An adapter overrides those that its engine has.

    A call returns once the engine has done it, or raises `ControlError`. By then the `Engine` has
    noted what changed: its pause, its weight version or its adapters.
    """

    async def state(self) -> ControlState:
        raise _lacking("has no controls")

    async def pause(self, mode: PauseMode, *, clear_cache: bool) -> None:
        raise _lacking("cannot pause")

    async def resume(self) -> None:
        raise _lacking("cannot pause")

    async def sleep(self, level: int, mode: PauseMode) -> None:
        raise _lacking("cannot sleep")

    async def wake(self, tags: Sequence[str]) -> None:
        """With no tags, all of it wakes."""
        raise _lacking("cannot sleep")

    async def reset_prefix_cache(self, *, running: bool, external: bool) -> bool:
        """False if requests still use the cache. With `running`, those are computed again."""
        raise _lacking("has no prefix cache to reset")

    async def load_weights(self, path: str, version: str) -> None:
        """Load a checkpoint, drop all that the old weights computed, and name the new ones.

        The engine must be paused, and stays so. Its frozen requests go on under the new weights.
        """
        raise _lacking("cannot load weights")

    async def name_weights(self, version: str) -> None:
        raise _lacking("cannot name its weights")

    async def load_adapter(self, name: str, path: str, *, in_place: bool) -> None:
        """With `in_place`, it may take the name of an adapter that is loaded."""
        raise _lacking("takes no LoRA adapters")

    async def unload_adapter(self, name: str) -> None:
        raise _lacking("takes no LoRA adapters")

    async def world_size(self, *, include_dp: bool) -> int:
        raise _lacking("takes no weight transfer")

    async def transfer(self, call: TransferCall, body: Mapping[str, Any]) -> None:
        """`body` is as vLLM's route of that name takes it."""
        raise _lacking("takes no weight transfer")


def _lacking(what: str) -> ControlRefusedError:
    return ControlRefusedError(f"The engine {what}.")
