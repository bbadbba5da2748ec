"""The prompt that a chat would have, for the routes that count or show it and generate nothing."""

from __future__ import annotations

from detok import TextTooLongError
from gateway.budget import BYTES_PER_ENCODED_ID
from gateway.caller import Caller
from gateway.chat.messages import ChatInput
from gateway.conversations.chain import Chain
from gateway.conversations.conversation import Conversation
from gateway.errors import BadRequestError
from gateway.serving.served_model import ServedModel
from gateway.threads import run_sized


async def prompt_ids(
    chat: ChatInput,
    model: ServedModel,
    model_name: str | None,
    caller: Caller,
    conversation: Conversation | Chain | None = None,
) -> list[int]:
    """They may be more than the context takes. Nothing is stored.

    In a conversation they extend a stored turn's, which hold reasoning that a template would drop.
    """
    dialect, adapter = model.require_dialect(), model.planner.adapter_for(model_name)

    def check() -> None:
        chat.check_arguments()
        dialect.renderer.check(chat)

    try:
        await run_sized(caller.work_size, check)
        if conversation is None:
            prompt = await run_sized(caller.work_size, lambda: dialect.renderer.render(chat))
        else:
            prompt = await conversation.next_prompt(dialect, chat, adapter)
    except TextTooLongError as error:
        raise too_long_to_encode(error, "messages") from None
    caller.hold(BYTES_PER_ENCODED_ID * len(prompt.ids))
    return prompt.ids


def too_long_to_encode(error: TextTooLongError, param: str) -> BadRequestError:
    return BadRequestError(f"{error} Send it in parts.", param, "text_too_long")
