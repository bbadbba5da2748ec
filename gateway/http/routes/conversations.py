"""The training samples that a conversation's turns add up to, and its deletion."""

from __future__ import annotations

from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from gateway.conversations.conversation import Conversation
from gateway.conversations.conversations import Conversations
from gateway.conversations.exporting import branches
from gateway.http.exchange import Exchange
from gateway.http.route import Endpoint, add_post, new_router
from gateway.http.send_json import send_json
from gateway.protocols.model_cards import model_card, model_list
from gateway.serving.long_values import LongValues
from gateway.serving.models import Models, ServedModel
from schemas import conversations as wire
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
    return Conversation(conversations, Exchange.of(request), model.info.root, conversation_id)


def make_router(models: Models, conversations: Conversations) -> APIRouter:
    router = new_router("conversations")

    def find(request: Request, conversation_id: str) -> Conversation:
        root = models.default.info.root
        return Conversation(conversations, Exchange.of(request), root, conversation_id)

    @router.get(f"{CONVERSATION_PATH}/v1/models", response_model=ModelList)
    async def list_conversation_models(request: Request, conversation_id: str) -> dict[str, Any]:
        """As `/v1/models`, for a client whose base URL is a conversation."""
        return model_list(models, request.query_params)

    @router.get(f"{CONVERSATION_PATH}/v1/models/{{name:path}}", response_model=ModelCard)
    async def read_conversation_model(request: Request, conversation_id: str, name: str) -> Any:
        return model_card(models, name)

    @router.get(CONVERSATION_PATH, response_model=wire.Conversation)
    async def read_conversation(request: Request, conversation_id: str) -> None:
        """Each branch as ids, a loss mask and logprobs."""
        async with find(request, conversation_id).reading() as (tree, seen):
            long_values, most_ids = LongValues(), seen.size // 4
            samples = (
                {key: long_values.list(values, most_ids, 2) for key, values in branch.items()}
                for branch in branches(tree)
            )
            reply = {"branches": long_values.one_by_one(samples)}
            await send_json(Exchange.of(request), reply, long_values)

    @router.delete(CONVERSATION_PATH, status_code=204)
    async def delete_conversation(request: Request, conversation_id: str) -> Response:
        await find(request, conversation_id).delete()
        return Response(status_code=204)

    return router
