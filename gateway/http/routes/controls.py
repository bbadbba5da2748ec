"""A trainer's routes: new weights, and vLLM's own control routes, which go to every engine."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, get_args

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

from gateway.engines.controls import ControlState, TransferCall
from gateway.errors import BadRequestError
from gateway.http.bodies import read_admins_body, validate
from gateway.http.exchange import Exchange
from gateway.http.route import new_router
from gateway.http.watching import WatchConnection
from gateway.serving.models import Models
from gateway.serving.served_model import ServedModel
from gateway.serving.weights.operations import Operations
from schemas import controls as wire
from schemas.base import Schema

T = TypeVar("T")
Query = TypeVar("Query", bound=wire.ModelQuery)

_TRANSFER_BODIES: dict[TransferCall, type[Schema]] = {
    "init_weight_transfer_engine": wire.InitTransferRequest,
    "update_weights": wire.UpdateTransferRequest,
    "finish_weight_update": wire.FinishTransferRequest,
}


def make_router(models: Models) -> APIRouter:
    router = new_router("training")

    async def named(request: Request, in_body: str | None = None) -> ServedModel:
        in_query = request.query_params.get("model")
        if in_body and in_query and in_body != in_query:
            raise BadRequestError("The query and the body name different models.", "model")
        return await models.find(in_body or in_query, Exchange.of(request))

    async def read_query(request: Request, schema: type[Query]) -> tuple[Query, Operations]:
        values: dict[str, Any] = dict(request.query_params)
        if "tags" in values:
            values["tags"] = request.query_params.getlist("tags")
        query = validate(schema, values)
        return query, await operations(request)

    async def operations(request: Request, in_body: str | None = None) -> Operations:
        return (await named(request, in_body)).weights

    async def states(request: Request) -> list[ControlState]:
        return await (await operations(request)).states()

    @router.post("/weights", response_model=wire.WeightsReply)
    async def load_weights(request: Request, body: wire.WeightsRequest) -> dict[str, Any]:
        """Load a checkpoint on every engine of the model, and answer when all serve it."""
        weights = await operations(request, body.model)
        version = body.version
        errors = await _to_the_end(request, weights.load_weights, body.path, version, body.mode)
        return {
            "version": version,
            "updated": [name for name, error in errors.items() if not error],
            "failed": [{"engine": name, "error": error} for name, error in errors.items() if error],
        }

    @router.delete("/weights", status_code=204)
    async def forget_weights(request: Request) -> Response:
        """End a run. Engines that start from now on serve their own checkpoint."""
        await (await operations(request)).forget_weights()
        return Response(status_code=204)

    @router.get("/engines", response_model=wire.EngineList)
    async def list_engines(request: Request) -> dict[str, Any]:
        """For a trainer that sends weights to each engine itself, and to see why one is out."""
        return (await operations(request)).describe()

    @router.get("/weight_info")
    async def weight_info(request: Request) -> dict[str, Any]:
        """The name of the weights that are being served."""
        return {"weight_version": await (await operations(request)).current_version()}

    @router.post("/update_weight_version")
    async def name_weights(request: Request, body: wire.VersionRequest) -> dict[str, Any]:
        """Name the weights that the engines have now."""
        weights = await operations(request, body.model)
        await _to_the_end(request, weights.name_weights, body.new_version)
        return {"success": True, "new_version": body.new_version}

    @router.post("/pause")
    async def pause(request: Request) -> dict[str, Any]:
        """Requests wait until `/resume`. The query takes `mode` and `clear_cache`."""
        query, weights = await read_query(request, wire.PauseQuery)
        return {"status": "paused", "engines": await weights.pause(query.mode, query.clear_cache)}

    @router.post("/resume")
    async def resume(request: Request) -> dict[str, Any]:
        """An engine that missed the current weights stays paused."""
        return {"status": "resumed", "engines": await (await operations(request)).resume()}

    @router.get("/is_paused")
    async def is_paused(request: Request) -> dict[str, Any]:
        """Whether all engines are."""
        return {"is_paused": all(state.is_paused for state in await states(request))}

    @router.post("/sleep")
    async def sleep(request: Request) -> dict[str, Any]:
        """Requests wait until `/wake_up`. The query takes `level` and `mode`."""
        query, weights = await read_query(request, wire.SleepQuery)
        engines = await weights.sleep(query.level, query.mode)
        return {"status": "sleeping", "level": query.level, "engines": engines}

    @router.post("/wake_up")
    async def wake_up(request: Request) -> dict[str, Any]:
        """The query may name the parts to wake, as `tags`."""
        query, weights = await read_query(request, wire.WakeQuery)
        engines = await weights.wake(query.tags)
        is_asleep = all(state.is_sleeping for state in await weights.states())
        status = "sleeping" if is_asleep else "awake"
        return {"status": status, "tags": query.tags or None, "engines": engines}

    @router.get("/is_sleeping")
    async def is_sleeping(request: Request) -> dict[str, Any]:
        """Whether all engines are."""
        return {"is_sleeping": all(state.is_sleeping for state in await states(request))}

    @router.post("/reset_prefix_cache")
    async def reset_prefix_cache(request: Request) -> dict[str, Any]:
        """The query takes `reset_running_requests` and `reset_external`."""
        query, weights = await read_query(request, wire.ResetQuery)
        results = await weights.reset_prefix_cache(
            running=query.reset_running_requests, external=query.reset_external
        )
        return {"success": all(results.values()), "engines": results}

    @router.post("/v1/load_lora_adapter", response_class=PlainTextResponse)
    async def load_adapter(request: Request, body: wire.LoadAdapterRequest) -> Response:
        """Once this answers, a request may give the adapter's name as `model`."""
        model = await named(request, body.model)
        models.check_free(body.lora_name, model)
        load = model.weights.load_adapter
        await _to_the_end(request, load, body.lora_name, body.lora_path, body.load_inplace)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    @router.post("/v1/unload_lora_adapter", response_class=PlainTextResponse)
    async def unload_adapter(request: Request, body: wire.UnloadAdapterRequest) -> Response:
        """With several models and no `model`, the adapter's name chooses."""
        is_open = models.are_several and "model" not in request.query_params
        weights = await operations(request, body.model or (body.lora_name if is_open else None))
        await _to_the_end(request, weights.unload_adapter, body.lora_name)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")

    @router.get("/get_world_size")
    async def get_world_size(request: Request) -> dict[str, Any]:
        """The workers of one engine, for a weight transfer. The query takes `include_dp`."""
        query, weights = await read_query(request, wire.WorldSizeQuery)
        return {"world_size": await weights.world_size(include_dp=query.include_dp)}

    def add_transfer(call: TransferCall) -> None:
        async def transfer(request: Request) -> dict[str, Any]:
            """As at vLLM, with its body. It needs a tokenwire that has only one engine."""
            exchange, body = Exchange.of(request), {}
            if schema := _TRANSFER_BODIES.get(call):
                has_body = exchange.header(b"content-length") not in ("", "0")
                has_body |= b"transfer-encoding" in exchange.headers
                fields = (
                    await read_admins_body(exchange, schema) if has_body else validate(schema, {})
                )
                body = {name: value for name, value in fields if value is not None}
            await (await operations(request)).transfer(call, body)
            return {"message": "Done"}

        router.add_api_route(f"/{call}", transfer, methods=["POST"], name=call)

    for call in get_args(TransferCall):
        add_transfer(call)
    return router


async def _to_the_end(request: Request, work: Callable[..., Awaitable[T]], *arguments: Any) -> T:
    """A request with a body is cancelled when its client leaves, and engines would stay paused."""
    with WatchConnection(Exchange.of(request), on_disconnect=lambda: None):
        return await work(*arguments)
