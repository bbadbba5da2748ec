"""The served models and their adapters, in a list that OpenAI's and Anthropic's clients read."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from gateway.errors import ApiError, BadRequestError, quoted
from gateway.serving.models import Models
from schemas.tokenizer import ModelCard, ModelList


def model_list(models: Models, query: Mapping[str, str]) -> dict[str, Any]:
    """All of them, unless `query` asks for a page by Anthropic's parameters."""
    cards = list(_cards(models))
    if "after_id" in query:
        cards = cards[_place(cards, query, "after_id") + 1 :]
    if is_backwards := "before_id" in query:
        cards = cards[: _place(cards, query, "before_id")]
    limit = _limit(query["limit"]) if "limit" in query else len(cards)
    page = cards[-limit:] if is_backwards else cards[:limit]
    first_id, last_id = (page[0].id, page[-1].id) if page else (None, None)
    has_more = len(page) < len(cards)
    return ModelList(data=page, has_more=has_more, first_id=first_id, last_id=last_id).model_dump()


def model_card(models: Models, name: str) -> dict[str, Any]:
    for card in _cards(models):
        if card.id == name:
            return card.model_dump()
    raise ApiError(404, "model_not_found", f"The model {quoted(name)} is not served here.", "model")


def _place(cards: list[ModelCard], query: Mapping[str, str], name: str) -> int:
    for place, card in enumerate(cards):
        if card.id == query[name]:
            return place
    raise BadRequestError(f"{name}: The list has no model {quoted(query[name])}.", name)


def _limit(text: str) -> int:
    if not (text.isdecimal() and len(text) < 10 and int(text)):
        raise BadRequestError("limit: Input should be a positive whole number.", "limit")
    return int(text)


def _cards(models: Models) -> Iterator[ModelCard]:
    for model in list(models) or [models.default]:  # With none, that says that one is loading.
        info = model.info
        parents = dict.fromkeys(info.names) | dict.fromkeys(model.pool.adapters, model.name)
        for name, parent in parents.items():
            yield ModelCard(
                id=name,
                created=model.since,
                root=name if parent else info.root,
                parent=parent,
                max_model_len=info.context_length,
                display_name=name,
                created_at=datetime.fromtimestamp(model.since, UTC).isoformat(),
                max_input_tokens=info.context_length,
                max_tokens=min(info.max_tokens_cap or info.context_length, info.context_length),
            )
