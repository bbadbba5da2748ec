"""The served models and their adapters, as OpenAI's `/v1/models` lists them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from gateway.errors import ApiError, quoted
from gateway.serving.models import Models
from schemas.tokenizer import ModelCard, ModelList


def model_list(models: Models) -> dict[str, Any]:
    return ModelList(data=list(_cards(models))).model_dump()


def model_card(models: Models, name: str) -> dict[str, Any]:
    for card in _cards(models):
        if card.id == name:
            return card.model_dump()
    raise ApiError(404, "model_not_found", f"The model {quoted(name)} is not served here.", "model")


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
            )
