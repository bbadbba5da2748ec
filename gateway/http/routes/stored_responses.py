"""Reading, cancelling and deleting a stored response, also under a conversation's path."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import APIRouter, Request
from msgspec import Raw

from gateway.conversations.conversations import Conversations
from gateway.http.background import BackgroundResponses
from gateway.http.exchange import Exchange
from gateway.http.route import new_router
from gateway.http.routes.conversations import CONVERSATION_PATH
from gateway.http.send_json import send_json
from gateway.protocols import stored_responses as views
from gateway.protocols.stored_responses import INPUT, OUTPUT, RESPONSE, STREAM
from gateway.serving.long_values import LongValues
from gateway.threads import run_sized

_PATH = "/v1/responses/{response_id}"


def add_response_route(
    router: APIRouter,
    method: str,
    endpoint: Callable[[Request, str], Awaitable[Any]],
    below: str = "",
) -> None:
    """Add a route at or `below` a response's path, and the same under a conversation."""

    async def in_conversation(request: Request, conversation_id: str, response_id: str) -> Any:
        return await endpoint(request, response_id)

    path = _PATH + below
    router.add_api_route(path, endpoint, methods=[method])
    router.add_api_route(
        CONVERSATION_PATH + path,
        in_conversation,
        methods=[method],
        name=f"{endpoint.__name__}_in_conversation",
        description=f"As `{path}`, for a client whose base URL is a conversation.",
    )


def make_router(conversations: Conversations, background: BackgroundResponses) -> APIRouter:
    router, replies = new_router("responses"), conversations.replies

    async def ready(request: Request) -> Exchange:
        exchange = Exchange.of(request)
        await conversations.joining.wait(exchange.owner)
        return exchange

    async def documents(exchange: Exchange, response_id: str, *names: str) -> list[bytes]:
        wanted = [(response_id, name) for name in names]
        found = await replies.documents(exchange.owner, wanted, exchange.hold)
        if len(found) < len(wanted):
            raise views.not_found(response_id)
        return [found[name] for name in wanted]

    async def stream_of(exchange: Exchange, response_id: str) -> str | None:
        """None unless this team has a background response of that id."""
        found = await replies.documents(exchange.owner, [(response_id, STREAM)], exchange.hold)
        return next(map(views.decode_stream_id, found.values()), None)

    async def current(exchange: Exchange, response_id: str) -> dict[str, Raw]:
        async def stored() -> dict[str, Raw]:
            return views.whole_response(*await documents(exchange, response_id, RESPONSE, OUTPUT))

        response = await stored()
        if views.status_of(response) != "in_progress":
            return response
        stream_id = await stream_of(exchange, response_id)
        if stream_id and await background.is_running(stream_id):
            return response
        return views.failed_unless_ended(await stored())  # It may have ended just now.

    async def read_response(request: Request, response_id: str) -> None:
        """A stored response. With `stream`, a background one's events after `starting_after`."""
        exchange, skipped = await ready(request), views.events_to_skip(request.query_params)
        if skipped is None:
            await send_json(exchange, await current(exchange, response_id), LongValues())
        elif stream_id := await stream_of(exchange, response_id):
            await background.stream(exchange, response_id, stream_id, skipped)
        else:
            await documents(exchange, response_id, RESPONSE)
            raise views.not_background("streamed again", "stream")

    async def cancel_response(request: Request, response_id: str) -> None:
        """Stop a background response. Asking again gives the same answer."""
        exchange = await ready(request)
        if stream_id := await stream_of(exchange, response_id):
            await background.cancel(stream_id)
        response = await current(exchange, response_id)
        if not stream_id:
            raise views.not_background("cancelled")
        views.check_cancelled(response)
        await send_json(exchange, response, LongValues())

    async def list_input_items(request: Request, response_id: str) -> None:
        """What a response was made from. The query takes `limit`, `order`, `after` and `before`."""
        exchange, page = await ready(request), views.Page.of(request.query_params)
        with exchange.holding() as hold:
            chain = await replies.documents_up_to(
                exchange.owner, response_id, (INPUT, OUTPUT), hold
            )
            if not chain or chain[-1][0] is None:
                raise views.not_found(response_id)
            size = sum(len(document or b"") for link in chain for document in link)
            listed = await run_sized(size // 8, lambda: views.input_items(chain, page))
            await send_json(exchange, listed, LongValues())

    async def delete_response(request: Request, response_id: str) -> Any:
        """One that still runs is stopped. Responses that follow it keep their history."""
        exchange = await ready(request)
        if stream_id := await stream_of(exchange, response_id):
            await background.forget(stream_id)
        if not await replies.delete(exchange.owner, response_id, [RESPONSE]):
            raise views.not_found(response_id)
        return views.deleted(response_id)

    add_response_route(router, "GET", read_response)
    add_response_route(router, "GET", list_input_items, "/input_items")
    add_response_route(router, "POST", cancel_response, "/cancel")
    add_response_route(router, "DELETE", delete_response)
    return router
