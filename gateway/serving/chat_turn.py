"""One turn of a chat, on any protocol: render, plan, parse, record and encode."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec.structs import asdict, replace

from gateway.caller import Caller
from gateway.chat.grammars.replies import check_stop_ids
from gateway.chat.messages import ChatInput, Message
from gateway.chat.parsing.base import ParsingPlan, TextOptions
from gateway.chat.rendering.base import Prompt
from gateway.conversations.chain import Chain
from gateway.conversations.conversation import Conversation, RecordedTurn
from gateway.conversations.open_turn import OpenTurn
from gateway.conversations.recorder import Recorder
from gateway.conversations.sample_tree import encode_metadata
from gateway.conversations.samples import RequestFacts
from gateway.errors import BadRequestError
from gateway.generation.job import Job, Usage
from gateway.generation.options import GenerationOptions
from gateway.serving.encoding import Answer, ChatEncoder, ReplyContext
from gateway.serving.ignored import ignored_header
from gateway.serving.keeping import Keeping
from gateway.serving.kept_turn import KeptTurn
from gateway.serving.parsed_reply import ParsedReply
from gateway.serving.served_model import ServedModel
from gateway.serving.shortening import shortened_prompt
from gateway.threads import ON_LOOP_BYTES, run_sized

_CANNOT_TRUNCATE = (
    "The prompt is longer than truncate_prompt_tokens, and a conversation keeps every id of its "
    "turns. Send fewer messages."
)


@dataclass(slots=True)
class ChatTurn:
    """A chat request, as a protocol's decoder gives it."""

    chat: ChatInput
    options: GenerationOptions
    stream: bool
    make_encoder: Callable[[ReplyContext], ChatEncoder]
    as_sent_back: Callable[[Message], Message] | None = None
    """How the client will repeat a reply, if the protocol shows it less than the model wrote."""
    ignored: Sequence[str] = ()
    """Names of what the request had and the protocol left out. A header tells the client."""
    keep: Keeping | None = None
    """If the reply, which then has one choice, is to be stored under an id of its own."""
    is_background: bool = False
    """The reply runs with no client, and `stream` says only how the request is answered."""
    repeats_logprobs: bool = False
    """A stream's end repeats the logprobs of its events, so its encoder keeps them all."""
    response_id: str | None = None
    """The id that the client gets with its reply."""
    metadata: Any = None
    """The request's own. A stored turn keeps it, if it is an object."""


async def run_chat_turn(
    turn: ChatTurn,
    model: ServedModel,
    caller: Caller,
    send: Callable[[Answer], Awaitable[None]],
    conversation: Conversation | None,
    chain: Chain,
) -> None:
    """Return once `send` has sent the reply.

    In a conversation the prompt extends a stored turn, and the reply is stored as the next. Outside
    one it extends the `chain` of stored replies, if it follows any.
    """
    keep = turn.keep
    if keep and not chain.has_store:
        keep.is_kept, keep = False, None
    used_chain = chain if keep or chain.has_earlier else None
    stored, opened, whole = await _open(turn, model, caller, conversation, used_chain)
    prompt = await _truncated(whole, turn, model, is_allowed=conversation is None)
    if opened is None:
        await send(await _answer(turn, prompt, model, caller))
        return

    if prompt is not whole:
        opened.branched_because = "the prompt was truncated"
    recorder = stored.recorder if stored else Recorder(1) if keep else None
    answer = await _answer(turn, prompt, model, caller, conversation, recorder)
    if recorder:
        opened.facts = await _facts(turn, answer.job, caller)
    if keep and recorder:
        answer.kept = KeptTurn(
            keeping=keep,
            chain=chain,
            turn=opened,
            is_exact=prompt is whole,
            recorder=recorder,
            long_values=answer.encoder.long_values,
            work_size=caller.work_size,
        )
    if recorder:
        answer.commit = partial(_commit, stored, answer.kept)
    if earlier := conversation or used_chain:
        answer.job.while_held = earlier.keep_alive
    with stored.answering(stream=turn.stream) if stored else chain.answering(opened) as headers:
        answer.headers = {**answer.headers, **headers}
        await send(answer)


async def _answer(
    turn: ChatTurn,
    prompt: Prompt,
    model: ServedModel,
    caller: Caller,
    conversation: Conversation | None = None,
    recorder: Recorder | None = None,
) -> Answer:
    """Plan the job, and pass its output through the parser and the recorder to the encoder."""
    options = turn.options
    if recorder:
        recorder.as_sent_back = turn.as_sent_back
        options = replace(options, is_sample=True, wants_text=True, logprobs=options.logprobs or 0)
    if conversation:
        options.hint = conversation.name
    job, parsing = await _plan(turn, options, prompt, model, caller)
    job.needs_logprobs = conversation is not None or turn.options.logprobs is not None
    name = options.model or model.name
    context = ReplyContext(job, model.tokenizer, name, parsing.is_all_text, span=caller.span)
    if caller.span:
        caller.span.note_response_id(turn.response_id)
    encoder = turn.make_encoder(context)
    reply = ParsedReply(encoder, parsing, context, recorder)
    return Answer(
        model,
        job,
        reply,
        turn.stream,
        headers=ignored_header(turn.ignored),
        gather=reply.gather,
        waiting=encoder.waiting,
        more_usage=reply.usage,
        keeps_output=turn.repeats_logprobs,
    )


async def _facts(turn: ChatTurn, job: Job, caller: Caller) -> RequestFacts:
    metadata, first = b"", job.requests[0]
    if turn.metadata and isinstance(turn.metadata, dict):
        metadata = await run_sized(caller.work_size // 16, lambda: encode_metadata(turn.metadata))
    more = {"constrained": first.sampling.structured_outputs is not None, "stop": turn.options.stop}
    return RequestFacts(
        response_id=turn.response_id,
        adapter=first.adapter,
        sampling=asdict(first.sampling) | more,
        metadata=metadata,
        seeds=[request.sampling.seed for request in job.requests],
        stop=turn.options.stop,
    )


async def _commit(stored: RecordedTurn | None, kept: KeptTurn | None, usage: Usage) -> None:
    if stored:
        await stored.commit()
    if kept:
        await kept.commit(usage)


async def _open(
    turn: ChatTurn,
    model: ServedModel,
    caller: Caller,
    conversation: Conversation | None,
    chain: Chain | None,
) -> tuple[RecordedTurn | None, OpenTurn | None, Prompt]:
    """Check the chat. Gives its turn in the conversation, its place in either, and its prompt."""
    chat, options, dialect = turn.chat, turn.options, model.require_dialect()
    adapter = model.planner.adapter_for(options.model)

    def check() -> None:
        # Only replies are left out of this sum, as templates cut the reasoning out of those.
        letters = sum(len(m.text) for m in chat.messages if m.role != "assistant")
        if options.truncation is None:
            model.planner.check_letters(letters, "messages")
        chat.check_arguments()
        if conversation or chain:  # Before the store is read, and as a turn may render nothing.
            dialect.renderer.check(chat)
        dialect.check(chat)

    def check_and_render() -> Prompt:
        check()
        return dialect.renderer.render(chat)

    with model.planner.refusing_long_text("messages"):
        if conversation:
            await run_sized(caller.work_size, check)
            stored = await conversation.open_turn(dialect, chat, adapter, options.n)
            return stored, stored.turn, stored.turn.prompt
        if chain:
            await run_sized(caller.work_size, check)
            opened = await chain.open_turn(dialect, chat, adapter)
            return None, opened, opened.prompt
        return None, None, await run_sized(caller.work_size, check_and_render)


async def _truncated(
    prompt: Prompt, turn: ChatTurn, model: ServedModel, *, is_allowed: bool
) -> Prompt:
    """`prompt` itself, unless the request lets it be cut and it is too long."""
    truncation = turn.options.truncation
    if truncation and truncation.by_messages:
        length, renderer = model.info.context_length, model.require_dialect().renderer
        if len(prompt.ids) < length or not is_allowed:
            return prompt
        shorten = partial(shortened_prompt, turn.chat, renderer, length, turn.options.max_tokens)
        return await run_sized(ON_LOOP_BYTES + len(prompt.ids), shorten)
    ids = truncation.cut(prompt.ids, model.info.context_length) if truncation else prompt.ids
    if ids is prompt.ids:
        return prompt
    if not is_allowed:
        raise BadRequestError(_CANNOT_TRUNCATE, "truncate_prompt_tokens")
    return await run_sized(len(ids), lambda: Prompt.of_ids(ids, model.tokenizer, turn.chat))


async def _plan(
    turn: ChatTurn, options: GenerationOptions, prompt: Prompt, model: ServedModel, caller: Caller
) -> tuple[Job, ParsingPlan]:
    chat, dialect = turn.chat, model.require_dialect()
    grammar = None
    if chat.answer_grammar or chat.constrains_calls:
        # Never on the loop, as references can make a short schema stand for a long one.
        size = max(caller.work_size, ON_LOOP_BYTES + 1)
        grammar = await run_sized(size, lambda: dialect.grammar(chat, prompt))
        check_stop_ids(grammar, options.stop_token_ids)
    text_options = TextOptions(
        is_streamed=turn.stream or turn.is_background,
        skip_special_tokens=options.skip_special_tokens,
        stop=options.stop,
        include_stop=options.include_stop,
        min_tokens=options.min_tokens,
    )
    parsing = await run_sized(
        len(prompt.ending) // 32, lambda: dialect.plan_parsing(chat, prompt, text_options)
    )
    options = replace(
        options,
        grammar=grammar,
        more_eos_ids=dialect.renderer.eos_ids,
        wants_text=options.wants_text and parsing.is_all_text,
        make_stop_watcher=parsing.make_stop_watcher,
    )
    return model.plan(options, [prompt.ids], caller, param="messages"), parsing
