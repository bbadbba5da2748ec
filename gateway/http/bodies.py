"""From a request's body to its schema, with an error that names the first thing wrong."""

from __future__ import annotations

import asyncio
from difflib import get_close_matches
from functools import cache
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from gateway.errors import BadRequestError, quoted
from gateway.http.exchange import Exchange
from gateway.json_limits import MAX_TOKEN_IDS, MAX_VALUES, count_values, too_many_values
from gateway.pacing import take_turn
from gateway.threads import let_the_loop_run, run_sized

Body = TypeVar("Body", bound=BaseModel)

_ON_LOOP_BYTES = 64 << 10
"""A body of this size cannot hold too many values, and parses within milliseconds."""
_WORK_PER_OBJECT = 100
"""4 KB of empty messages keep Gemma's template busy for a tenth of a second."""
_SIMPLE_BYTES = 512 << 10
_SIMPLE_COMPOUND = 20_000
_NOT_PUNCTUATION = bytes(byte for byte in range(256) if byte not in b'"[{,:.')
_PAUSE_SECONDS = 0.003
_TOKEN_ID_FIELDS = ("prompt", "resume_from", "token_ids", "tokens")
_BYTES_PER_VALUE = 36
_BYTES_PER_COMPOUND = 200
_HUGE_BYTES = 1 << 20


async def read_body(exchange: Exchange, schema: type[Body]) -> Body:
    body = await exchange.read_body()
    if len(body) <= _ON_LOOP_BYTES or _is_surely_simple(body):
        exchange.hold(_BYTES_PER_VALUE * body.count(b","))
        exchange.work_size += _WORK_PER_OBJECT * body.count(b"{")
        return validate(schema, _parse(body))

    count = await run_sized(len(body), lambda: count_values(body))
    if count.compound > MAX_VALUES:
        raise too_many_values("A body")
    if count.total > MAX_TOKEN_IDS + MAX_VALUES:
        message = (
            f"A body may hold at most {MAX_TOKEN_IDS} token ids and {MAX_VALUES} other values."
        )
        raise BadRequestError(message, None, "too_many_values")
    exchange.hold(_BYTES_PER_VALUE * count.total + _BYTES_PER_COMPOUND * count.compound)
    is_huge = len(body) > _HUGE_BYTES
    if is_huge and (b"\\u" in body or not body.isascii()):
        exchange.hold(3 * len(body))  # One emoji makes Python keep 4 bytes for each letter.

    def parse() -> Body:
        value = _parse(body)
        id_fields = [value.get(name) for name in _TOKEN_ID_FIELDS if name in schema.model_fields]
        if count.total - sum(map(_count_ids, id_fields)) > MAX_VALUES:
            raise too_many_values("A body")
        if is_huge:
            let_the_loop_run()
        return validate(schema, value)

    parsed = await run_sized(len(body), parse)
    if is_huge:  # Planning and freeing a million ids would follow their check with no break.
        await asyncio.sleep(_PAUSE_SECONDS)
    await take_turn()
    return parsed


async def read_admins_body(exchange: Exchange, schema: type[Body]) -> Body:
    """With no limit on its values. A weight transfer lists each of a model's tensors."""
    body = await exchange.read_body()
    return await run_sized(len(body), lambda: validate(schema, _parse(body)))


def _is_surely_simple(body: bytearray) -> bool:
    """Whether it has few values even if all punctuation inside its strings were JSON's own.

    This spares an ordinary long prompt the exact count, and two trips to a thread.
    """
    if len(body) > _SIMPLE_BYTES:
        return False
    marks = body.translate(None, _NOT_PUNCTUATION)
    separators, points = marks.count(b",") + marks.count(b":"), marks.count(b".")
    compound = len(marks) - separators - points
    return compound <= _SIMPLE_COMPOUND and separators + 2 * points + compound < MAX_VALUES


def _parse(body: bytearray) -> dict[str, Any]:
    try:
        value = from_json(body, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        reason = str(error).replace("recursion limit exceeded", "nested over 200 deep")
        raise BadRequestError(
            f"The body is not valid UTF-8 JSON: {reason}.", None, "invalid_json"
        ) from None
    if not isinstance(value, dict):
        raise BadRequestError("The body must be a JSON object.", None, "invalid_json")
    return value


def _count_ids(field: Any) -> int:
    """The items of a list, or of a list of lists. The schema refuses any that is not an id."""
    if not (field and isinstance(field, list)):
        return 0
    if isinstance(field[0], list):
        return sum(len(item) for item in field if isinstance(item, list))
    return len(field)


def validate(schema: type[Body], value: dict[str, Any]) -> Body:
    try:
        return schema.model_validate(value)
    except ValidationError as error:
        problems = error.errors(include_url=False, include_context=False, include_input=False)
    # A misspelt field also shows as a missing one, and the first is the cause.
    problem = min(problems, key=lambda problem: problem["type"] != "extra_forbidden")
    steps = [step for step in problem["loc"] if not str(step).startswith(("<", "[key]"))]
    param = "".join(f"[{s}]" if isinstance(s, int) else f".{s[:64]}" for s in steps).lstrip(".")
    if problem["type"] == "extra_forbidden":
        name = str(problem["loc"][-1])
        known = schema.model_fields if len(steps) == 1 else _nested_fields(schema)
        hint = "".join(f" Did you mean {n!r}?" for n in get_close_matches(name[:64], known, 1))
        message = f"The field {quoted(name)} is unknown or not supported.{hint}"
        raise BadRequestError(message, param, "unknown_field")
    reason = problem["msg"].removeprefix("Value error, ").partition(" or instance of")[0]
    raise BadRequestError(f"{param}: {reason}." if param else f"{reason}.", param or None)


@cache
def _nested_fields(schema: type[BaseModel]) -> list[str]:
    definitions = schema.model_json_schema().get("$defs", {}).values()
    return [name for definition in definitions for name in definition.get("properties", ())]
