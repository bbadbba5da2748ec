"""The routes that describe the model and use its tokenizer. None of them generates."""

from __future__ import annotations

from typing import Any

from fastapi import Request

from gateway.api.exchange import Exchange
from gateway.api.routing import make_router
from gateway.api.wire_openai import token_name
from gateway.errors import ApiError, quoted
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
async def tokenize(request: Request, body: TokenizeRequest) -> dict[str, Any]:
    """The ids of a text, or of the prompt that a chat would have."""
    served = Exchange.of(request).gateway.served
    served.planner.adapter_for(body.model)
    tokenizer = served.tokenizer
    text, special = body.prompt or "", body.add_special_tokens is not False

    def work() -> dict[str, Any]:
        reply: dict[str, Any] = {"max_model_len": served.info.context_length}
        if body.messages:
            template = served.require_chat().template
            messages = list(map(template.escape, body.messages))
            ids = template.markers.encode(template.render(messages, template.context(body)))
        elif body.count_only:
            return {"count": tokenizer.count(text, add_special_tokens=special)} | reply
        else:
            ids = tokenizer.encode(text, add_special_tokens=special)
        if not body.count_only:
            reply["tokens"] = ids
            if body.return_token_strs:
                reply["token_strs"] = [token_name(tokenizer.token_bytes(i)) for i in ids]
        return {"count": len(ids)} | reply

    return await run_sized(Exchange.of(request).body_size, work)


@router.post("/detokenize", response_model=DetokenizeReply)
async def detokenize(request: Request, body: DetokenizeRequest) -> dict[str, Any]:
    """The text of some ids."""
    served = Exchange.of(request).gateway.served
    served.planner.adapter_for(body.model)
    text = await run_sized(
        len(body.tokens) // 4,
        lambda: served.tokenizer.decode(body.tokens, skip_special_tokens=body.skip_special_tokens),
    )
    return {"prompt": text}


@router.get("/tokenizer_info", response_model=TokenizerInfo)
async def tokenizer_info(request: Request) -> dict[str, Any]:
    served = Exchange.of(request).gateway.served
    names = ("bos_token", "eos_token", "pad_token", "unk_token")
    return {name: served.tokenizer.named_tokens.get(name) for name in names} | {
        "chat_template": served.chat.default_source if served.chat else None,
        "vocab_size": served.tokenizer.vocab_size,
        "max_model_len": served.info.context_length,
    }
