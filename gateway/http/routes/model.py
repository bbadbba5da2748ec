"""The routes that describe the model and use its tokenizer. None of them generates."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from fastapi import APIRouter, Request

from detok import Stream, TextTooLongError, Tokenizer
from gateway.budget import BYTES_PER_ENCODED_ID
from gateway.conversations.conversations import Conversations
from gateway.http.exchange import Exchange
from gateway.http.route import new_router
from gateway.http.routes.conversations import add_chat_route, conversation_of
from gateway.http.send_json import send_json
from gateway.protocols.common import token_name
from gateway.protocols.model_cards import model_card, model_list
from gateway.protocols.openai_messages import decode_chat
from gateway.serving.counting import prompt_ids, too_long_to_encode
from gateway.serving.long_values import LongValues
from gateway.serving.models import Models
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

_IDS_AT_ONCE = 1 << 15
_IDS_PER_PART = 4096


def make_router(models: Models, conversations: Conversations) -> APIRouter:
    router = new_router("model")

    @router.get("/v1/models", response_model=ModelList)
    async def list_models(request: Request) -> dict[str, Any]:
        """The models, and the LoRA adapters that their engines have loaded."""
        return model_list(models, Exchange.of(request), request.query_params)

    @router.get("/v1/models/{name:path}", response_model=ModelCard)
    async def read_model(request: Request, name: str) -> Any:
        return await model_card(models, Exchange.of(request), name)

    async def tokenize(request: Request, body: TokenizeRequest) -> None:
        """The ids of a text, or of the prompt that a chat would have."""
        exchange = Exchange.of(request)
        model = await models.find(body.model, exchange)
        tokenizer = model.tokenizer
        if body.messages:
            chat = decode_chat(body.messages, body)
            conversation = conversation_of(request, conversations, model)
            ids = await prompt_ids(chat, model, body.model, exchange, conversation)
            count = len(ids)
        else:
            count, ids = await _encode_text(tokenizer, body, exchange)
        long_values = LongValues()
        reply: dict[str, Any] = {"count": count, "max_model_len": model.info.context_length}
        if not body.count_only:
            reply["tokens"] = ids if count <= _IDS_AT_ONCE else long_values.list(ids, count)
            if body.return_token_strs:
                names = (token_name(tokenizer.token_bytes(token_id)) for token_id in ids)
                reply["token_strs"] = long_values.list(names, count)
        await send_json(exchange, reply, long_values)

    add_chat_route(
        router,
        tokenize,
        TokenizeRequest,
        path="/tokenize",
        name="tokenize",
        response_model=TokenizeReply,
    )

    @router.post("/detokenize", response_model=DetokenizeReply)
    async def detokenize(request: Request, body: DetokenizeRequest) -> None:
        """The text of some ids."""
        exchange = Exchange.of(request)
        model = await models.find(body.model, exchange)
        ids, skip = body.tokens, body.skip_special_tokens
        long_values = LongValues()
        if len(ids) <= _IDS_AT_ONCE:
            text = model.tokenizer.decode(ids, skip_special_tokens=skip)
        else:
            text = long_values.text(
                _in_parts(model.tokenizer.stream(skip_special_tokens=skip), ids)
            )
        await send_json(exchange, {"prompt": text}, long_values)

    @router.get("/tokenizer_info", response_model=TokenizerInfo)
    async def tokenizer_info(request: Request) -> dict[str, Any]:
        """The query takes `model`."""
        model = await models.find(request.query_params.get("model"), Exchange.of(request))
        names = ("bos_token", "eos_token", "pad_token", "unk_token")
        return {name: model.tokenizer.named_tokens.get(name) for name in names} | {
            "chat_template": model.dialect.default_template if model.dialect else None,
            "vocab_size": model.tokenizer.vocab_size,
            "max_model_len": model.info.context_length,
        }

    return router


async def _encode_text(
    tokenizer: Tokenizer, body: TokenizeRequest, exchange: Exchange
) -> tuple[int, list[int]]:
    """The count, and the ids unless only the count is wanted."""
    text, special = body.prompt or "", body.add_special_tokens is not False

    def encode() -> tuple[int, list[int]]:
        if body.count_only:
            return tokenizer.count(text, add_special_tokens=special), []
        ids = tokenizer.encode(text, add_special_tokens=special)
        return len(ids), ids

    try:
        count, ids = await run_sized(exchange.work_size, encode)
    except TextTooLongError as error:
        raise too_long_to_encode(error, "prompt") from None
    exchange.hold(BYTES_PER_ENCODED_ID * len(ids))
    return count, ids


def _in_parts(stream: Stream, ids: list[int]) -> Iterator[str]:
    for start in range(0, len(ids), _IDS_PER_PART):
        yield "".join(map(stream.push, ids[start : start + _IDS_PER_PART]))
    yield stream.flush()
