"""What a gateway does after a long wait, or with a record that a dead one left."""

import asyncio
import contextlib

import pytest

from gateway.engines.base import Engine
from gateway.engines.controls import Controls, ControlState
from gateway.engines.model_info import ModelInfo
from gateway.errors import ApiError
from gateway.scheduling.pool import Pool
from gateway.serving.weights import keeper as keeper_module
from gateway.serving.weights import members
from gateway.serving.weights.board import Board, Checkpoint
from gateway.serving.weights.keeper import Keeper
from gateway.serving.weights.operations import Operations
from gateway.serving.weights.redis_board import RedisBoard
from tests.support.loops import in_a_loop


class Idle(Engine, Controls):
    """It is its own controls, and generates nothing."""

    def __init__(self, name, version="default"):
        super().__init__(name)
        self.controls, self.weight_version = self, version
        self.may_load = asyncio.Event()

    _start = _cancel = None

    async def state(self):
        return ControlState(self.paused, False, self.weight_version)

    async def pause(self, mode, *, clear_cache):
        self.note_pause(True)

    async def resume(self):
        self.note_pause(False)

    async def load_weights(self, path, version):
        await self.may_load.wait()
        self.note_weights(version)


@contextlib.asynccontextmanager
async def running(board):
    keeper = Keeper(Pool(), is_on=True)
    keeper.set_model(ModelInfo(names=["toy"], root="/toy", context_length=8), board)
    async with asyncio.timeout(30), asyncio.TaskGroup() as tasks:
        task = tasks.create_task(keeper.run())
        yield keeper
        task.cancel()


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


async def join(keeper, engine):
    await keeper.add(engine)
    await until(lambda: engine in keeper.members.pool.ready)
    return engine


@pytest.fixture(autouse=True)
def quick_looks(monkeypatch):
    monkeypatch.setattr(keeper_module, "_LOOK_SECONDS", 0.001)


@in_a_loop
async def test_a_gateway_that_died_in_an_update_finishes_it_as_its_engines_join():
    board, engines = Board(), [Idle("a", "1"), Idle("b", "1")]
    async with running(board) as keeper:
        for engine in engines:
            await join(keeper, engine)
        updating = asyncio.create_task(Operations(keeper).load_weights("/new", "1", "keep"))
        await until(lambda: all(engine.paused for engine in engines))
    updating.cancel()
    await asyncio.wait([updating])
    async with running(board) as keeper:
        await asyncio.sleep(0.02)
        for engine in engines:
            engine.may_load.set()
            assert not (await join(keeper, engine)).paused
    assert board.wanted.current == Checkpoint("1", "/new")


@pytest.mark.parametrize("has_trainer", [False, True])
@in_a_loop
async def test_restarted_engines_wait_for_ever_only_for_a_trainer_that_we_know(
    monkeypatch, has_trainer
):
    monkeypatch.setattr(keeper_module, "_EXPECTED_SECONDS", 0)

    async with running(Board()) as keeper:
        named = await join(keeper, Idle("a", "tuned"))
        if has_trainer:
            await Operations(keeper).resume()
        keeper.remove(named)
        await keeper.add(Idle("a"))
        await until(lambda: not keeper.members.pool.joining)
        async with keeper.locked():
            await keeper.settle()
        assert len(keeper.members.serving) == (not has_trainer)


@in_a_loop
async def test_a_call_that_is_never_answered_frees_the_lock(monkeypatch):
    async with running(Board()) as keeper:
        await join(keeper, Idle("a"))
        monkeypatch.setattr(members, "_LONGEST_CALL_SECONDS", 0.05)
        with pytest.raises(ApiError, match="did not answer"):
            await Operations(keeper).load_weights("/new", "1", "keep")


@in_a_loop
async def test_a_cancel_that_the_redis_library_swallows_still_counts():
    async def swallowing(*_):
        asyncio.current_task().cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(0)

    board = RedisBoard("redis://127.0.0.1:1", "toy", 60)
    board._sync = swallowing
    await asyncio.wait([syncing := asyncio.create_task(board.sync())])
    await board.close()
    assert syncing.cancelled()
