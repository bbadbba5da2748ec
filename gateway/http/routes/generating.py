"""A route for each protocol in the registry, and for each chat protocol one in a conversation."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from fastapi import APIRouter, Request

from gateway.conversations.conversation import Conversation
from gateway.conversations.conversations import Conversations
from gateway.http.exchange import Exchange
from gateway.http.route import new_router, streams
from gateway.http.routes.conversations import CONVERSATION_PATH
from gateway.http.sinks.resumable import ResumableStreams
from gateway.http.sinks.sending import send_answer
from gateway.protocols.base import WireProtocol
from gateway.protocols.registry import CHAT_PROTOCOLS, COMPLETION_PROTOCOLS
from gateway.serving.chat_turn import ChatTurn, run_chat_turn
from gateway.serving.completion import CompletionInput, plan_completion
from gateway.serving.models import Models

_Endpoint = Callable[..., Awaitable[None]]


def make_router(
    models: Models, conversations: Conversations, resumable: ResumableStreams
) -> APIRouter:
    router = new_router()

    def add_completion(protocol: WireProtocol[Any, CompletionInput]) -> None:
        async def complete(request: Request, body: Any) -> None:
            exchange, completion = Exchange.of(request), protocol.decode(body)
            model = models.find(completion.options.model)
            answer = await plan_completion(completion, model, exchange)
            await (resumable.answer if completion.is_resumable else send_answer)(exchange, answer)

        _add(router, protocol, complete)

    def add_chat(protocol: WireProtocol[Any, ChatTurn]) -> None:
        async def run(exchange: Exchange, turn: ChatTurn, conversation_id: str | None) -> None:
            model = models.find(turn.options.model)
            conversation = None
            if conversation_id is not None:
                root = model.info.root
                conversation = Conversation(conversations, exchange, root, conversation_id)
            await run_chat_turn(turn, model, exchange, partial(send_answer, exchange), conversation)

        async def chat(request: Request, body: Any) -> None:
            await run(Exchange.of(request), protocol.decode(body), None)

        async def chat_in_conversation(request: Request, conversation_id: str, body: Any) -> None:
            await run(Exchange.of(request), protocol.decode(body), conversation_id)

        _add(router, protocol, chat)
        _add(
            router,
            protocol,
            chat_in_conversation,
            path=CONVERSATION_PATH + protocol.path,
            name="create_turn",
            tags=["conversations"],
            description=(
                f"As `{protocol.path}`, but the prompt extends the ids of "
                "the matching earlier turn."
            ),
        )

    for completion_protocol in COMPLETION_PROTOCOLS:
        add_completion(completion_protocol)
    for chat_protocol in CHAT_PROTOCOLS:
        add_chat(chat_protocol)
    return router


def _add(
    router: APIRouter, protocol: WireProtocol[Any, Any], endpoint: _Endpoint, **overrides: Any
) -> None:
    endpoint.__annotations__["body"] = protocol.request_schema  # FastAPI and `Route` read it there.
    options: dict[str, Any] = {
        "path": protocol.path,
        "name": protocol.name,
        "tags": [protocol.tag],
        "description": protocol.description,
        "response_model": protocol.reply_schema,
        "responses": streams(protocol.reply_description),
    }
    router.add_api_route(endpoint=endpoint, methods=["POST"], **options | overrides)
