"""OpenAI's `POST /v1/completions`. A collected choice is built as a streamed one is."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any, cast

from detok import Stream
from gateway.engines.base import TokenInfo
from gateway.errors import BadRequestError, EngineFailedError
from gateway.generation.job import TokenInfos, Update
from gateway.protocols.base import WireProtocol
from gateway.protocols.common import error_body
from gateway.protocols.openai_common import (
    REPLY_DESCRIPTION,
    OpenAIEncoder,
    decode_shared_options,
    user_of,
)
from gateway.serving.completion import CompletionInput
from gateway.serving.encoding import ReplyContext
from schemas import openai


def decode(body: openai.CompletionRequest) -> CompletionInput:
    if body.max_tokens == 0 and not body.echo:
        raise BadRequestError("max_tokens must be at least 1 without echo.", "max_tokens")
    options = decode_shared_options(body)
    options.logprobs = 0 if body.logprobs is None and "logprobs" in body.fields else body.logprobs
    if body.echo and options.logprobs is not None:
        options.prompt_logprobs = max(options.logprobs, body.prompt_logprobs or 0)
    is_one = isinstance(body.prompt, str) or isinstance(body.prompt[0], int)
    return CompletionInput(
        prompts=cast(list[str | list[int]], [body.prompt] if is_one else body.prompt),
        add_special_tokens=body.add_special_tokens,
        options=options,
        make_encoder=partial(CompletionEncoder, body),
        stream=body.stream,
        echo=body.echo,
    )


class CompletionEncoder(OpenAIEncoder):
    """A choice's first chunk has its prompt's ids, text and logprobs, if the request wants them."""

    ID_PREFIX = "cmpl"
    CHUNK_OBJECT = COLLECTED_OBJECT = "text_completion"

    __slots__ = ("_echoes", "_offsets", "_request")

    def __init__(self, body: openai.CompletionRequest, context: ReplyContext) -> None:
        super().__init__(body, context)
        self._request = body
        self._echoes = context.prompt_texts
        self._offsets: dict[int, tuple[Stream, int]] = {}
        """For each choice, a decoder that finds where each token's text starts, and its place."""

    def event(self, update: Update) -> bytes:
        return self._chunk(self.choice(update), len(update.token_ids))

    def choice(self, update: Update) -> dict[str, Any]:
        choice = {
            "index": update.index,
            "text": update.text if self._text else "",
            "logprobs": None,
            "finish_reason": update.finish_reason,
        }
        self._add_extras(choice, update)
        if self._unopened and self._is_first(update.index):
            self._open(choice, update)
        elif update.infos is not None:
            offsets = self._output_offsets(update)
            choice["logprobs"] = self._logprobs(update.token_ids, None, update.infos, offsets)
        return choice

    def _open(self, choice: dict[str, Any], update: Update) -> None:
        index, request = update.index, self._request
        prompt = self._job.requests[index].prompt
        if self._prompt_ids:
            choice["prompt_token_ids"] = prompt
        if self._prompt_width is not None:
            choice["prompt_logprobs"] = self._prompt_logprobs(update, self._prompt_width)
        echo = self._echoes[index // request.n] if request.echo else ""
        if self._text:
            choice["text"] = self.long_values.joined(echo, update.text)
        if update.infos is None:
            return
        stream = self._tokenizer.stream(prompt, skip_special_tokens=request.skip_special_tokens)
        self._offsets[index] = (stream, len(echo))
        ids, offsets = update.token_ids, self._output_offsets(update)
        prompt_scores = None
        if request.echo:
            ids, prompt_scores = prompt + ids, update.prompt_scores or ()
            offsets = chain(self._prompt_offsets(prompt, echo), offsets)
        choice["logprobs"] = self._logprobs(ids, prompt_scores, update.infos, offsets)

    def _prompt_offsets(self, ids: list[int], echo: str) -> Iterator[int]:
        stream = self._tokenizer.stream()
        offset = 0
        for token_id in ids:
            yield min(offset, len(echo))
            offset += len(stream.push(token_id))
            if token_id in self._tokenizer.special_ids:  # The text may spell it, or not.
                spelling = self._tokenizer.token_bytes(token_id).decode()
                offset += len(spelling) * echo.startswith(spelling, offset)

    def _output_offsets(self, update: Update) -> Iterator[int]:
        """It must be read to its end before that of the choice's next update."""
        stream, offset = self._offsets[update.index]
        for token_id in update.token_ids:
            yield offset
            offset += len(stream.push(token_id))
        self._offsets[update.index] = (stream, offset)

    def _logprobs(
        self,
        ids: list[int],
        prompt_scores: TokenInfos | None,
        infos: TokenInfos,
        offsets: Iterable[int],
    ) -> dict[str, Any]:
        unscored = [] if prompt_scores is None else [None]  # Nothing predicts a prompt's first id.
        parts: list[Iterable[TokenInfo | None]] = [unscored, prompt_scores or (), infos]
        if len(unscored) + len(prompt_scores or ()) + len(infos) != len(ids):
            raise EngineFailedError("The engine left out logprobs.")
        columns = {
            "tokens": map(self._name, ids),
            "token_logprobs": (info and info.logprob for info in chain(*parts)),
            "top_logprobs": map(self._top, ids, chain(*parts)),
            "text_offset": offsets,
        }
        return {
            name: self.long_values.list(column, len(ids), self._values_per_id)
            for name, column in columns.items()
        }

    def _top(self, token_id: int, info: TokenInfo | None) -> dict[str, float] | None:
        if info is None:
            return None
        top: dict[str, float] = {}
        for other, logprob in info.top[: self._values_per_id - 1]:  # A prompt's may have more.
            top.setdefault(self._name(other), logprob)  # Of two ids with one text, the likelier.
        top.setdefault(self._name(token_id), info.logprob)
        return top


PROTOCOL = WireProtocol(
    path="/v1/completions",
    request_schema=openai.CompletionRequest,
    decode=decode,
    error_shape=error_body,
    user_of=user_of,
    name="create_completion",
    tag="openai",
    description="Continue one or more prompts, given as text or as token ids.",
    reply_schema=openai.Completion,
    reply_description=REPLY_DESCRIPTION,
)
