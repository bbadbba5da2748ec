"""An `Engine` in the test's own process, whose output the test scripts."""

import asyncio

from gateway.engines.base import Delta, Engine, Failure, Fault, TokenInfo
from harness.scripted import HANG, chain

BREAK = Failure(Fault.BROKE, "The engine broke.")
FULL = Failure(Fault.UNAVAILABLE, "The engine is full.")
REFUSE = Failure(Fault.REFUSED, "The engine refused.")


def chained(request):
    """An output that any engine continues in the same way."""
    return chain(request.prompt, request.sampling.max_tokens)


def breaks_after(count, how=BREAK):
    return lambda request: [*chained(request)[:count], how]


class MemoryEngine(Engine):
    """Plays `script` for each request, one step in each pass of the event loop.

    `script` is a list of steps, or makes one from the `EngineRequest`. A step is an id, a list of
    ids sent at once, a `Delta` to send as it is, a `Failure`, `HANG`, or seconds to wait as a float.
    One that is a function is called. A script that runs out hangs.
    """

    def __init__(self, name):
        super().__init__(name)
        self.script = chained
        self.requests = []
        self._playing = {}

    @property
    def last(self):
        return self.requests[-1]

    def submit(self, request, listener):
        """The listener's times include those that the test has skipped."""
        skipped = asyncio.get_running_loop().time
        super().submit(request, lambda delta, now: listener(delta, now + skipped()))

    def _start(self, request):
        self.requests.append(request)
        steps = self.script(request) if callable(self.script) else self.script
        self._playing[request.id] = self._spawn(self._play(request, steps))

    def _cancel(self, request_id):
        self._playing.pop(request_id).cancel()

    async def _play(self, request, steps):
        count = 0
        for step in steps:
            if step == HANG:
                return
            if isinstance(step, float):
                await asyncio.sleep(step)
                continue
            if callable(step):
                step()
                continue
            if isinstance(step, Failure):
                step = Delta("", [], failure=step)
            elif not isinstance(step, Delta):
                step = _sampled(request, step if isinstance(step, list) else [step], count)
            step.request_id = request.id
            count += len(step.token_ids)
            is_last = step.finish_reason or step.failure
            self._deliver([step])
            if is_last:
                return
            await asyncio.sleep(0)


def _sampled(request, ids, before):
    """The delta that vLLM would send for `ids`, after `before` others."""
    sampling, count = request.sampling, before + len(ids)
    delta = Delta("", ids)
    if ids[-1] in sampling.stop_token_ids and count > sampling.min_tokens:
        delta.finish_reason = "stop"
    elif count >= sampling.max_tokens:
        delta.finish_reason = "length"
    if (width := sampling.logprobs) is not None:
        delta.infos = [TokenInfo(-0.5, [(i + n, -0.5 - n) for n in range(width)]) for i in ids]
    if sampling.prompt_logprobs is not None and not before:
        likeliest = [(4, -1.0)][: sampling.prompt_logprobs]
        delta.prompt_scores = [TokenInfo(-2.0, likeliest) for _ in request.prompt[1:]]
    return delta
