"""The served models and their adapters, in a list that OpenAI's and Anthropic's clients read."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from gateway.caller import Caller
from gateway.errors import BadRequestError, quoted
from gateway.serving.models import Models
from gateway.serving.served_model import ServedModel
from schemas.tokenizer import ModelCard, ModelList


def model_list(models: Models, caller: Caller, query: Mapping[str, str]) -> dict[str, Any]:
    """All that the caller may use, unless `query` asks for a page by Anthropic's parameters."""
    cards = [_card(models, caller, *each) for each in models.listed(caller).items()]
    if "after_id" in query:
        cards = cards[_place(cards, query, "after_id") + 1 :]
    if is_backwards := "before_id" in query:
        cards = cards[: _place(cards, query, "before_id")]
    limit = _limit(query["limit"]) if "limit" in query else len(cards)
    page = cards[-limit:] if is_backwards else cards[:limit]
    first_id, last_id = (page[0].id, page[-1].id) if page else (None, None)
    has_more = len(page) < len(cards)
    return ModelList(data=page, has_more=has_more, first_id=first_id, last_id=last_id).model_dump()


async def model_card(models: Models, caller: Caller, name: str) -> dict[str, Any]:
    return _card(models, caller, name, await models.find(name, caller)).model_dump()


def _place(cards: list[ModelCard], query: Mapping[str, str], name: str) -> int:
    for place, card in enumerate(cards):
        if card.id == query[name]:
            return place
    raise BadRequestError(f"{name}: The list has no model {quoted(query[name])}.", name)


def _limit(text: str) -> int:
    if not (text.isdecimal() and len(text) < 10 and int(text)):
        raise BadRequestError("limit: Input should be a positive whole number.", "limit")
    return int(text)


def _card(models: Models, caller: Caller, name: str, model: ServedModel) -> ModelCard:
    info, is_adapter = model.info, name not in model.names
    served_model = model.name if models.grants(model, caller) else None
    return ModelCard(
        id=name,
        created=model.since,
        root=name if is_adapter else info.root,
        parent=served_model if is_adapter else None,
        served_model=served_model,
        max_model_len=info.context_length,
        display_name=name,
        created_at=datetime.fromtimestamp(model.since, UTC).isoformat(),
        max_input_tokens=info.context_length,
        max_tokens=min(info.max_tokens_cap or info.context_length, info.context_length),
    )
