"""The controls of an engine behind another server. A tokenwire has vLLM's routes for them too."""

from __future__ import annotations

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import aiohttp
import msgspec

from gateway.engines.controls import (
    ControlError,
    ControlRefusedError,
    Controls,
    ControlState,
    PauseMode,
    TransferCall,
)
from gateway.engines.pausing import noting_pause
from gateway.engines.remote import RemoteEngine, Server, UnfitError, read_short

log = logging.getLogger(__name__)

_T = TypeVar("_T")
_MAX_MESSAGE = 1000


class _HttpControls(Controls, ABC):
    """What both kinds of server have in common. No call has a time limit, as a load has none."""

    def __init__(self, engine: RemoteEngine, server: Server) -> None:
        self._engine = engine
        self._server = server

    async def state(self) -> ControlState:
        is_paused = await self._get("/is_paused", "is_paused", bool)
        is_sleeping, version = await asyncio.gather(
            self._get("/is_sleeping", "is_sleeping", bool),
            self._get("/weight_info", "weight_version", str),
        )
        return ControlState(is_paused, is_sleeping, version)

    async def pause(self, mode: PauseMode, *, clear_cache: bool) -> None:
        with noting_pause(self._engine, clears_cache=clear_cache):
            await self._call("POST", "/pause", {"mode": mode, "clear_cache": _flag(clear_cache)})

    async def resume(self) -> None:
        await self._call("POST", "/resume")
        self._engine.note_pause(False)

    async def sleep(self, level: int, mode: PauseMode) -> None:
        with noting_pause(self._engine, clears_cache=level > 0):
            await self._call("POST", "/sleep", {"level": level, "mode": mode})

    async def wake(self, tags: Sequence[str]) -> None:
        await self._call("POST", "/wake_up", {"tags": list(tags)})
        # The Rust front end does not say in its reply whether a part still sleeps.
        self._engine.note_pause(await self._get("/is_sleeping", "is_sleeping", bool))

    async def reset_prefix_cache(self, *, running: bool, external: bool) -> bool:
        query = {"reset_running_requests": _flag(running), "reset_external": _flag(external)}
        reply = await self._call("POST", "/reset_prefix_cache", query)
        if is_reset := reply.get("success") is True:
            self._engine.note_cache_reset()
        return is_reset

    async def name_weights(self, version: str) -> None:
        await self._call("POST", "/update_weight_version", body={"new_version": version})
        self._engine.note_weights(version)

    async def load_adapter(self, name: str, path: str, *, in_place: bool) -> None:
        body = {"lora_name": name, "lora_path": path, "load_inplace": in_place}
        await self._call("POST", "/v1/load_lora_adapter", body=body)
        self._engine.note_adapter(name, path)

    async def unload_adapter(self, name: str) -> None:
        await self._call("POST", "/v1/unload_lora_adapter", body={"lora_name": name})
        self._engine.note_adapter(name, None)

    async def world_size(self, *, include_dp: bool) -> int:
        return await self._get("/get_world_size", "world_size", int, include_dp=_flag(include_dp))

    async def transfer(self, call: TransferCall, body: Mapping[str, Any]) -> None:
        await self._call("POST", f"/{call}", body=body)
        if call == "finish_weight_update" and (version := body.get("weight_version")):
            self._engine.note_weights(version)

    @abstractmethod
    def _advice(self, path: str) -> str:
        """How to start the server so that it has this route."""

    def _key(self, path: str) -> str | None:
        """None leaves the API key in place."""
        return self._server.admin_key

    async def _get(self, path: str, field: str, kind: type[_T], **query: str) -> _T:
        value = (await self._call("GET", path, query)).get(field)
        if not isinstance(value, kind):
            raise ControlError(f"The engine's {path} gives no {field}.")
        return value

    async def _call(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any] | None = None,
        body: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        key = self._key(path)
        headers = {"authorization": f"Bearer {key}"} if key else None
        query = {**(query or {}), **self._server.naming_model}
        try:
            async with await self._server.request(
                method, path, params=query, json=body, headers=headers
            ) as response:
                status, reply = response.status, _as_object(await read_short(response))
        except (aiohttp.ClientError, OSError, UnfitError) as error:
            raise ControlError(f"The engine did not answer {path}: {error}") from error
        if status != 200:
            raise self._error(path, status, _message_of(reply))
        return reply

    def _error(self, path: str, status: int, message: str) -> ControlError:
        if status == 401:
            option = "api" if path.startswith("/v1/") and not self._key(path) else "admin"
            return ControlRefusedError(
                f"The engine refuses our key for {path}. Give its key with --upstream-{option}-key."
                f" {self._advice(path)}"
            )
        # An adapter that is not found is a 404 too, whose message says so.
        if status in (403, 404, 405) and "adapter" not in message.replace(path, "").lower():
            return ControlRefusedError(f"The engine does not serve {path}. {self._advice(path)}")
        kind = ControlRefusedError if 400 <= status < 500 else ControlError
        return kind(message or f"The engine answered {path} with status {status}.")


class StockControls(_HttpControls):
    """Of a `vllm serve`, with either front end."""

    _has_failed_a_load = False

    async def load_weights(self, path: str, version: str) -> None:
        reload = {"method": "reload_weights", "kwargs": {"weights_path": path}}
        try:
            # vLLM keeps the tensors of a load that failed, and uses them in the next one.
            for _ in range(2 if self._has_failed_a_load else 1):
                await self._call("POST", "/collective_rpc", body=reload)
        except ControlError as error:
            self._has_failed_a_load |= not isinstance(error, ControlRefusedError)
            raise
        self._has_failed_a_load = False
        try:
            if not await self.reset_prefix_cache(running=True, external=True):
                raise ControlError("It cannot reset its prefix cache.")
            await self._call("POST", "/reset_encoder_cache")
            await self.name_weights(version)
        except ControlError as error:  # It is no refusal, as the weights have changed.
            raise ControlError(f"The engine loaded the weights, and then failed. {error}") from None

    async def load_adapter(self, name: str, path: str, *, in_place: bool) -> None:
        is_repeat = (name, path) in self._engine.known_adapters
        try:
            await super().load_adapter(name, path, in_place=in_place)
        except ControlError as error:
            if error.__cause__ is not None:
                raise
            raise ControlRefusedError(str(error)) from None  # For bad files vLLM gives a 500.
        if is_repeat:  # vLLM's cache tells adapters apart by name and path alone.
            try:
                await self.reset_prefix_cache(running=True, external=True)
            except ControlRefusedError as error:
                log.warning(
                    "%s may use what the earlier files of adapter %r computed. %s",
                    *(self._engine.name, name, error),
                )

    def _advice(self, path: str) -> str:
        if path.startswith("/v1/"):
            return "Start vLLM with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1."
        return "Start vLLM with VLLM_SERVER_DEV_MODE=1."

    def _key(self, path: str) -> str | None:
        """vLLM guards all that is under /v1 with its API key."""
        return None if path.startswith("/v1/") else self._server.admin_key


class LinkControls(_HttpControls):
    """Of another tokenwire, which loads weights by one call."""

    async def load_weights(self, path: str, version: str) -> None:
        await self._call("POST", "/weights", body={"path": path, "version": version})
        self._engine.note_cache_reset()
        self._engine.note_weights(version)

    def _advice(self, path: str) -> str:
        return "Start it with --admin-key, and upgrade it if it is an earlier tokenwire."


def _flag(value: bool) -> str:
    return "true" if value else "false"


def _as_object(body: bytes) -> dict[str, Any]:
    """Some routes answer with nothing, or with plain text."""
    try:
        return msgspec.json.decode(body, type=dict[str, Any])
    except (ValueError, RecursionError):
        return {}


def _message_of(reply: dict[str, Any]) -> str:
    """vLLM writes its errors in three shapes."""
    error = reply.get("error") or reply.get("detail") or ""
    message = error.get("message", "") if isinstance(error, dict) else error
    return str(message)[:_MAX_MESSAGE]
