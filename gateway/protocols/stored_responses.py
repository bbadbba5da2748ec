"""OpenAI's views of a stored response, made from the JSON documents that its encoder gave."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Raw

from gateway.errors import ApiError, BadRequestError, UnavailableError, quoted

RESPONSE, OUTPUT, INPUT = "response", "output", "input"
"""The documents: the response without its output, and two lists of items."""
STREAM = "stream"
"""A background response also has this one: the id of the stream that keeps its events."""

_MOST_ITEMS = 100


class _Identified(msgspec.Struct):
    id: str | None = None


_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_decode_items = msgspec.json.Decoder(list[Raw]).decode
decode_stream_id = msgspec.json.Decoder(str).decode
_decode_id = msgspec.json.Decoder(_Identified).decode


@dataclass(frozen=True, slots=True)
class Page:
    """The part of a list that a query asks for."""

    limit: int
    is_newest_first: bool
    after: str | None
    before: str | None

    @classmethod
    def of(cls, query: Mapping[str, str]) -> Page:
        limit, order = query.get("limit") or "20", query.get("order") or "desc"
        if not (len(limit) < 9 and limit.isdecimal() and 1 <= int(limit) <= _MOST_ITEMS):
            raise BadRequestError(f"limit must be from 1 to {_MOST_ITEMS}.", "limit")
        if order not in ("asc", "desc"):
            raise BadRequestError("order must be asc or desc.", "order")
        after, before = query.get("after") or None, query.get("before") or None
        return cls(int(limit), order == "desc", after, before)


def whole_response(response: bytes, output: bytes) -> dict[str, Raw]:
    return _decode_fields(response) | {OUTPUT: Raw(output)}


def status_of(response: Mapping[str, Raw]) -> str:
    return msgspec.json.decode(response["status"], type=str)


def events_to_skip(query: Mapping[str, str]) -> int | None:
    """None if the query does not ask for a stream."""
    stream, last = (query.get("stream") or "false").lower(), query.get("starting_after") or "-1"
    if stream not in ("true", "1", "false", "0"):
        raise BadRequestError("stream must be true or false.", "stream")
    if not re.fullmatch(r"-1|[0-9]{1,18}", last):
        message = "starting_after must be the sequence_number of an event."
        raise BadRequestError(message, "starting_after")
    return int(last) + 1 if stream in ("true", "1") else None


def failed_unless_ended(response: dict[str, Raw]) -> dict[str, Raw]:
    """For a background response that no replica runs."""
    if status_of(response) != "in_progress":
        return response
    failure = {"status": "failed", "error": {"code": "server_error", "message": lost().message}}
    return response | _decode_fields(msgspec.json.encode(failure))


def check_cancelled(response: Mapping[str, Raw]) -> None:
    """Clients know this wording."""
    if (status := status_of(response)) != "cancelled":
        article = "an" if status.startswith("i") else "a"
        raise BadRequestError(f"Cannot cancel {article} {status} response.", code="response_ended")


def deleted(response_id: str) -> dict[str, Any]:
    return {"id": response_id, "object": "response", "deleted": True}


def input_items(chain: Sequence[Sequence[bytes | None]], page: Page) -> dict[str, Any]:
    """All that the last of a chain was made from. Each link is its input and its output."""
    documents = [document for link in chain for document in link][:-1]
    items = [item for document in documents if document for item in _decode_items(document)]
    if page.is_newest_first:
        items.reverse()
    ids = [_decode_id(item).id for item in items]
    # A client may send one id twice. Paging then skips some items, but never goes in a circle.
    places = {item_id: place for place, item_id in enumerate(ids)}

    def place_of(item_id: str, param: str) -> int:
        if item_id not in places:
            raise BadRequestError(f"The response has no input item {quoted(item_id)}.", param)
        return places[item_id]

    start = place_of(page.after, "after") + 1 if page.after else 0
    end = place_of(page.before, "before") if page.before else len(items)
    chosen = slice(start, min(start + page.limit, end))
    return {
        "object": "list",
        "data": items[chosen],
        "first_id": next(iter(ids[chosen]), None),
        "last_id": next(reversed(ids[chosen]), None),
        "has_more": chosen.stop < end,
    }


def not_found(response_id: str) -> ApiError:
    message = (
        f"Response with id {quoted(response_id)} not found. It was not stored for this key, "
        "or it has been deleted, has expired or has made room for newer ones."
    )
    return ApiError(404, "response_not_found", message)


def not_background(verb: str, param: str | None = None) -> ApiError:
    return BadRequestError(f"Only a response created with background can be {verb}.", param)


def cancelled() -> ApiError:
    return ApiError(410, "cancelled", "The response was cancelled.")


def lost() -> ApiError:
    message = "The replica that ran this response has stopped, or has lost its store."
    return UnavailableError("response_lost", message)
