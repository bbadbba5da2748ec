"""A request to `/v1/responses` as a neutral turn."""

from __future__ import annotations

from functools import partial

from gateway.chat.messages import ChatInput, Message, Text
from gateway.errors import OVERFLOW, BadRequestError
from gateway.generation.options import ANY_JSON_OBJECT, GenerationOptions, schema_grammar
from gateway.generation.truncation import Truncation
from gateway.protocols.common import decode_options
from gateway.protocols.histories import check_length, in_call_order
from gateway.protocols.responses import stored
from gateway.protocols.responses.encoder import Order, ResponseEncoder
from gateway.protocols.responses.history import FoldedItems
from gateway.protocols.responses.ids import new_response_id
from gateway.protocols.responses.tools import Toolbox
from gateway.serving.chat_turn import ChatTurn
from gateway.serving.json_text import to_json
from gateway.serving.keeping import Keeping, Recall, Recalled
from schemas.base import ignored_fields
from schemas.responses import MAX_LABEL_BYTES, ResponsesRequest
from schemas.responses_items import MAX_ITEMS


def decode(body: ResponsesRequest) -> Recall[ChatTurn]:
    if body.background and not body.store:
        raise BadRequestError("A background response must be stored. Leave store on.", "store")
    if len(body.input) > MAX_ITEMS:  # Told as an overflow, so that agents shorten their history.
        message = (
            f"input exceeds the limit of {MAX_ITEMS} items. Reduce the length of the messages."
        )
        raise BadRequestError(message, "input", OVERFLOW)
    return Recall(
        previous=body.previous_response_id or None,
        documents=stored.documents_named_by(body.input),
        then=partial(_turn, body),
    )


def _turn(body: ResponsesRequest, recalled: Recalled) -> ChatTurn:
    _check_labels(body)
    history = stored.history_of(body.previous_response_id, recalled)
    items = stored.without_references(body.input, recalled)
    options, folded = _options(body), FoldedItems(items)
    toolbox = Toolbox([*body.tools, *stored.carried_tools(history), *folded.tools])
    messages = in_call_order(folded.messages, history.messages)
    chat = ChatInput(
        messages=_with_instructions(body, history.messages + messages),
        parallel_calls=body.parallel_tool_calls,
        answer_grammar=options.grammar,
        reasoning_effort=body.reasoning.effort,
        variables=body.chat_template_kwargs,
        pins_system_messages=True,
    )
    response_id, keep = new_response_id(), None
    if body.store:
        carried = stored.carry_tools(folded.tools)
        keep = Keeping(id=response_id, messages=messages, carried=carried, referable=["output"])
    hosted = [f"tools[type={kind}]" for kind in toolbox.hosted]
    return ChatTurn(
        toolbox.offer(chat, body.tool_choice),
        options,
        body.stream,
        partial(ResponseEncoder, Order(response_id, body, items, toolbox, keep)),
        as_sent_back=toolbox.as_sent_back,
        ignored=[*hosted, *folded.ignored, *ignored_fields(body)],
        keep=keep,
        is_background=body.background,
        repeats_logprobs=body.shows_logprobs,
        response_id=response_id,
        metadata=body.metadata,
    )


def _check_labels(body: ResponsesRequest) -> None:
    """The context does not bound these, and each response object in a stream repeats them."""
    for name in ("metadata", "user", "safety_identifier", "prompt_cache_key"):
        if len(to_json(getattr(body, name))) > MAX_LABEL_BYTES:
            raise BadRequestError(f"{name} may have at most {MAX_LABEL_BYTES} bytes.", name)


def _with_instructions(body: ResponsesRequest, messages: list[Message]) -> list[Message]:
    if not messages:
        raise BadRequestError("input must have at least one message.", "input")
    check_length(messages, "input")
    if body.instructions:
        return [Message("system", (Text(body.instructions),)), *messages]
    return messages


def _options(body: ResponsesRequest) -> GenerationOptions:
    if (body.prompt_cache_options or {}).get("prewarm"):
        message = "prewarm is not supported. Ask for one output token to fill the cache."
        raise BadRequestError(message, "prompt_cache_options.prewarm")
    options = decode_options(body)
    options.cache_key = body.prompt_cache_key
    options.max_tokens = body.max_output_tokens or body.max_tokens
    if body.truncation == "auto" and options.truncation is None:
        options.truncation = Truncation(None, "left", by_messages=True)
    if body.shows_logprobs:
        options.logprobs = body.top_logprobs
    if (given := body.text.format).type != "text":
        if options.grammar is not None:
            message = "Give text.format or structured_outputs, not both."
            raise BadRequestError(message, "structured_outputs")
        schema = given.definition
        options.grammar = (
            ANY_JSON_OBJECT if schema is None else schema_grammar(schema, "text.format")
        )
    return options
