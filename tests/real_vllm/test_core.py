"""The in-process engine from the inside, where a test can pause the core and count the work."""

import asyncio
import gc
import json
import sys
import threading
import time

import numpy
import psutil
import pytest

from gateway.engines.base import CacheReport, EngineRequest, Fault, Sampling
from gateway.engines.controls import ControlRefusedError
from gateway.engines.experts import ExpertRows
from gateway.engines.vllm.core import Core, CoreConfig
from gateway.engines.vllm.engine import VllmEngine
from gateway.generation.dispatcher import new_request_id
from gateway.scheduling.pool import Pool
from gateway.serving.health import HealthChecks
from gateway.serving.weights.keeper import Keeper
from harness.servers import MODEL

pytestmark = pytest.mark.vllm

STALL_TIMEOUT = 4
LARGE_SCHEMA = {"json": json.dumps({"type": "object", "description": "x" * 1_000_000})}


@pytest.fixture(scope="module")
def run():
    with asyncio.Runner() as runner:
        yield lambda work: runner.run(asyncio.wait_for(work, 300))


@pytest.fixture(scope="module")
def core(vllm_here):
    vllm_here.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    options = ["--max-model-len", "128k", "--max-num-batched-tokens", "128k", "--disable-log-stats"]
    return Core(CoreConfig(MODEL, None, options))


@pytest.fixture(scope="module")
def engine(core, run):
    async def make():
        return VllmEngine(core, STALL_TIMEOUT)

    yield (engine := run(make()))
    run(engine.close())


@pytest.fixture
def checks(core, monkeypatch):
    """The thread of each call to vLLM's checks. Outside the main one, they wait for `may_go`."""
    process_inputs = core.inputs.process_inputs

    class Checks(list):
        may_go = threading.Event()

    def counted(*arguments, **options):
        calls.append(threading.current_thread())
        if calls[-1] is not threading.main_thread():
            calls.may_go.wait(60)
        return process_inputs(*arguments, **options)

    calls = Checks()
    monkeypatch.setattr(core.inputs, "process_inputs", counted)
    yield calls
    calls.may_go.set()


def submit(engine, prompt, max_tokens=1, **sampling):
    """The request's id, and a future of its last delta."""
    sampling = Sampling(max_tokens=max_tokens, **sampling)
    request = EngineRequest(id=new_request_id(), prompt=prompt, sampling=sampling)
    last = asyncio.get_running_loop().create_future()

    def listener(delta, now):
        if delta.finish_reason or delta.failure:
            last.set_result(delta)

    engine.submit(request, listener)
    return request.id, last


async def until(condition):
    while not condition():
        await asyncio.sleep(0.02)


def test_two_million_prompt_scores_make_no_objects_until_read(engine, run):
    async def scenario():
        await submit(engine, [500, 501], prompt_logprobs=20)[1]
        prompt = [500 + i % 200 for i in range(2**21 // 21)]
        gc.collect()
        before = sys.getallocatedblocks()
        delta = await submit(engine, prompt, prompt_logprobs=20)[1]
        assert sys.getallocatedblocks() - before < 10_000
        assert len(delta.prompt_scores) == len(prompt) - 1
        assert [score.top[0][0] for score in delta.prompt_scores] == prompt[1:]

    run(scenario())


def test_the_cache_report_needs_no_statistics(engine, run, core, monkeypatch):
    async def scenario():
        before = engine.cache_report()
        for logprobs in (None, 1):
            await submit(engine, list(range(900, 1000)), max_tokens=3, logprobs=logprobs)[1]
        expected = CacheReport(1 << 20, before.prompt_tokens + 200, before.cached_tokens + 64, 0)
        assert engine.cache_report() == expected and not engine.stats()

    run(scenario())
    monkeypatch.setattr(core.config.cache_config, "enable_prefix_caching", False)
    assert engine.cache_report().capacity == 0


def test_a_backlog_takes_two_threads_blocks_no_one_and_ends_when_aborted(engine, run, checks):
    async def scenario():
        backlog = [submit(engine, [500 + i] * 9000)[0] for i in range(30)]
        backlog += [submit(engine, [i], structured_outputs=LARGE_SCHEMA)[0] for i in range(30)]
        await until(lambda: len(checks) >= 2)
        assert (await submit(engine, [500])[1]).token_ids == [500]
        for request_id in backlog:
            engine.abort(request_id)
        checks.may_go.set()
        await submit(engine, [7] * 9000)[1]
        await submit(engine, [7], structured_outputs=LARGE_SCHEMA)[1]
        assert len(checks) == 5 and len(set(checks)) == 3

    run(scenario())


def test_the_choices_of_a_prompt_are_checked_once(engine, run, checks):
    async def scenario():
        checks.may_go.set()
        prompt = [600] * 9000
        deltas = await asyncio.gather(*[submit(engine, prompt, seed=i)[1] for i in range(8)])
        assert [delta.token_ids for delta in deltas] == [[600]] * 8
        assert len(checks) == 1

    run(scenario())


def test_a_burst_of_short_prompts_lets_the_loop_turn(engine, run, core, monkeypatch):
    process_inputs, turns, seen = core.inputs.process_inputs, [0], []

    def slow(*arguments, **options):
        seen.append(turns[0])
        time.sleep(0.02)
        return process_inputs(*arguments, **options)

    async def scenario():
        done = asyncio.gather(*[submit(engine, [700 + i])[1] for i in range(20)])
        while len(seen) < 20:
            turns[0] += 1
            await asyncio.sleep(0)
        await done
        assert len(set(seen)) == 20

    monkeypatch.setattr(core.inputs, "process_inputs", slow)
    run(scenario())


def test_a_long_load_is_no_hang_and_needs_a_pause(engine, run, core):
    async def scenario():
        process = psutil.Process(core.client.resources.engine_manager.processes[0].pid)
        process.suspend()
        try:
            probe = asyncio.create_task(engine.wait_for_step())
            loading = asyncio.create_task(engine.controls.load_weights(MODEL, "1"))
            await asyncio.wait_for(probe, 60)
            assert not loading.done()
        finally:
            process.resume()
        with pytest.raises(ControlRefusedError, match="must be paused"):
            await loading

    run(scenario())


def test_routed_experts_pass_through(engine, run, monkeypatch):
    """No runner here gives any, so the step is a mock."""
    from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason

    async def scenario():
        request_id, last = submit(engine, [500])
        rows = numpy.arange(12, dtype=numpy.uint8).reshape(2, 3, 2)
        output = EngineCoreOutput(request_id, [7], finish_reason=FinishReason.LENGTH)
        output.routed_experts = rows
        engine._on_step(EngineCoreOutputs(outputs=[output]))
        assert (await last).routed_experts == ExpertRows.of(rows)

    monkeypatch.setattr(engine, "_has_extras", True)
    run(scenario())


def test_a_paused_core_stays_in_the_pool_and_a_hung_one_leaves_it(engine, run, core):
    async def scenario():
        pool = Pool()
        health = HealthChecks(
            Keeper(pool, is_on=False), health_timeout=5, stall_timeout=STALL_TIMEOUT
        )
        serving = asyncio.create_task(health.serve(engine))
        await until(lambda: pool.ready)
        _, last = submit(engine, [500], max_tokens=100_000)
        await core.client.pause_generation_async(mode="keep", clear_cache=False)
        await asyncio.sleep(2 * STALL_TIMEOUT)
        assert pool.ready and engine.paused and not last.done()
        await core.client.resume_scheduler_async()
        await until(lambda: not engine.paused)

        process = psutil.Process(core.client.resources.engine_manager.processes[0].pid)
        process.suspend()
        try:
            assert (await last).failure.fault is Fault.BROKE
            await serving
        finally:
            process.resume()
        assert (await submit(engine, [501])[1]).token_ids == [501]

    run(scenario())
