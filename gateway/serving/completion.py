"""A request that continues raw prompts, on any protocol: encode, plan, and choose the encoder."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from detok import Tokenizer
from gateway.budget import BYTES_PER_ENCODED_ID
from gateway.caller import Caller
from gateway.generation.options import GenerationOptions
from gateway.pacing import take_turn
from gateway.serving.encoding import Answer, ReplyContext, ReplyEncoder
from gateway.serving.ignored import ignored_header
from gateway.serving.served_model import ServedModel
from gateway.threads import run_sized


@dataclass(slots=True, kw_only=True)
class CompletionInput:
    """A request for prompts to be continued, as a protocol's decoder gives it."""

    prompts: Sequence[str | list[int]]
    """All text, or all ids."""
    add_special_tokens: bool
    options: GenerationOptions
    make_encoder: Callable[[ReplyContext], ReplyEncoder]
    stream: bool
    is_resumable: bool = False
    echo: bool = False
    """The encoder needs the text of each prompt."""
    param: str = "prompt"
    """The prompts' field, for errors."""
    ignored: Sequence[str] = ()
    """Names of what the request had and the protocol left out. A header tells the client."""


async def plan_completion(
    completion: CompletionInput, model: ServedModel, caller: Caller, request_id: str = ""
) -> Answer:
    options, given = completion.options, completion.prompts
    model.planner.check_choices(len(given) * options.n)
    encode = partial(
        model.planner.encode,
        add_special_tokens=completion.add_special_tokens,
        truncation=options.truncation,
    )
    prompts = [await encode(given[0])]
    if len(given) > 1:
        with caller.holding() as hold:  # Once the job is planned, it is counted as a whole.
            for prompt in given[1:]:
                hold(BYTES_PER_ENCODED_ID * len(prompts[-1]))
                await take_turn()  # Many short texts add up.
                prompts.append(await encode(prompt))
    are_ids = not isinstance(given[0], str)
    job = model.plan(options, prompts, caller, given_as_ids=are_ids, param=completion.param)

    echoes: list[str] = []
    if completion.echo:
        tokenizer, skip = model.tokenizer, options.skip_special_tokens
        echoed = prompts if options.truncation else given
        echoes = await run_sized(
            caller.work_size // 4, lambda: [_text_of(prompt, tokenizer, skip) for prompt in echoed]
        )
        caller.hold(sum(map(len, echoes)))
    name = options.model or model.name
    context = ReplyContext(
        job, model.tokenizer, name, prompt_texts=echoes, request_id=request_id, span=caller.span
    )
    encoder = completion.make_encoder(context)
    return Answer(model, job, encoder, completion.stream, ignored_header(completion.ignored))


def _text_of(prompt: str | list[int], tokenizer: Tokenizer, skip_special_tokens: bool) -> str:
    if isinstance(prompt, str):
        return prompt
    # No flush: a character that the prompt leaves open comes with the output.
    stream = tokenizer.stream(skip_special_tokens=skip_special_tokens)
    return "".join([stream.push(token_id) for token_id in prompt])
