"""The routes that describe the model and use its tokenizer. None of them generates."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from fastapi import Request

from detok import Stream, TextTooLongError
from gateway.chat.template import check_arguments
from gateway.errors import ApiError, BadRequestError, quoted
from gateway.http.exchange import Exchange
from gateway.http.pieces import LongValues, send_json
from gateway.http.route import make_router
from gateway.http.wire_openai import token_name
from gateway.threads import run_sized
from schemas.tokenizer import (
    DetokenizeReply,
    DetokenizeRequest,
    ModelCard,
    ModelList,
    TokenizeReply,
    TokenizeRequest,
    TokenizerInfo,
)

router = make_router("model")

_IDS_AT_ONCE = 1 << 15
_IDS_PER_PART = 4096
_BYTES_PER_ID = 8


@router.get("/v1/models", response_model=ModelList)
async def list_models(request: Request) -> dict[str, Any]:
    """The model, and the LoRA adapters that its engines have loaded."""
    gateway = Exchange.of(request).gateway
    info, since = gateway.served.info, gateway.served.since
    parents = dict.fromkeys(info.names) | dict.fromkeys(gateway.pool.adapters, info.names[0])
    cards = [
        ModelCard(
            id=name,
            created=since,
            root=name if parent else info.root,
            parent=parent,
            max_model_len=info.context_length,
        )
        for name, parent in parents.items()
    ]
    return ModelList(data=cards).model_dump()


@router.get("/v1/models/{name:path}", response_model=ModelCard)
async def read_model(request: Request, name: str) -> Any:
    for card in (await list_models(request))["data"]:
        if card["id"] == name:
            return card
    raise ApiError(404, "model_not_found", f"The model {quoted(name)} is not served here.", "model")


@router.post("/tokenize", response_model=TokenizeReply)
async def tokenize(request: Request, body: TokenizeRequest) -> None:
    """The ids of a text, or of the prompt that a chat would have."""
    exchange = Exchange.of(request)
    served = exchange.gateway.served
    served.planner.adapter_for(body.model)
    tokenizer = served.tokenizer
    text, special = body.prompt or "", body.add_special_tokens is not False

    def encode() -> tuple[int, list[int]]:
        if body.messages:
            check_arguments(body.messages)
            template = served.require_chat().template
            messages = list(map(template.escape, body.messages))
            ids = template.markers.encode(template.render(messages, template.context(body)))
        elif body.count_only:
            return tokenizer.count(text, add_special_tokens=special), []
        else:
            ids = tokenizer.encode(text, add_special_tokens=special)
        return len(ids), ids

    try:
        count, ids = await run_sized(exchange.work_size, encode)
    except TextTooLongError as error:
        param = "messages" if body.messages else "prompt"
        raise BadRequestError(f"{error} Send it in parts.", param, "text_too_long") from None
    exchange.hold(_BYTES_PER_ID * len(ids))
    long_values = LongValues()
    reply: dict[str, Any] = {"count": count, "max_model_len": served.info.context_length}
    if not body.count_only:
        reply["tokens"] = ids if count <= _IDS_AT_ONCE else long_values.list(ids, count)
        if body.return_token_strs:
            names = (token_name(tokenizer.token_bytes(token_id)) for token_id in ids)
            reply["token_strs"] = long_values.list(names, count)
    await send_json(exchange, reply, long_values)


@router.post("/detokenize", response_model=DetokenizeReply)
async def detokenize(request: Request, body: DetokenizeRequest) -> None:
    """The text of some ids."""
    exchange = Exchange.of(request)
    served = exchange.gateway.served
    served.planner.adapter_for(body.model)
    ids, skip = body.tokens, body.skip_special_tokens
    long_values = LongValues()
    if len(ids) <= _IDS_AT_ONCE:
        text = served.tokenizer.decode(ids, skip_special_tokens=skip)
    else:
        text = long_values.text(_in_parts(served.tokenizer.stream(skip_special_tokens=skip), ids))
    await send_json(exchange, {"prompt": text}, long_values)


def _in_parts(stream: Stream, ids: list[int]) -> Iterator[str]:
    for start in range(0, len(ids), _IDS_PER_PART):
        yield "".join(map(stream.push, ids[start : start + _IDS_PER_PART]))
    yield stream.flush()


@router.get("/tokenizer_info", response_model=TokenizerInfo)
async def tokenizer_info(request: Request) -> dict[str, Any]:
    served = Exchange.of(request).gateway.served
    names = ("bos_token", "eos_token", "pad_token", "unk_token")
    return {name: served.tokenizer.named_tokens.get(name) for name in names} | {
        "chat_template": served.chat.default_source if served.chat else None,
        "vocab_size": served.tokenizer.vocab_size,
        "max_model_len": served.info.context_length,
    }
