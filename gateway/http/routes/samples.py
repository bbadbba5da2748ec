"""A trainer's routes: list conversations, export them, attach metadata, and delete them."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from gateway.conversations.conversation import Conversation, not_found
from gateway.conversations.conversations import Conversations
from gateway.conversations.listing import Entry, page_of
from gateway.conversations.namespaces import StoredModel
from gateway.conversations.stores import StoreDownError
from gateway.errors import ApiError, BadRequestError, UnavailableError
from gateway.http.bodies import validate
from gateway.http.exchange import Exchange
from gateway.http.route import new_router
from gateway.http.routes.conversations import CONVERSATION_PATH, stored_model
from gateway.http.send_json import send_json
from gateway.keys.keyring import Keyring
from gateway.pacing import take_turn
from gateway.protocols.common import error_body
from gateway.serving.exporting import export
from gateway.serving.json_text import to_json
from gateway.serving.long_values import PIECE_BYTES, LongValues
from gateway.serving.models import AbsentModel, Models
from gateway.serving.served_model import ServedModel
from schemas import conversations as wire

Query = TypeVar("Query", bound=BaseModel)

_DEFAULT_PAGE = 1000
_JSON_LINES = "application/x-ndjson"


def make_router(models: Models, conversations: Conversations, keyring: Keyring) -> APIRouter:
    router = new_router("conversations")

    def described(entry: Entry) -> dict[str, Any]:
        team = keyring.teams.get(entry.owner)
        return entry._asdict() | {"team": team and team.name}

    def owner_in(query: wire.ExportQuery) -> str | None:
        if query.team is None:
            return query.owner
        if query.owner is not None:
            raise BadRequestError("Give team or owner, not both.", "team")
        return keyring.owner_named(query.team)

    async def find(request: Request, conversation_id: str) -> Conversation:
        """With no `model` in the query it is looked for in each that the caller may use."""
        exchange, query = Exchange.of(request), _query(request, wire.ExportQuery)
        owner = owner_in(query)
        if not exchange.is_admin and owner not in (None, exchange.owner):
            raise ApiError(403, "admin_key_needed", "Only the admin key may name another owner.")
        known = (
            {query.model: await models.find(query.model, exchange)}
            if query.model
            else models.reachable(exchange)
        )
        find_in = partial(find_owner, exchange, conversation_id, owner)
        found = {
            name: conversation
            for name, model in known.items()
            if isinstance(model, ServedModel)
            and (conversation := await find_in(stored_model(model), must_exist=len(known) > 1))
        }
        if len(found) > 1:
            message = f"Several models have this id. Add ?model=, with one of {sorted(found)}."
            raise ApiError(409, "several_models", message, "model")
        for conversation in found.values():
            return conversation
        for name, model in known.items():
            if isinstance(model, AbsentModel):  # It may have it.
                raise model.unavailable(name)
        raise not_found()

    async def find_owner(
        exchange: Exchange,
        conversation_id: str,
        owner: str | None,
        model: StoredModel,
        *,
        must_exist: bool,
    ) -> Conversation | None:
        """An admin finds any team's, its own first. It names the team if several have this id."""
        owners = {"", *keyring.teams} if exchange.is_admin and owner is None else {owner}
        candidates = [
            Conversation(conversations, exchange, model, conversation_id, each) for each in owners
        ]
        if len(candidates) == 1 and not must_exist:
            return candidates[0]
        found = [candidate for candidate in candidates if await candidate.exists()]
        found = [each for each in found if each.owner == exchange.owner != ""] or found
        if len(found) > 1:
            message = "Several teams have this id. Add ?team= or ?owner=, from GET /conversations."
            raise ApiError(409, "several_owners", message, "owner")
        return found[0] if found else None

    async def page(
        model: StoredModel, query: wire.ListQuery, after: Entry, limit: int
    ) -> tuple[list[Entry], bool]:
        owner = None if query.team is None else keyring.owner_named(query.team)
        return await page_of(conversations, model, query.kind, query.prefix, after, limit, owner)

    async def lines(
        exchange: Exchange, model: StoredModel, query: wire.ListQuery, entry: Entry
    ) -> AsyncGenerator[bytes, None]:
        """A conversation that cannot be read is a line with an error."""
        try:
            conversation = Conversation(conversations, exchange, model, *entry)
            async with conversation.reading(as_replies=query.kind == "replies") as (samples, _):
                long_values = LongValues()
                value = export(samples, long_values, mask_shared=query.mask_shared)
                for piece in long_values.fill_in(to_json(described(entry) | value)):
                    yield piece
        except ApiError as error:
            if isinstance(error, StoreDownError):  # Each of the others would wait for it too.
                raise
            yield to_json(described(entry) | error_body(error))
        yield b"\n"

    async def export_many(exchange: Exchange, model: StoredModel, query: wire.ListQuery) -> None:
        limit = query.limit or wire.MAX_PAGE
        entries, has_more = await page(model, query, _entry_in(query.after), limit)
        await exchange.start(200, {"content-type": _JSON_LINES})
        unsent = bytearray()
        try:
            while entries:
                for entry in entries:
                    async with aclosing(lines(exchange, model, query, entry)) as pieces:
                        async for piece in pieces:
                            unsent += piece
                            if len(unsent) > PIECE_BYTES:
                                await exchange.add(bytes(unsent))
                                unsent.clear()
                            await take_turn()
                            exchange.check_connected()
                if query.limit or not has_more:
                    break
                entries, has_more = await page(model, query, entries[-1], limit)
        except UnavailableError as error:
            exchange.outcome = error.code
            unsent += to_json(error_body(error)) + b"\n"
        await exchange.end(bytes(unsent))

    @router.get(
        "/conversations",
        response_model=wire.ConversationList,
        responses={200: {"content": {_JSON_LINES: {}}}},
    )
    async def list_conversations(request: Request) -> None:
        """Every team's conversations whose ids start with `prefix`. It takes the admin key.

        With `export=true` the reply is a line of JSON for each, as its own route gives it.
        """
        query = _query(request, wire.ListQuery)
        model = stored_model(await models.find(query.model, Exchange.of(request)))
        if query.export:
            await export_many(Exchange.of(request), model, query)
            return
        entries, has_more = await page(
            model, query, _entry_in(query.after), query.limit or _DEFAULT_PAGE
        )
        cursor = f"{entries[-1].owner}:{entries[-1].id}" if has_more else None
        long_values = LongValues()
        data = long_values.list(map(described, entries), len(entries), 4)
        await send_json(Exchange.of(request), {"data": data, "next": cursor}, long_values)

    @router.get(CONVERSATION_PATH, response_model=wire.Conversation)
    async def read_conversation(request: Request, conversation_id: str) -> None:
        """Each branch as ids, a loss mask and logprobs, with the weights that sampled them."""
        mask_shared = _query(request, wire.ExportQuery).mask_shared
        conversation = await find(request, conversation_id)
        async with conversation.reading() as (samples, _):
            long_values = LongValues()
            reply = described(Entry(conversation.id, conversation.owner))
            reply |= export(samples, long_values, mask_shared=mask_shared)
            await send_json(Exchange.of(request), reply, long_values)

    @router.post(f"{CONVERSATION_PATH}/metadata", response_model=wire.MergedMetadata)
    async def annotate_conversation(
        request: Request, conversation_id: str, body: wire.Annotation
    ) -> dict[str, Any]:
        """Merge a reward or other metadata into that of the conversation, or of one turn."""
        conversation = await find(request, conversation_id)
        return {"metadata": await conversation.annotate(body.turn, body.metadata)}

    @router.delete(CONVERSATION_PATH, status_code=204)
    async def delete_conversation(request: Request, conversation_id: str) -> Response:
        await (await find(request, conversation_id)).delete()
        return Response(status_code=204)

    return router


def _query(request: Request, schema: type[Query]) -> Query:
    return validate(schema, dict(request.query_params))


def _entry_in(cursor: str) -> Entry:
    owner, colon, conversation_id = cursor.partition(":")
    if cursor and not colon:
        raise BadRequestError("after must be the next of an earlier page.", "after")
    return Entry(conversation_id, owner)
