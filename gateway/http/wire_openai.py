"""OpenAI's two wire formats. A collected choice is built by the same code as a streamed one."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from detok import Stream, Tokenizer
from gateway.chat.parsers import Call, Parser, Parts
from gateway.engines.base import TokenInfo
from gateway.errors import ApiError, EngineFailedError
from gateway.generation.job import Job, TokenInfos, Update
from gateway.http.exchange import new_id, to_json
from gateway.http.pieces import LongValues
from gateway.http.wire import bytes_of
from schemas.openai import ChatRequest, CompletionRequest, OpenAIRequest


def token_name(data: bytes) -> str:
    """A token's text. Part of a character has none, and is written as OpenAI writes it."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class OpenAIFormat(ABC):
    _ID: str
    _CHUNK: str
    _WHOLE: str

    __slots__ = (
        "_bytes",
        "_envelope",
        "_final_usage",
        "_head",
        "_ids",
        "_ids_as_names",
        "_job",
        "_prompt_ids",
        "_running_usage",
        "_sent",
        "_text",
        "_tokenizer",
        "_unopened",
        "_values_per_score",
        "has_fast_path",
        "long_values",
    )

    def __init__(self, request: OpenAIRequest, job: Job, tokenizer: Tokenizer, model: str) -> None:
        self._job = job
        self._tokenizer = tokenizer
        self._envelope = {
            "id": f"{self._ID}-{new_id()}",
            "object": self._CHUNK,
            "created": int(time.time()),
            "model": model,
        }
        self._head = b'data: %b,"choices":[' % to_json(self._envelope)[:-1]
        options = request.stream_options
        self._final_usage = bool(options and options.include_usage)
        self._running_usage = bool(options and self._final_usage and options.continuous_usage_stats)
        self._sent = 0
        self._prompt_ids = request.return_token_ids
        self._ids = request.return_token_ids or "token_ids" in request.fields
        self._text = "text" in request.fields
        self._bytes = "bytes" in request.fields
        self._ids_as_names = request.return_tokens_as_token_ids
        self._unopened = (1 << len(job.requests)) - 1
        """A bit for each choice that has had no chunk yet."""
        width = job.requests[0].sampling.logprobs
        self._values_per_score = (width or 0) + 1
        self.has_fast_path = width is None and not (self._running_usage or self._bytes)
        self.long_values = LongValues(len(job.requests))

    def ending(self, usage: dict[str, int], error: ApiError | None) -> bytes:
        last = b""
        if error is not None:  # With no event name: the one form that every SDK raises on.
            last = b"data: %b\n\n" % to_json(error.body())
        elif self._final_usage:
            last = b'%b],"usage":%b}\n\n' % (self._head, to_json(usage))
        return last + b"data: [DONE]\n\n"

    def choice(self, update: Update) -> dict[str, Any]:
        return self._whole_choice(update)

    def collected(self, choices: Any, usage: dict[str, int]) -> dict[str, Any]:
        return self._envelope | {"object": self._WHOLE, "choices": choices, "usage": usage}

    @abstractmethod
    def _whole_choice(self, update: Update) -> dict[str, Any]: ...

    def _is_first(self, index: int) -> bool:
        bit = self._unopened & 1 << index
        self._unopened ^= bit
        return bool(bit)

    def _chunk(self, choice: dict[str, Any], new_ids: int, more: bytes = b"") -> bytes:
        if self._running_usage:
            self._sent += new_ids
            prompt = self._job.prompt_tokens
            more += b',"usage":{"prompt_tokens":%d,"completion_tokens":%d,"total_tokens":%d}' % (
                (prompt, self._sent, prompt + self._sent)
            )
        return b"%b%b]%b}\n\n" % (self._head, to_json(choice), more)

    def _add_extras(self, choice: dict[str, Any], update: Update) -> None:
        if self._ids:
            choice["token_ids"] = update.token_ids
        if self._bytes:
            choice["bytes"] = bytes_of(self._tokenizer, update.token_ids, self.long_values)
        if update.finish_reason:
            choice["stop_reason"] = update.stop_reason

    def _name(self, token_id: int) -> str:
        if self._ids_as_names:
            return f"token_id:{token_id}"
        return token_name(self._tokenizer.token_bytes(token_id))


class CompletionFormat(OpenAIFormat):
    _ID = "cmpl"
    _CHUNK = _WHOLE = "text_completion"

    __slots__ = ("_echoes", "_offsets", "_request")

    def __init__(
        self,
        request: CompletionRequest,
        job: Job,
        tokenizer: Tokenizer,
        model: str,
        echoes: Sequence[str],
    ) -> None:
        """`echoes` has the text of each prompt, if the request wants it back."""
        super().__init__(request, job, tokenizer, model)
        self._request = request
        self._echoes = echoes
        self._offsets: dict[int, tuple[Stream, int]] = {}
        """For each choice, a decoder that finds where each token's text starts, and its place."""

    def event(self, update: Update) -> bytes:
        return self._chunk(self._whole_choice(update), len(update.token_ids))

    def _whole_choice(self, update: Update) -> dict[str, Any]:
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
        echo = self._echoes[index // request.n] if request.echo else ""
        if self._text:
            choice["text"] = echo + update.text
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
        scores: TokenInfos,
        offsets: Iterable[int],
    ) -> dict[str, Any]:
        unscored = [] if prompt_scores is None else [None]  # Nothing predicts a prompt's first id.
        parts: list[Iterable[TokenInfo | None]] = [unscored, prompt_scores or (), scores]
        if len(unscored) + len(prompt_scores or ()) + len(scores) != len(ids):
            raise EngineFailedError("The engine left out logprobs.")
        columns = {
            "tokens": map(self._name, ids),
            "token_logprobs": (score and score.logprob for score in chain(*parts)),
            "top_logprobs": map(self._top, ids, chain(*parts)),
            "text_offset": offsets,
        }
        return {
            name: self.long_values.list(column, len(ids), self._values_per_score)
            for name, column in columns.items()
        }

    def _top(self, token_id: int, score: TokenInfo | None) -> dict[str, float] | None:
        if score is None:
            return None
        top: dict[str, float] = {}
        for other, logprob in score.top:  # Two ids can share a text. The likelier keeps it.
            top.setdefault(self._name(other), logprob)
        top.setdefault(self._name(token_id), score.logprob)
        return top


class ChatFormat(OpenAIFormat):
    _ID = "chatcmpl"
    _CHUNK = "chat.completion.chunk"
    _WHOLE = "chat.completion"

    __slots__ = ("_calls", "_parsers", "_says_every_id", "_shows_logprobs")

    def __init__(
        self,
        request: ChatRequest,
        job: Job,
        tokenizer: Tokenizer,
        model: str,
        parsers: list[Parser] | None,
    ) -> None:
        super().__init__(request, job, tokenizer, model)
        self._parsers = parsers
        self._shows_logprobs = request.logprobs or "logprobs" in request.fields
        self._says_every_id = self._ids or self._bytes or self._shows_logprobs or not self._text
        self._calls = [0] * request.n
        self.has_fast_path &= parsers is None

    def event(self, update: Update) -> bytes:
        if self._parsers is None:  # The usual case, which needs no `Parts`.
            delta: dict[str, Any] = {"content": update.text if self._text else ""}
        else:
            delta = self._delta(update, self._parsers[update.index], numbered=True)
        opening = self._open(update.index) if self._unopened else b""
        if not (self._says_every_id or update.finish_reason or any(delta.values())):
            self._sent += len(update.token_ids)
            return opening
        return opening + self._chunk(self._choice(update, "delta", delta), len(update.token_ids))

    def collected(self, choices: Any, usage: dict[str, int]) -> dict[str, Any]:
        reply = super().collected(choices, usage)
        if self._prompt_ids:
            reply["prompt_token_ids"] = self._job.requests[0].prompt
        return reply

    def _whole_choice(self, update: Update) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": "", "refusal": None}
        if self._parsers is not None:
            parsed = self._delta(update, self._parsers[update.index], numbered=False)
            message |= ({"content": None} if parsed else {}) | parsed
        elif self._text:
            message["content"] = update.text
        return self._choice(update, "message", message)

    def _open(self, index: int) -> bytes:
        if not self._is_first(index):
            return b""
        more = b""
        if self._prompt_ids:
            more = b',"prompt_token_ids":%b' % to_json(self._job.requests[0].prompt)
        delta = {"role": "assistant", "content": ""}
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
        return self._chunk(choice, 0, more)

    def _delta(self, update: Update, parser: Parser, *, numbered: bool) -> dict[str, Any]:
        parts = self._parse(update, parser)
        delta: dict[str, Any] = {}
        earlier = self._calls[update.index]
        self._calls[update.index] += len(parts.calls)
        if not self._text:
            return delta
        if parts.content:
            delta["content"] = parts.content
        if parts.reasoning:  # vLLM's name for it, and the one that DeepSeek's clients read.
            delta["reasoning"] = delta["reasoning_content"] = parts.reasoning
        if parts.calls:
            calls = enumerate(parts.calls, earlier)
            delta["tool_calls"] = [({"index": i} if numbered else {}) | _call(c) for i, c in calls]
        return delta

    def _parse(self, update: Update, parser: Parser) -> Parts:
        if update.finish_reason is None:
            return parser.feed(update.text)
        return parser.finish(update.text, is_whole=_model_ended(update))

    def _choice(self, update: Update, key: str, value: dict[str, Any]) -> dict[str, Any]:
        choice = {"index": update.index, key: value, "logprobs": None, "finish_reason": None}
        if self._shows_logprobs:
            entries = map(self._entry, update.token_ids, update.infos or ())
            content = self.long_values.list(entries, len(update.token_ids), self._values_per_score)
            choice["logprobs"] = {"content": content, "refusal": None}
        if update.finish_reason:
            choice["finish_reason"] = self.finish_reason(update)
        self._add_extras(choice, update)
        return choice

    def finish_reason(self, update: Update) -> str | None:
        called = update.finish_reason == "stop" and self._calls[update.index]
        return "tool_calls" if called else update.finish_reason

    def _entry(self, token_id: int, score: TokenInfo) -> dict[str, Any]:
        entry = self._scored(token_id, score.logprob)
        entry["top_logprobs"] = [self._scored(*alternative) for alternative in score.top]
        return entry

    def _scored(self, token_id: int, logprob: float) -> dict[str, Any]:
        data = self._tokenizer.token_bytes(token_id)
        name = self._name(token_id) if self._ids_as_names else token_name(data)
        return {"token": name, "logprob": logprob, "bytes": list(data)}


def _model_ended(update: Update) -> bool:
    return update.finish_reason == "stop" and not isinstance(update.stop_reason, str)


def _call(call: Call) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
