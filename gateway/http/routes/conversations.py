"""What a client whose base URL is a conversation calls. `samples.py` has a trainer's routes."""

from __future__ import annotations

from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel

from gateway.conversations.conversation import Conversation
from gateway.conversations.conversations import Conversations
from gateway.conversations.namespaces import StoredModel
from gateway.http.exchange import Exchange
from gateway.http.route import Endpoint, add_post, new_router
from gateway.protocols.model_cards import model_card, model_list
from gateway.serving.models import Models
from gateway.serving.served_model import ServedModel
from schemas.tokenizer import ModelCard, ModelList

CONVERSATION_PATH = "/conversations/{conversation_id}"


def add_chat_route(
    router: APIRouter, endpoint: Endpoint, schema: type[BaseModel], **options: Any
) -> None:
    """Add a POST route that takes a chat, and the same route under a conversation."""

    async def in_conversation(request: Request, conversation_id: str, body: Any) -> None:
        await endpoint(request, body)

    path = options["path"]
    add_post(router, endpoint, schema, **options)
    options |= {
        "path": CONVERSATION_PATH + path,
        "name": f"{options['name']}_in_conversation",
        "tags": ["conversations"],
        "description": f"As `{path}`, but the prompt extends the ids of the matching earlier turn.",
    }
    add_post(router, in_conversation, schema, **options)


def conversation_of(
    request: Request, conversations: Conversations, model: ServedModel
) -> Conversation | None:
    """The one that the request's path names, if it names any."""
    if (conversation_id := request.path_params.get("conversation_id")) is None:
        return None
    return Conversation(conversations, Exchange.of(request), stored_model(model), conversation_id)


def stored_model(model: ServedModel) -> StoredModel:
    return StoredModel(model.name, model.info.root, model.tokenizer, model.conversation_namespace)


def make_router(models: Models) -> APIRouter:
    router = new_router("conversations")

    @router.get(f"{CONVERSATION_PATH}/v1/models", response_model=ModelList)
    async def list_conversation_models(request: Request, conversation_id: str) -> dict[str, Any]:
        """As `/v1/models`, for a client whose base URL is a conversation."""
        return model_list(models, Exchange.of(request), request.query_params)

    @router.get(f"{CONVERSATION_PATH}/v1/models/{{name:path}}", response_model=ModelCard)
    async def read_conversation_model(request: Request, conversation_id: str, name: str) -> Any:
        return await model_card(models, Exchange.of(request), name)

    return router
