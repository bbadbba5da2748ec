"""Chat completions whose turns are kept as ids, and the training samples that they add up to."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastapi import Request, Response

from gateway.conversations.exporting import branches
from gateway.conversations.opening import open_turn
from gateway.conversations.stores import Hold
from gateway.errors import ApiError, BadRequestError
from gateway.http.exchange import Exchange, disconnected
from gateway.http.pieces import LongValues, send_json
from gateway.http.replies import answer
from gateway.http.route import make_router
from gateway.http.routes.model import list_models, read_model
from gateway.http.routes.openai import CHUNKS, ChatPlan
from gateway.http.wire_recording import RecordingFormat
from gateway.threads import run_sized
from schemas.conversations import Conversation
from schemas.openai import ChatCompletion, ChatRequest
from schemas.tokenizer import ModelCard, ModelList

router = make_router("conversations")

_PATH = "/conversations/{conversation_id}"


@router.post(f"{_PATH}/v1/chat/completions", response_model=ChatCompletion, responses=CHUNKS)
async def create_turn(request: Request, conversation_id: str, body: ChatRequest) -> None:
    """As `/v1/chat/completions`, but the prompt extends the ids of the matching earlier turn."""
    exchange = Exchange.of(request)
    conversations = exchange.gateway.conversations
    size = exchange.work_size
    plan = await run_sized(size, lambda: ChatPlan(exchange.gateway.served, body))
    name = _name(exchange, conversation_id)
    with _holding(exchange) as hold:
        turn, seen = await conversations.open(
            name,
            hold,
            size,
            lambda tree: open_turn(tree, plan.chat, body, plan.context, plan.adapter),
        )
    job, parsers = plan.job(turn.prompt, recorded=True)
    job.affinity = name
    wire = RecordingFormat(body, job, plan.chat.tokenizer, plan.model, parsers)
    is_stored = False

    async def commit() -> None:
        nonlocal is_stored
        work = len(turn.prompt.ids) // 16 + wire.count_ids() * (1 + (body.top_logprobs or 0))
        records = await run_sized(work + 64 * body.n, lambda: turn.records(wire.sampled()))
        await conversations.commit(name, turn, seen, records, lambda: _check_client(exchange))
        is_stored = True

    with conversations.answering(name, turn, body.n):
        try:
            headers = turn.headers()
            await answer(exchange, job, wire, stream=body.stream, headers=headers, commit=commit)
        except ApiError:
            if is_stored and not body.stream:  # Its client left with part of a JSON value.
                conversations.withdraw(name, turn.id)
            raise


@router.get(f"{_PATH}/v1/models", response_model=ModelList)
async def list_conversation_models(request: Request, conversation_id: str) -> dict[str, Any]:
    """As `/v1/models`, for a client whose base URL is a conversation."""
    return await list_models(request)


@router.get(f"{_PATH}/v1/models/{{name:path}}", response_model=ModelCard)
async def read_conversation_model(request: Request, conversation_id: str, name: str) -> Any:
    return await read_model(request, name)


@router.get(_PATH, response_model=Conversation)
async def read_conversation(request: Request, conversation_id: str) -> None:
    """Each branch as ids, a loss mask and logprobs."""
    exchange = Exchange.of(request)
    name = _name(exchange, conversation_id)
    with _holding(exchange) as hold:
        async with exchange.gateway.conversations.reading(name, hold) as (tree, seen):
            if not tree.turns:
                raise _not_found()
            long_values, most_ids = LongValues(), seen.size // 4
            samples = (
                {key: long_values.list(values, most_ids, 2) for key, values in branch.items()}
                for branch in branches(tree)
            )
            await send_json(exchange, {"branches": long_values.one_by_one(samples)}, long_values)


@router.delete(_PATH, status_code=204)
async def delete_conversation(request: Request, conversation_id: str) -> Response:
    exchange = Exchange.of(request)
    if not await exchange.gateway.conversations.store.delete(_name(exchange, conversation_id)):
        raise _not_found()
    return Response(status_code=204)


def _name(exchange: Exchange, conversation_id: str) -> str:
    """A conversation belongs to its key. Its ids mean nothing to another model."""
    if exchange.gateway.settings.store == "none":
        message = "This server keeps no conversations. Its operator can give it a --store."
        raise ApiError(404, "conversations_off", message)
    if not re.fullmatch(r"[^\x00-\x1f]{1,256}", conversation_id):
        message = "A conversation's id has 1 to 256 characters, and no control character."
        raise BadRequestError(message, "conversation_id")
    return f"{exchange.owner}:{exchange.gateway.served.info.root}:{conversation_id}"


@contextmanager
def _holding(exchange: Exchange) -> Iterator[Hold]:
    """Count a conversation in the memory budget while it is open, and not through a generation.

    It counts for at most a quarter of the budget, so that none is too large ever to be opened.
    """
    budget, held = exchange.gateway.budget, 0

    def hold(size: int) -> None:
        nonlocal held
        _check_client(exchange)
        if size := min(size, budget.capacity // 4 - held):
            budget.take(exchange.owner, size, held)
            held += size

    try:
        yield hold
    finally:
        budget.give_back(exchange.owner, held)


def _check_client(exchange: Exchange) -> None:
    if exchange.connection.writer.is_closed:
        raise disconnected()


def _not_found() -> ApiError:
    return ApiError(404, "conversation_not_found", "There is no such conversation, or it expired.")
