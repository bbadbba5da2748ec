"""Asks a stock vLLM for its weights and its pause, as often as its streams need the answers."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from time import monotonic
from typing import Any

import aiohttp
import msgspec

from gateway.engines.base import FAILED_ENDINGS, PAUSED, Engine, Failure, Fault
from gateway.engines.remote import Server, UnfitError, read_short
from gateway.engines.timing import fair_timeout
from gateway.engines.vllm_marks import Output, WeightMarks
from gateway.engines.vllm_metrics import MetricsReader

_SLOW_SECONDS = 1
_SLOW_ROUNDS = 10
_PATIENCE = 2
"""How long a request that has ended waits for an answer."""
_MOST_FAILURES = 20
"""By then, the replies of an engine that has died have ended."""
_RETRY_SECONDS = 0.05
# A silent engine is asked again after this part of its silence, within these bounds.
_PART, _SOONEST, _LATEST = 0.05, 0.01, 0.25
_PAUSE_TAKES = 0.25
"""A pause is noted before it is sent, so for this long the engine may still deny it."""
_NO_ANSWER = (aiohttp.ClientError, OSError, TimeoutError, UnfitError, ValueError, RecursionError)


class Watch:
    """One engine's asks. There is one at a time, so no answer is older than the last."""

    def __init__(self, engine: Engine, server: Server, metrics: MetricsReader) -> None:
        self.marks = WeightMarks(engine)
        self.is_told = True
        """Whether the server tells its weights. Only one that is set up for updates does."""
        self._engine = engine
        self._server = server
        self._metrics = metrics
        self._usual_open_pauses = 0
        self._next_answer: asyncio.Future[bool] | None = None
        self._failures = 0
        self._paused_at = self._named_at = 0.0
        self._has_confirmed_pause = False

    async def start(self) -> None:
        with suppress(*_NO_ANSWER):  # Checks judge those.
            await self._ask()
        self._engine._spawn(self._run())

    def refresh(self) -> None:
        if self.is_told:
            self.marks.has_news.set()

    def on_pause(self) -> None:
        self._paused_at, self._has_confirmed_pause = monotonic(), False
        self.marks.keep_all()

    def on_new_weights(self) -> None:
        """The engine has noted them, perhaps from an answer that came long after the update."""
        engine, marks = self._engine, self.marks
        self._named_at = monotonic()
        if marks.version != engine.weight_version and self.is_told:
            if engine.paused and not marks.has_kept:
                marks.trust(engine.weight_version)
            marks.keep_all()

    def on_last_chunk(self, version: str, sent: float) -> None:
        """It may be late, so it is believed only where there is no one to ask."""
        if version == self._engine.weight_version:
            return
        if self.is_told:
            self.marks.keep_all()
        elif sent > self._named_at:
            self.marks.lose_track()
            self._engine.note_weights(version)

    async def settle(self, output: Output) -> None:
        """Wait until the deltas that are kept of a reply have been delivered, if they can be."""
        has_finished = bool(output.kept and output.kept[-1].finish_reason)
        while output.kept and (await self._answer() or has_finished):
            pass

    async def explain(self, failure: Failure) -> Failure:
        """vLLM aborts requests alike for a pause and for a shutdown. After a pause it answers."""
        engine, is_abort = self._engine, failure is FAILED_ENDINGS["abort"]
        if failure.is_pause:
            self._note_pause(True)
            self.marks.keep_all()
        elif failure.fault is Fault.UNAVAILABLE and (is_abort or self.is_told):
            has_answered = engine.paused or await self._answer()
            if has_answered is None and is_abort and self.is_told:  # It is loading already.
                self._note_pause(True)
            if engine.paused or (has_answered and is_abort and self.is_told):
                return PAUSED
        return failure

    async def _answer(self) -> bool | None:
        """Whether an ask from now on is answered. None if that takes too long to tell."""
        if self._next_answer is None:
            self._next_answer = asyncio.get_running_loop().create_future()
        self.marks.has_news.set()
        try:
            async with fair_timeout(_PATIENCE):
                return await asyncio.shield(self._next_answer)
        except TimeoutError:
            return None

    async def _run(self) -> None:
        engine, marks = self._engine, self.marks
        while True:
            interval = None
            if self.is_told and (engine.paused or (marks.is_keeping and engine.load)):
                silence = monotonic() - max(engine.last_output, self._paused_at)
                interval = min(max(_PART * silence, _SOONEST), _LATEST)
            with suppress(TimeoutError):
                async with asyncio.timeout(interval):
                    await marks.has_news.wait()
            marks.has_news.clear()
            awaited, self._next_answer = self._next_answer, None
            try:
                await self._ask_patiently()
                self._failures = 0
            except _NO_ANSWER:
                self._failures += 1
            if awaited:
                awaited.set_result(not self._failures)
            if self._failures >= _MOST_FAILURES:
                marks.give_up()
            if self._failures:
                await asyncio.sleep(_RETRY_SECONDS)

    async def _ask_patiently(self) -> None:
        """The core does not answer while it loads, and a load may follow its pause at once.

        The front end then still tells how often it has been called to pause and to resume.
        """
        engine, metrics = self._engine, self._metrics
        asking = asyncio.ensure_future(self._ask() if self.is_told else engine.wait_for_step())
        try:
            for _ in range(_SLOW_ROUNDS):
                if (await asyncio.wait([asking], timeout=_SLOW_SECONDS))[0]:
                    if not engine.paused:
                        self._usual_open_pauses = metrics.open_pauses
                    return asking.result()
                if not engine.paused:
                    await metrics.refresh()
                    if metrics.open_pauses > self._usual_open_pauses and not asking.done():
                        self._note_pause(True)
            raise TimeoutError
        finally:
            asking.cancel()

    async def _ask(self) -> None:
        engine, marks = self._engine, self.marks
        ask, notes = marks.ask(), engine.notes
        version, is_paused = await asyncio.gather(
            self._get("/weight_info", "weight_version"), self._get("/is_paused", "is_paused")
        )
        self.is_told = isinstance(version, str)
        marks.set_askable(self.is_told)
        if not self.is_told:
            return
        is_fresh, version = notes == engine.notes, engine.version_named(version)
        marks.answer(ask, version, is_paused is True)
        if not is_fresh:
            marks.has_news.set()
            return
        if version != engine.weight_version:
            engine.note_weights(version)
        is_early = not self._has_confirmed_pause and ask.sent < self._paused_at + _PAUSE_TAKES
        if is_paused is True or (is_paused is False and not is_early):
            self._note_pause(is_paused)

    def _note_pause(self, is_paused: bool) -> None:
        """By the engine's own word."""
        if is_paused != self._engine.paused:
            self._engine.note_pause(is_paused)
        self._has_confirmed_pause = is_paused

    async def _get(self, path: str, field: str) -> Any:
        """None if the route is off, or not for us. The core answers both between its steps."""
        key = self._server.admin_key
        headers = {"authorization": f"Bearer {key}"} if key else None
        async with await self._server.request("GET", path, headers=headers) as response:
            body = await read_short(response)
        if response.status == 429 or response.status >= 500:
            response.raise_for_status()
        return msgspec.json.decode(body, type=dict).get(field) if response.status == 200 else None
