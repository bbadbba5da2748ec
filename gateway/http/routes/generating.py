"""A route for each protocol in the registry, and for each chat protocol one in a conversation."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from fastapi import APIRouter, Request

from gateway.caller import Hold
from gateway.conversations.chain import Chain
from gateway.conversations.conversations import Conversations
from gateway.errors import ApiError
from gateway.generation.options import GenerationOptions
from gateway.http.background import BackgroundResponses
from gateway.http.exchange import Exchange
from gateway.http.route import add_post, new_router, streams
from gateway.http.routes.conversations import add_chat_route, conversation_of, stored_model
from gateway.http.sinks.resumable import ResumableStreams
from gateway.http.sinks.sending import send_answer
from gateway.protocols.base import Counting, WireProtocol
from gateway.protocols.registry import CHAT_PROTOCOLS, COMPLETION_PROTOCOLS
from gateway.serving.chat_turn import ChatTurn, run_chat_turn
from gateway.serving.completion import CompletionInput, plan_completion
from gateway.serving.counting import prompt_ids
from gateway.serving.encoding import Answer
from gateway.serving.ignored import ignored_header
from gateway.serving.json_text import to_json
from gateway.serving.keeping import Recall
from gateway.serving.models import Models
from gateway.serving.rates.limits import RateLimits
from gateway.serving.recalling import recall
from gateway.serving.served_model import ServedModel

Send = Callable[[Exchange, Answer], Awaitable[None]]


def make_router(
    models: Models,
    conversations: Conversations,
    resumable: ResumableStreams,
    background: BackgroundResponses,
    rates: RateLimits,
) -> APIRouter:
    router = new_router()

    def sender(send: Send, exchange: Exchange) -> Callable[[Answer], Awaitable[None]]:
        """Gives what sends the request's answer, if its team's rates allow it."""
        if not exchange.team.has_rates:
            return partial(send, exchange)
        rates.refuse_early(exchange.team, exchange.work_size)
        return partial(send_charged, send, exchange)

    async def send_charged(send: Send, exchange: Exchange, answer: Answer) -> None:
        exchange.charge = await rates.admit(exchange.team, answer.job)
        answer.job.on_end = exchange.charge.settle
        await send(exchange, answer)

    def add_completion(protocol: WireProtocol[Any, CompletionInput]) -> None:
        async def complete(request: Request, body: Any) -> None:
            exchange, completion = Exchange.of(request), protocol.decode(body)
            assert isinstance(completion, CompletionInput)
            exchange.user = protocol.user_of(body)
            if span := exchange.span:
                span.note_request(completion.options.model, is_streamed=completion.stream)
            model = await models.find(completion.options.model, exchange)
            _name_the_run(completion.options, exchange)
            request_id = exchange.header(b"x-request-id")
            send = sender(resumable.answer if completion.is_resumable else send_answer, exchange)
            await send(await plan_completion(completion, model, exchange, request_id))

        add_post(router, complete, protocol.request_schema, **_described(protocol))

    async def recalled(
        decoded: ChatTurn | Recall[ChatTurn], exchange: Exchange, hold: Hold
    ) -> tuple[ChatTurn, ServedModel, Chain]:
        turn, earlier = await recall(decoded, conversations, exchange, hold)
        if span := exchange.span:
            span.note_request(turn.options.model, is_streamed=turn.stream)
        model = await models.find(turn.options.model, exchange)
        _name_the_run(turn.options, exchange)
        turn.chat = model.require_dialect().with_thinking(turn.chat)
        return turn, model, Chain(conversations, exchange, stored_model(model), earlier)

    def add_chat(protocol: WireProtocol[Any, ChatTurn]) -> None:
        async def chat(request: Request, body: Any) -> None:
            exchange = Exchange.of(request)
            exchange.user = protocol.user_of(body)
            with exchange.holding() as hold:
                try:
                    turn, model, chain = await recalled(protocol.decode(body), exchange, hold)
                    answer = background.answer if turn.is_background else send_answer
                    conversation = conversation_of(request, conversations, model)
                    send = sender(answer, exchange)
                    await run_chat_turn(turn, model, exchange, send, conversation, chain)
                except ApiError as error:
                    if exchange.status or not (events := protocol.refusal_events(body, error)):
                        raise
                    exchange.outcome = error.code
                    await exchange.reply(events, headers={"content-type": "text/event-stream"})

        add_chat_route(router, chat, protocol.request_schema, **_described(protocol))

    def add_counting(protocol: WireProtocol[Any, ChatTurn], counting: Counting) -> None:
        async def count(request: Request, body: Any) -> None:
            exchange = Exchange.of(request)
            with exchange.holding() as hold:
                turn, model, chain = await recalled(counting.decode(body), exchange, hold)
                conversation = conversation_of(request, conversations, model)
                extended = conversation or (chain if chain.has_earlier else None)
                ids = await prompt_ids(turn.chat, model, turn.options.model, exchange, extended)
            reply = to_json(counting.reply(len(ids)))
            await exchange.reply(reply, headers=ignored_header(turn.ignored))

        add_chat_route(
            router,
            count,
            counting.request_schema,
            path=counting.path,
            name=f"count_for_{protocol.name}",
            tags=[protocol.tag],
            description=f"The length of the prompt that this body has at `{protocol.path}`.",
            response_model=counting.reply_schema,
        )

    for completion_protocol in COMPLETION_PROTOCOLS:
        add_completion(completion_protocol)
    for chat_protocol in CHAT_PROTOCOLS:
        add_chat(chat_protocol)
        if chat_protocol.counting:
            add_counting(chat_protocol, chat_protocol.counting)
    return router


def _name_the_run(options: GenerationOptions, exchange: Exchange) -> None:
    """Trainers' clients send a rollout's turns with one `X-Session-ID`, as vLLM's router asks."""
    options.cache_key = options.cache_key or exchange.header(b"x-session-id")


def _described(protocol: WireProtocol[Any, Any]) -> dict[str, Any]:
    return {
        "path": protocol.path,
        "name": protocol.name,
        "tags": [protocol.tag],
        "description": protocol.description,
        "response_model": protocol.reply_schema,
        "responses": streams(protocol.reply_description),
    }
