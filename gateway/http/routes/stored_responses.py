"""Reading and deleting a stored response, also for a client whose base URL is a conversation."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import APIRouter, Request

from gateway.conversations.replies import Replies
from gateway.http.exchange import Exchange
from gateway.http.route import new_router
from gateway.http.routes.conversations import CONVERSATION_PATH
from gateway.http.send_json import send_json
from gateway.protocols import stored_responses as views
from gateway.protocols.stored_responses import INPUT, OUTPUT, RESPONSE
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


def make_router(replies: Replies) -> APIRouter:
    router = new_router("responses")

    async def read_response(request: Request, response_id: str) -> None:
        """A stored response, as its request was answered."""
        exchange, wanted = Exchange.of(request), [(response_id, RESPONSE), (response_id, OUTPUT)]
        with exchange.holding() as hold:
            found = await replies.documents(exchange.owner, wanted, hold)
            if len(found) < len(wanted):
                raise views.not_found(response_id)
            response = views.whole_response(*(found[name] for name in wanted))
            await send_json(exchange, response, LongValues())

    async def list_input_items(request: Request, response_id: str) -> None:
        """What a response was made from. The query takes `limit`, `order`, `after` and `before`."""
        exchange, page = Exchange.of(request), views.Page.of(request.query_params)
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
        """Responses that already follow it keep their history."""
        if not await replies.delete(Exchange.of(request).owner, response_id, [RESPONSE]):
            raise views.not_found(response_id)
        return views.deleted(response_id)

    add_response_route(router, "GET", read_response)
    add_response_route(router, "GET", list_input_items, "/input_items")
    add_response_route(router, "DELETE", delete_response)
    return router
