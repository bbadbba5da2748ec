"""Chat completions whose turns are kept as ids, and the training samples that they add up to."""

from __future__ import annotations

import re
from functools import partial
from typing import Any

from fastapi import Request, Response

from gateway.api.exchange import Exchange, to_json
from gateway.api.replies import answer
from gateway.api.routes.model import list_models, read_model
from gateway.api.routes.openai import CHUNKS, ChatPlan
from gateway.api.routing import make_router
from gateway.api.wire_openai import ChatFormat
from gateway.chat.parsers import Parser, Parts
from gateway.conversations.conversations import OpenTurn
from gateway.conversations.turns import Tree
from gateway.errors import ApiError, BadRequestError
from gateway.generation.job import Backlog, Update
from gateway.threads import run_sized
from schemas.conversations import Conversation
from schemas.messages import FunctionCall, Message, ToolCall
from schemas.openai import ChatCompletion, ChatRequest
from schemas.tokenizer import ModelCard, ModelList

router = make_router("conversations")

_PATH = "/conversations/{conversation_id}"


class RecordingFormat(ChatFormat):
    """A chat reply that also remembers what it said."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.is_plain = False
        self._outputs = Backlog()
        self._said: list[list[Parts]] = [[] for _ in self._job.requests]

    def event(self, update: Update) -> bytes:
        self._outputs.add(update)
        return super().event(update)

    def records(self, turn: OpenTurn) -> list[bytes]:
        records = []
        for output in self._outputs.take():
            said = self._said[output.index] or [Parts(output.text)]
            reply = Message(
                role="assistant",
                content="".join(parts.content for parts in said),
                reasoning="".join(parts.reasoning for parts in said),
                tool_calls=[
                    ToolCall(id=c.id, function=FunctionCall(name=c.name, arguments=c.arguments))
                    for parts in said
                    for c in parts.calls
                ],
            )
            output.finish_reason = self.finish_reason(output)
            records.append(turn.record(reply, output))
        return records

    def _whole_choice(self, update: Update) -> dict[str, Any]:
        self._outputs.add(update)
        return super()._whole_choice(update)

    def _parse(self, update: Update, parser: Parser) -> Parts:
        parts = super()._parse(update, parser)
        self._said[update.index].append(parts)
        return parts


@router.post(f"{_PATH}/v1/chat/completions", response_model=ChatCompletion, responses=CHUNKS)
async def create_turn(request: Request, conversation_id: str, body: ChatRequest) -> None:
    """As `/v1/chat/completions`, but the prompt extends the ids of the matching earlier turn."""
    exchange = Exchange.of(request)
    conversations = exchange.gateway.conversations
    size = exchange.body_size
    plan = await run_sized(
        size if body.tools or body.chat_template_kwargs else 0,
        lambda: ChatPlan(exchange.gateway.served, body),
    )
    name = _name(exchange, conversation_id)
    async with conversations.turn(name, plan.chat, body, plan.context, plan.adapter, size) as turn:
        job, parsers = plan.job(turn.prompt, recorded=True)
        job.affinity = name
        wire = RecordingFormat(body, job, plan.chat.tokenizer, plan.model, parsers)
        await answer(
            exchange,
            job,
            wire,
            stream=body.stream,
            headers=turn.headers(),
            commit=lambda: conversations.store.append(name, wire.records(turn)),
        )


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
    tree = Tree(await exchange.gateway.conversations.store.read(_name(exchange, conversation_id)))
    if not tree.turns:
        raise _not_found()

    # One at a time, since every branch repeats the ids that it shares with the others.
    await exchange.start(200, {"content-type": "application/json"})
    opening = b'{"branches":['
    for leaf in tree.leaves():
        if exchange.connection.outlet.is_closed:
            break
        branch = await run_sized(tree.size, partial(tree.branch, leaf))
        await exchange.add(opening + to_json(branch))
        opening = b","
    await exchange.end(b"]}")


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


def _not_found() -> ApiError:
    return ApiError(404, "conversation_not_found", "There is no such conversation, or it expired.")
