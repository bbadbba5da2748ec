"""OpenAI's completions and chat completions."""

from __future__ import annotations

from typing import Any, cast

from fastapi import Request

from gateway.chat.chat import Prompt
from gateway.chat.parsers import Parser
from gateway.chat.template import Context, check_arguments
from gateway.errors import BadRequestError
from gateway.generation.job import Job
from gateway.http.exchange import Exchange
from gateway.http.replies import answer
from gateway.http.route import make_router, streams
from gateway.http.wire_openai import ChatFormat, CompletionFormat
from gateway.pacing import take_turn
from gateway.server.assembly import Served
from gateway.threads import run_sized
from schemas.openai import ChatCompletion, ChatRequest, Completion, CompletionRequest

router = make_router("openai")

CHUNKS = streams("The reply or, with `stream`, its chunks and then `[DONE]`.")


@router.post("/v1/completions", response_model=Completion, responses=CHUNKS)
async def create_completion(request: Request, body: CompletionRequest) -> None:
    """Continue one or more prompts, given as text or as token ids."""
    exchange = Exchange.of(request)
    served = exchange.gateway.served
    if body.max_tokens == 0 and not body.echo:
        raise BadRequestError("max_tokens must be at least 1 without echo.", "max_tokens")
    is_one = isinstance(body.prompt, str) or isinstance(body.prompt[0], int)
    given = cast(list[str | list[int]], [body.prompt] if is_one else body.prompt)
    prompts: list[list[int]] = []
    for prompt in given:
        if prompts:
            await take_turn()  # Many short texts add up.
        prompts.append(await served.planner.encode(prompt, body.add_special_tokens))
    logprobs = 0 if body.logprobs is None and "logprobs" in body.fields else body.logprobs
    job = served.planner.plan(
        body,
        prompts,
        given_as_ids=not isinstance(given[0], str),
        wants_text="text" in body.fields,
        logprobs=logprobs,
        prompt_logprobs=logprobs if body.echo else None,
    )
    echoes = await _echoes(exchange, given, body.skip_special_tokens) if body.echo else []
    wire = CompletionFormat(body, job, served.tokenizer, body.model or served.info.names[0], echoes)
    await answer(exchange, job, wire, stream=body.stream)


async def _echoes(
    exchange: Exchange, prompts: list[str | list[int]], skip_special_tokens: bool
) -> list[str]:
    tokenizer = exchange.gateway.served.tokenizer

    def text_of(prompt: str | list[int]) -> str:
        if isinstance(prompt, str):
            return prompt
        # No flush: a character that the prompt leaves open comes with the output.
        stream = tokenizer.stream(skip_special_tokens=skip_special_tokens)
        return "".join([stream.push(token_id) for token_id in prompt])

    echoes = await run_sized(exchange.work_size // 4, lambda: list(map(text_of, prompts)))
    exchange.hold(sum(map(len, echoes)))
    return echoes


@router.post("/v1/chat/completions", response_model=ChatCompletion, responses=CHUNKS)
async def create_chat_completion(request: Request, body: ChatRequest) -> None:
    """Answer a chat, with tools, reasoning and structured output."""
    exchange = Exchange.of(request)

    def prepare() -> tuple[ChatPlan, Prompt]:
        plan = ChatPlan(exchange.gateway.served, body)
        return plan, plan.chat.prompt(body.messages, plan.context)

    plan, prompt = await run_sized(exchange.work_size, prepare)
    job, parsers = plan.job(prompt)
    wire = ChatFormat(body, job, plan.chat.tokenizer, plan.model, parsers)
    await answer(exchange, job, wire, stream=body.stream)


class ChatPlan:
    """A chat request's way to a job, but for its prompt, which a conversation makes differently."""

    def __init__(self, served: Served, body: ChatRequest) -> None:
        self.chat = served.require_chat()
        self.adapter = served.planner.adapter_for(body.model)
        self.model = body.model or served.info.names[0]
        self._is_scored = body.logprobs or "logprobs" in body.fields
        if body.top_logprobs and not self._is_scored:
            raise BadRequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        check_arguments(body.messages)
        body.max_tokens = body.max_completion_tokens or body.max_tokens
        self._served = served
        self._body = body
        self._grammar: dict[str, Any] | None = self.chat.grammar(body)
        self.context: Context = self.chat.context(body, has_grammar=self._grammar is not None)

    def job(self, prompt: Prompt, *, recorded: bool = False) -> tuple[Job, list[Parser] | None]:
        chat, body = self.chat, self._body
        parsers = chat.parsers(body, prompt, has_grammar=self._grammar is not None)
        job = self._served.planner.plan(
            body,
            [prompt.ids],
            wants_text=recorded or "text" in body.fields,
            logprobs=body.top_logprobs if self._is_scored or recorded else None,
            grammar=self._grammar,
            more_eos_ids=chat.eos_ids,
            prompt_param="messages",
        )
        if parsers and chat.format and self._grammar is None:
            job.visible_special_ids = chat.format.keep
        return job, parsers
