"""The engine's end of the link that `gateway.engines.link` describes."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec
from fastapi import WebSocket
from msgspec.structs import asdict

from gateway.engines.base import (
    PAUSED,
    Delta,
    EngineRequest,
    Failure,
    Fault,
    Listener,
    PackedScores,
    grammar_size,
)
from gateway.engines.link_messages import (
    CACHE_REPORTS,
    PACKED_SCORES,
    STATES,
    BadCommand,
    PoolState,
    Step,
    read_commands,
)
from gateway.engines.report_sum import ReportSum
from gateway.errors import ApiError, BadRequestError, no_engine
from gateway.generation.dispatcher import Submission
from gateway.generation.job import Job
from gateway.http.accounting import Accounting
from gateway.http.bodies import validate
from gateway.http.exchange import Exchange
from gateway.http.link_spans import LinkSpans
from gateway.http.link_state import StateReader
from gateway.http.linked_use import LinkedUse
from gateway.pacing import take_turn
from gateway.protocols.common import decode_sampler
from gateway.serving.served_model import ServedModel
from gateway.tracing.context import TraceContext
from schemas.link import LinkRequest

if TYPE_CHECKING:
    from gateway.tracing.spans import Tracer

_WATCH_SECONDS = 0.1
_REPORT_SECONDS = 0.5
_DELTAS_PER_MESSAGE = 512
_FREE_BYTES = 1 << 20  # Not counted, so that a full budget never stops a link that keeps up.
_BUDGET_SHARE = 4  # One link's unsent steps may take the budget divided by this.
_MESSAGE_OVERHEAD = 64
_BYTES_PER_PROMPT_ID = 12
_MAX_UNPACKED_SCORES = 1 << 15
_MAX_INLINE_EXPERT_BYTES = 16 << 10

_encode = msgspec.msgpack.Encoder().encode


@dataclass(slots=True)
class _LinkedRequest:
    submission: Submission
    owner: str
    held_bytes: int
    on_error: Callable[[ApiError], None]
    use: LinkedUse

    def hold_began(self) -> None:
        """It waits here only for an earlier gateway, which cannot be told of a pause."""

    def hold_ended(self, seconds: float) -> None:
        return

    def end(self, error: ApiError) -> None:
        self.on_error(error)


class Link:
    """Serves one gateway that uses this process as its engine: requests in, steps out."""

    def __init__(
        self,
        exchange: Exchange,
        socket: WebSocket,
        model: ServedModel,
        accounting: Accounting,
        tracer: Tracer | None,
    ) -> None:
        exchange.model = model.name
        self._spans = LinkSpans(tracer, exchange) if tracer else None
        self._exchange = exchange
        self._accounting = accounting
        self._model = model
        self._runtime = model.runtime
        self._owner = exchange.owner
        self._socket = socket
        self._reads_packed = PACKED_SCORES in socket.query_params
        self._reads_states = STATES in socket.query_params
        self._states = StateReader(model.pool)
        self._told: tuple[PoolState, str | None] | None = None
        self._running: dict[str, _LinkedRequest] = {}
        """By the gateway's id for a request."""
        self._step: list[Delta] = []
        self._has_step = asyncio.Event()
        self._unsent: deque[bytes] = deque()
        self._unsent_bytes = 0
        self._held_bytes = 0
        """The part of `_unsent_bytes` that the budget knows of."""
        self._stuck_seconds = 0.0

    async def run(self) -> None:
        tasks = [asyncio.create_task(work) for work in (self._read(), self._write(), self._watch())]
        if CACHE_REPORTS in self._socket.query_params:
            tasks.append(asyncio.create_task(self._report()))
        self._model.pool.watchers.append(self._tell_state)
        try:
            self._tell_state()
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._model.pool.watchers.remove(self._tell_state)
            for task in tasks:
                task.cancel()
            for request_id in list(self._running):
                self._end(request_id, "disconnected")
            self._exchange.budget.give_back(self._owner, self._held_bytes)
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _read(self) -> None:
        while True:
            await self._run_commands(await self._socket.receive_bytes())
            await take_turn()

    async def _run_commands(self, message: bytes) -> None:
        context_length = self._model.info.context_length
        async for command in read_commands(message, context_length):
            self._end(command if isinstance(command, str) else command.id)
            if isinstance(command, BadCommand):
                self._refuse(command.id, BadRequestError(command.reason))
            elif isinstance(command, EngineRequest):
                if self._spans:
                    self._spans.start(command)
                try:
                    if not self._exchange.has_valid_key():
                        raise ApiError(401, "invalid_api_key", "The link's API key was revoked.")
                    await self._charge_and_submit(command.id, await self._plan(command))
                except ApiError as error:
                    self._refuse(command.id, error)

    async def _write(self) -> None:
        """A slow gateway holds up only this task."""
        while True:
            await self._has_step.wait()
            self._has_step.clear()
            self._pack()
            while self._unsent:
                await self._socket.send_bytes(self._unsent[0])
                self._unsent_bytes -= len(self._unsent.popleft()) + _MESSAGE_OVERHEAD
                self._stuck_seconds = 0.0
                if self._unsent:
                    await asyncio.sleep(0)

    async def _watch(self) -> None:
        """Return once the link's gateway is too far behind, or the link is idle and must go."""
        timeout = self._exchange.limits.reader_timeout
        while self._running or self._step or self._unsent or self._may_stay():
            await asyncio.sleep(_WATCH_SECONDS)
            if self._unsent:  # What piles up behind a slow gateway is kept as bytes, and counted.
                self._pack()
                self._stuck_seconds += _WATCH_SECONDS  # Not by the clock, which counts our lag.
            if not self._hold_unsent() or self._stuck_seconds > timeout:
                self._exchange.outcome = "slow_reader"
                self._exchange.connection.transport.abort()
                return

    def _may_stay(self) -> bool:
        is_over = self._runtime.admission.draining or self._model.has_gone
        return not is_over and self._exchange.has_valid_key()

    async def _report(self) -> None:
        """Also to a gateway with no streams, as it must know of the others' work."""
        pool, reports, sent = self._model.pool, ReportSum(), None
        while True:
            if not self._unsent and (report := reports.read(pool.ready)) is not sent:
                self._pack()  # The first ids that it counts go before it.
                self._queue(Step(pool.weight_version, [], sent := report))
                self._has_step.set()
            await asyncio.sleep(_REPORT_SECONDS)

    def _tell_state(self) -> None:
        state, version = self._states.read(), self._model.pool.weight_version
        if self._reads_states and (state, version) != self._told:
            self._told = state, version
            self._pack()
            self._queue(Step(version, [], state=state))
            self._has_step.set()

    def _pack(self) -> None:
        deltas, self._step = self._step, []
        version = self._model.pool.weight_version
        for start in range(0, len(deltas), _DELTAS_PER_MESSAGE):
            self._queue(Step(version, deltas[start : start + _DELTAS_PER_MESSAGE]))

    def _queue(self, step: Step) -> None:
        self._unsent.append(message := _encode(step))
        self._unsent_bytes += len(message) + _MESSAGE_OVERHEAD

    def _hold_unsent(self, more: int = 0) -> bool:
        """Bring the budget up to date. False if it has no room."""
        budget = self._exchange.budget
        wanted = max(0, self._unsent_bytes + more - _FREE_BYTES)
        if wanted > budget.capacity // _BUDGET_SHARE:
            return False
        if wanted <= self._held_bytes:
            budget.give_back(self._owner, self._held_bytes - wanted)
        else:
            try:
                budget.take(self._owner, wanted - self._held_bytes, self._held_bytes)
            except ApiError:
                return False
        self._held_bytes = wanted
        return True

    async def _charge_and_submit(self, their_id: str, job: Job) -> None:
        team = self._exchange.team
        if not team.has_rates:
            self._submit(their_id, job)
            return
        charge = await self._accounting.rates.admit(team, job)
        job.on_end = charge.settle
        try:
            self._submit(their_id, job)
        finally:
            if their_id not in self._running:
                charge.give_back()

    def _submit(self, their_id: str, job: Job) -> None:
        """Deltas pass as they are. Text, stops, holding and failover are the other gateway's."""
        budget, admission = self._exchange.budget, self._runtime.admission
        pool, (request,) = self._model.pool, job.requests
        if spans := self._spans:
            spans.note_job(their_id, job, self._model.name)
        engines = pool.candidates(request)
        if not pool.must_wait(engines):
            if not engines:
                raise no_engine()
        elif self._reads_states:  # That gateway may have another engine, which runs.
            self._told = None
            self._tell_state()
            self._fail(their_id, PAUSED)
            return
        grammar = request.sampling.structured_outputs
        size = _BYTES_PER_PROMPT_ID * job.prompt_tokens + grammar_size(grammar)
        owner = self._exchange.owner  # The key may have changed teams since the link opened.
        budget.take(owner, size)
        try:
            admission.admit(self._exchange.team, job)
        except ApiError:
            budget.give_back(owner, size)
            raise
        dispatcher, submission = self._model.dispatcher, Submission(request, owner)
        use = LinkedUse(
            id=request.client_id or their_id,
            traceparent=request.traceparent,
            account=(self._exchange.team.name, self._model.name),
            adapter=request.adapter or "",
            prompt_tokens=job.prompt_tokens,
            on_end=job.on_end,
        )
        self._runtime.counters.ledger.follow(use, use.account, use.progress)
        running = self._running[their_id] = _LinkedRequest(
            submission, owner, size, partial(self._refuse, their_id), use
        )

        wants_experts = request.wants_experts

        def listener(delta: Delta, now: float) -> None:
            if delta.routed_experts is not None:
                delta = self._send_experts_ahead(their_id, delta, wants_experts)
            if not use.output_tokens or delta.cached_tokens is not None:
                if use.cached_tokens is None:
                    use.cached_tokens = delta.cached_tokens
                dispatcher.hear(submission, delta)
                if spans:
                    spans.hear(their_id, delta, submission.ticket.engine)
                if self._reads_states and (origin := submission.origin):
                    submission.origin = None
                    self._step.append(Delta(their_id, [], origin=origin))
                    self._has_step.set()
            use.output_tokens += len(delta.token_ids)
            delta.request_id = their_id
            if not self._step:
                self._has_step.set()
            self._step.append(delta)
            if delta.finish_reason or delta.failure:
                if delta.failure and delta.failure.fault is Fault.LOCAL:  # Ours, not the gateway's.
                    delta.failure = Failure(Fault.UNAVAILABLE, delta.failure.message)
                elif delta.failure and pool.is_pause(delta.failure, submission.ticket.engine):
                    delta.failure = PAUSED
                if spans:
                    spans.hear(their_id, delta, submission.ticket.engine)
                self._end(their_id, _outcome_of(delta.failure))

        wants_scores = request.sampling.prompt_logprobs is not None
        on_delta = self._with_prompt_scores(listener) if wants_scores else listener
        dispatcher.submit_when_running(submission, on_delta, running)
        if submission.ticket.engine is not None:
            submission.drop_prompt()

    def _send_experts_ahead(self, their_id: str, delta: Delta, are_wanted: bool) -> Delta:
        """Many rows go in messages of their own. This gives the delta to send after them."""
        rows, delta.routed_experts = delta.routed_experts, None
        if rows is None or not are_wanted:
            return delta
        if len(rows.data) <= _MAX_INLINE_EXPERT_BYTES:
            delta.routed_experts = rows
        elif self._hold_unsent(len(rows.data)):
            for piece in rows.pieces():
                self._step.append(Delta(their_id, [], routed_experts=piece))
                self._pack()
            self._has_step.set()
        else:  # Or they would end the link, for all of its streams.
            message = "The engine has no memory to spare for this request's routed experts."
            return Delta("", [], failure=Failure(Fault.UNAVAILABLE, message))
        return delta

    def _with_prompt_scores(self, listener: Listener) -> Listener:
        """A prompt's scores may be tens of megabytes, so they go in a message of their own."""

        def on_delta(delta: Delta, now: float) -> None:
            scores = delta.prompt_scores
            if isinstance(scores, PackedScores):
                if not self._hold_unsent(len(scores.ids) + len(scores.logprobs)):
                    message = "The engine has no memory to spare for this prompt's scores."
                    delta = Delta("", [], failure=Failure(Fault.UNAVAILABLE, message))
                elif not self._reads_packed:
                    delta.prompt_scores = list(scores)
            listener(delta, now)
            if scores:
                self._pack()

        return on_delta

    async def _plan(self, request: EngineRequest) -> Job:
        """Give a request the same schema and model checks as one that came by HTTP."""
        prompt, sampling = request.prompt, request.sampling
        biases = sampling.logit_bias or {}
        values: dict[str, Any] = asdict(request) | asdict(sampling)
        del values["sampling"], values["prompt"], values["tracestate"]
        values["model"] = values.pop("adapter")
        values["logit_bias"] = {str(i): bias for i, bias in biases.items()}
        await take_turn()
        options = decode_sampler(validate(LinkRequest, values))
        options.logprobs, options.prompt_logprobs = sampling.logprobs, sampling.prompt_logprobs
        options.grammar = sampling.structured_outputs
        if request.wants_experts:
            options.experts_start = sampling.routed_experts_prompt_start
        job = self._model.plan(options, [prompt], self._exchange, given_as_ids=True)
        (planned,) = job.requests  # Where it ends, and its trace, are for the other gateway to say.
        planned.sampling.stop_token_ids = sampling.stop_token_ids
        context = TraceContext.checked(request.traceparent, request.tracestate)
        planned.traceparent, planned.tracestate = context
        planned.client_id = request.client_id
        if not self._reads_packed and job.prompt_score_count > _MAX_UNPACKED_SCORES:
            message = f"A prompt may have at most {_MAX_UNPACKED_SCORES} scores on this link."
            raise BadRequestError(message)
        await take_turn()
        return job

    def _refuse(self, their_id: str, error: ApiError) -> None:
        fault = Fault.REFUSED if error.status in (400, 404) else Fault.UNAVAILABLE
        self._fail(their_id, Failure(fault, error.message))

    def _fail(self, their_id: str, failure: Failure) -> None:
        self._end(their_id, _outcome_of(failure))
        self._step.append(Delta(their_id, [], failure=failure))
        self._has_step.set()

    def _end(self, their_id: str, outcome: str = "cancelled") -> None:
        if running := self._running.pop(their_id, None):
            use = running.use
            use.has_reached_engine = running.submission.ticket.engine is not None
            self._model.dispatcher.end(running.submission, use.output_tokens)
            self._runtime.admission.release(running.owner, 1)
            self._exchange.budget.give_back(running.owner, running.held_bytes)
            self._accounting.account_linked(self._exchange, use, outcome)
        if self._spans:
            self._spans.end(their_id, outcome, running.use.usage(outcome) if running else {})


def _outcome_of(failure: Failure | None) -> str:
    if failure is None:
        return "ok"
    if failure is PAUSED:
        return "paused"
    return "engine_refused" if failure.fault is Fault.REFUSED else "engine_failed"
