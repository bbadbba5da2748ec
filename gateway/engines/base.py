"""The engine interface: submit, abort, and one batch of deltas for each step.

An engine sees and returns only ids. None of its calls waits, and no listener is called from inside
`submit` or `abort`.
"""

from __future__ import annotations

import asyncio
import enum
import logging
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Iterable, Iterator
from time import monotonic
from typing import Annotated, Any, Literal, get_args
from urllib.parse import quote

import msgspec
import numpy

from gateway.engines.controls import Controls
from gateway.engines.experts import ExpertRows
from gateway.pacing import take_turn

log = logging.getLogger(__name__)

LOWEST_LOGPROB = -9999.0
"""Stands for minus infinity, which JSON cannot write. OpenAI and vLLM use the same number."""

FIRST_WEIGHTS = "default"
"""vLLM's name for the weights that it starts with."""

# What another process sends is checked against these as it is decoded.
TokenId = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Count = Annotated[int, msgspec.Meta(ge=0)]
Logprob = Annotated[float, msgspec.Meta(ge=-1e300, le=1e300)]
FinishReason = Annotated[str, msgspec.Meta(pattern=r"\A(stop|length|repetition)\Z")]


LogprobsMode = Literal["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"]
"""vLLM's names. Raw is the model's own distribution, and processed the one that was sampled."""

Grammar = dict[str, Any]
"""`{"json_object": True}`, or a text under `json`, `regex`, `grammar` or `structural_tag`."""


def grammar_size(grammar: Grammar | None) -> int:
    return sum(len(value) for value in (grammar or {}).values() if isinstance(value, str))


class Sampling(msgspec.Struct, kw_only=True, gc=False):
    """How to sample, under vLLM's names. Every value is explicit, so all engines sample alike."""

    max_tokens: int
    min_tokens: int = 0
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    logprobs: int | None = None
    """Give the logprob of each sampled id, and of this many of the likeliest."""
    prompt_logprobs: int | None = None
    structured_outputs: Grammar | None = None
    allowed_token_ids: list[int] | None = None
    routed_experts_prompt_start: int = 0
    """An engine that tells routed experts leaves out the rows of this many of the prompt's ids."""


def why_it_cannot_move(sampling: Sampling) -> str | None:
    """The sampler state that a move would lose, in words for an error, or None if it has none."""
    if sampling.structured_outputs:
        return "a grammar"
    if sampling.presence_penalty or sampling.frequency_penalty:
        return "the presence and frequency penalties"
    return None if sampling.seed is None else "a seeded sampler"


class EngineRequest(msgspec.Struct, kw_only=True, gc=False):
    """What an engine is asked for one choice: the ids of a prompt, and how to sample after it."""

    id: str = ""
    prompt: list[TokenId]
    sampling: Sampling
    adapter: str | None = None
    cache_salt: str | None = None
    priority: int = 0
    traceparent: str | None = None
    tracestate: str | None = None
    client_id: str | None = None
    """The id of the client's request. Its choices share it, and so may other clients' requests."""
    wants_experts: bool = False
    """Whether anyone will read its routed experts. If not, an engine may save sending them."""

    @property
    def public_id(self) -> str:
        """For an engine's log and spans: the client's id, made unique by our own.

        vLLM repeats it in its replies, in which a client must not be able to write JSON.
        """
        return f"{quote(self.client_id, safe='')}-{self.id}" if self.client_id else self.id


class TokenInfo(msgspec.Struct, array_like=True, gc=False):
    """All that an engine says of one id. A list of these lies beside the ids, and is cut with them.

    No other type on the way from an engine to an encoder names these fields. So a new fact about
    ids is a new field here, with a default, and the link and the backlog carry it as they are.
    """

    logprob: Logprob
    top: list[tuple[TokenId, Logprob]]
    """The likeliest ids at this position and their logprobs, best first."""
    rank: int | None = None
    """The id's own place among the likeliest, from 1. Engines tell it for a prompt's ids."""
    sampling_mask: list[TokenId] | None = None
    """The ids that top-k and top-p left to sample from, if the engine tells them."""


class PackedScores(msgspec.Struct, gc=False):
    """The `TokenInfo` of each id of a prompt, as arrays. They become objects only when read.

    A prompt may have millions of entries. As a list they would hold the event loop to be made, to
    cross the link and to be freed. A row holds the actual id, then the likeliest ones. A row that
    has too few of those is filled up with the id -1.
    """

    columns: int
    ids: bytes
    logprobs: bytes
    ranks: bytes = b""
    """Of each row's actual id, or 0. An earlier release sends none over the link."""

    def __post_init__(self) -> None:
        if self.columns < 1 or len(self.ids) % (4 * self.columns):
            raise ValueError("The ids do not make whole rows.")
        if len(self.logprobs) != 2 * len(self.ids):
            raise ValueError("There is not one logprob for each id.")
        if len(self.ranks) not in (0, 4 * len(self)):
            raise ValueError("There is not one rank for each row.")

    @classmethod
    def of(cls, ids: Any, logprobs: Any, ranks: Any = ()) -> PackedScores:
        """From arrays with a row for each position."""
        logprobs = numpy.fmax(logprobs, LOWEST_LOGPROB).astype("<f8", copy=False)
        ids, ranks = ids.astype("<i4", copy=False), numpy.asarray(ranks, "<i4")
        return cls(ids.shape[1], ids.tobytes(), logprobs.tobytes(), ranks.tobytes())

    def __len__(self) -> int:
        return len(self.ids) // (4 * self.columns)

    def __iter__(self) -> Iterator[TokenInfo]:
        all_ids = numpy.frombuffer(self.ids, "<i4").reshape(-1, self.columns)
        all_logprobs = numpy.frombuffer(self.logprobs, "<f8").reshape(-1, self.columns)
        ranks = numpy.frombuffer(self.ranks or bytes(4 * len(self)), "<i4")
        for ids, logprobs, rank in zip(all_ids, all_logprobs, ranks, strict=True):
            actual, *others = logprobs.tolist()
            pairs = zip(ids[1:].tolist(), others, strict=True)
            yield TokenInfo(actual, [pair for pair in pairs if pair[0] >= 0], int(rank) or None)


class Fault(enum.Enum):
    """Whose fault a failure is. It decides whether the request is tried on another engine."""

    REFUSED = "refused"
    """The request is at fault. It is never tried again, nor held against the engine."""
    UNAVAILABLE = "unavailable"
    """The engine is full, unreachable or shutting down. The request cannot have caused that."""
    BROKE = "broke"
    """The engine died, hung or failed while it held the request."""
    LOCAL = "local"
    """The gateway had no descriptor or port to reach the engine with. No engine is at fault."""


class Failure(msgspec.Struct, array_like=True):
    """Why an engine did not finish a request."""

    fault: Fault
    message: str
    """For the client, so it names no address."""
    is_pause: bool = False
    """Whether a pause ended or refused the request. That is nobody's fault, and it may go on."""


FAILED_ENDINGS = {
    "abort": Failure(Fault.UNAVAILABLE, "The engine aborted this request."),
    "error": Failure(Fault.BROKE, "The engine failed this request."),
}
"""Those of vLLM's finish reasons that do not finish an output."""

PAUSED = Failure(Fault.UNAVAILABLE, "The engine was paused.", is_pause=True)
_STOPPED = Failure(Fault.BROKE, "The engine stopped.")
UNREADABLE = Failure(Fault.BROKE, "The engine's reply cannot be read.")


class Origin(msgspec.Struct, gc=False):
    """What samples a request's ids. It may correct what was said of those that have come."""

    weights: Annotated[list[tuple[Count | None, str | None]], msgspec.Meta(max_length=1 << 14)]
    """Where in the request's output each version starts. It replaces all that was said from there.

    A start of None is the next id, and a version of None is one that cannot be known.
    """
    logprobs_mode: str | None = None
    """None is no news. It is any text, so that a later release may have more kinds."""

    @property
    def known_mode(self) -> LogprobsMode | None:
        return known_mode(self.logprobs_mode)


def known_mode(name: str | None) -> LogprobsMode | None:
    return next((mode for mode in get_args(LogprobsMode) if mode == name), None)


class Delta(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """What one step gave one request. With a finish reason or a failure it is the last."""

    request_id: str
    token_ids: list[TokenId]
    finish_reason: FinishReason | None = None
    infos: list[TokenInfo] | None = None
    prompt_scores: list[TokenInfo] | PackedScores | None = None
    """For each prompt id but the first. It comes with the first delta."""
    failure: Failure | None = None
    cached_tokens: Count | None = None
    """How many of the prompt's ids the engine did not compute. It may come with any one delta."""
    origin: Origin | None = None
    """Only in a delta that has nothing else. Until one comes, the `Engine`'s own fields hold."""
    routed_experts: ExpertRows | None = None
    """The request's next rows. They may come with any delta, also with one that has no ids."""


class CacheReport(msgspec.Struct, frozen=True, gc=False):
    """What an engine says of its prefix cache and its work, for all of its clients together."""

    capacity: Count
    """The tokens that its cache holds. 0 if it does not say, or caches no prefixes."""
    prompt_tokens: Count
    """Of every request that has had its first id, since the engine started."""
    cached_tokens: Count
    """Those of `prompt_tokens` that it did not compute."""
    requests: Count
    """Running or queued now."""


Listener = Callable[[Delta, float], None]
"""Takes a delta and the time at which its step arrived."""


class Engine(ABC):
    """The base of every engine adapter. It tracks the requests in flight, and their listeners.

    An adapter implements `_start` and `_cancel`, and passes each step's deltas to `_deliver`. It
    reports one request's failure with `_fail`, and its own end with `_exit`.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.url: str | None = None
        self.root = ""
        """The Hub name or folder that it started with."""
        self.adapters: list[str] = []
        self.context_length: int | None = None
        """Only for a remote engine, where it may differ from that of the others."""
        self.weight_version = self.first_weights = FIRST_WEIGHTS
        """Its present weights, and our name for those that it started with."""
        self.logprobs_mode: LogprobsMode | None = None
        """None if the engine does not tell."""
        self.gives_experts = False
        """True once it is known to tell routed experts."""
        self.controls = Controls()
        self.last_output = monotonic()
        self.paused = False
        """Whether its scheduler last said that it is paused or asleep. Its streams then wait."""
        self.notes = 0
        """Counts the news of its pause and weights. An answer asked for before is stale."""
        self.cache_resets = 0
        self.on_change: Callable[[], None] = lambda: None
        """Its pool's. It is called after a pause, a resume, new weights or a cache reset."""
        self.suspect = asyncio.Event()
        """Set when the engine fails a request, until a health check clears it."""
        self.exited: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """Resolves, with the reason, if this object can never serve again."""
        self._busy_since = self.last_output
        self._listeners: dict[str, Listener] = {}
        self._failed: OrderedDict[str, tuple[Listener, Failure]] = OrderedDict()
        """Requests whose listeners have yet to hear that they failed."""
        self._reporting: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def load(self) -> int:
        return len(self._listeners)

    @property
    def silence(self) -> float:
        """Seconds for which it has had work and sent nothing."""
        return monotonic() - max(self.last_output, self._busy_since) if self.load else 0.0

    @property
    def may_be_frozen(self) -> bool:
        """Whether a pause may be why one of its streams is silent."""
        return self.paused

    def version_named(self, told: str) -> str:
        """Engines that started on different checkpoints all tell the same name for them."""
        return self.first_weights if told == FIRST_WEIGHTS else told

    def origin_named(self, told: Origin) -> Origin:
        weights = [(start, name and self.version_named(name)) for start, name in told.weights]
        return Origin(weights, told.logprobs_mode)

    def note_weights(self, version: str) -> None:
        """Ids that are delivered from now on were sampled by these weights."""
        self.notes += 1
        if (version := self.version_named(version)) != self.weight_version:
            self.weight_version = version
            self._mark_new_weights()
            self.note_cache_reset()

    def note_pause(self, is_paused: bool) -> None:
        self.notes += 1
        if is_paused != self.paused:
            self.paused, self._busy_since = is_paused, monotonic()
            self.on_change()

    def note_cache_reset(self) -> None:
        self.cache_resets += 1
        self.on_change()

    def submit(self, request: EngineRequest, listener: Listener) -> None:
        """Start a request. `listener` gets its deltas, up to one that finishes or fails it."""
        if not self._listeners:
            self._busy_since = monotonic()
        self._listeners[request.id] = listener
        self._start(request)

    def abort(self, request_id: str) -> None:
        """The listener hears nothing more. Harmless if the request has ended."""
        if self._listeners.pop(request_id, None) is not None:
            self._cancel(request_id)
        else:
            self._failed.pop(request_id, None)

    def give_up(self, request_id: str, failure: Failure) -> None:
        """Abort a request, and tell its listener why. Harmless if the request has ended."""
        if request_id in self._listeners:
            self._cancel(request_id)
            self._fail(request_id, failure)

    def abort_all(self, failure: Failure) -> None:
        for request_id in list(self._listeners):
            self.give_up(request_id, failure)

    def stats(self) -> dict[str, float]:
        """The scheduler's figures, from an engine that reports them."""
        return {}

    def cache_report(self) -> CacheReport | None:
        """The latest, about a second old at most. The same object means that there is no news."""
        return None

    def refresh_report(self) -> None:
        """Get a new report soon, where that means asking for one. It must not wait."""
        return

    async def refresh_adapters(self) -> None:
        """Learn of those that it has loaded by someone else's call."""
        return

    async def is_healthy(self) -> bool:
        """Whether the engine takes new work. A hung one need not answer."""
        return not self.exited.done()

    async def wait_for_step(self) -> None:
        """Return once the engine's scheduler has shown that it runs, or said that it is paused."""
        return

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._reporting is not None:
            await asyncio.wait([self._reporting])

    @abstractmethod
    def _start(self, request: EngineRequest) -> None:
        """Begin to generate. It must not wait, nor deliver anything before it returns."""

    @abstractmethod
    def _cancel(self, request_id: str) -> None:
        """Stop generating for this request. It must not wait."""

    def _deliver(self, step: Iterable[Delta]) -> None:
        """The step loop. Each listener makes its event here, with no task switch."""
        now = self.last_output = monotonic()
        listeners = self._listeners
        for delta in step:
            if delta.finish_reason is None and delta.failure is None:
                listener = listeners.get(delta.request_id)
            else:
                listener = listeners.pop(delta.request_id, None)
            if listener is not None:  # Output may still arrive after an abort.
                listener(delta, now)

    def _mark_new_weights(self) -> None:
        origin = Origin([(None, self.weight_version)])
        for request_id in list(self._listeners):
            self._tell(request_id, origin)

    def _tell(self, request_id: str, origin: Origin) -> None:
        """It is no output, so it does not end the engine's silence."""
        if listener := self._listeners.get(request_id):
            listener(Delta(request_id, [], origin=origin), monotonic())

    def _fail(self, request_id: str, failure: Failure) -> None:
        """End a request with `failure`. Its listener hears of it soon, and not in this call."""
        if (listener := self._listeners.pop(request_id, None)) is not None:
            self._failed[request_id] = listener, failure
            if self._reporting is None or self._reporting.done():
                self._reporting = asyncio.create_task(self._report_failures())

    async def _report_failures(self) -> None:
        """Thousands may fail together, and each listener may start its request elsewhere."""
        while True:
            await take_turn()
            if not self._failed:
                return
            request_id, (listener, failure) = self._failed.popitem(last=False)
            listener(Delta(request_id, [], failure=failure), monotonic())

    def _exit(self, reason: str, failure: Failure = _STOPPED) -> None:
        """Mark the engine as gone for good, and fail all of its requests."""
        if not self.exited.done():
            self.exited.set_result(reason)
        self.abort_all(failure)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `work` in a task that `close` cancels."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def finite(logprob: float | None) -> float:
    return logprob if logprob is not None and logprob > LOWEST_LOGPROB else LOWEST_LOGPROB
