"""Lets a forked server's spawned processes skip importing their libraries too.

vLLM spawns a process for each core, which then imports torch and transformers for 15 s. Here it
comes from multiprocessing's fork server instead, and that is forked from a process that has them.
Such a core is not the gateway's own child, so tests of signals and exits must not use this.
"""

import os
from multiprocessing import forkserver, resource_tracker, spawn, util
from multiprocessing.context import ForkServerProcess, SpawnProcess

SWITCH = "STANDIN_WARM_SPAWNING"
_spawn = util.spawnv_passfds


def start():
    """Call before the server has any thread."""
    describe, prepare = spawn.get_preparation_data, spawn.prepare

    def prepare_with_environment(data):  # vLLM tells each process its rank there.
        os.environ.update(data["environment"])
        prepare(data)

    spawn.get_preparation_data = lambda name: describe(name) | {"environment": dict(os.environ)}
    spawn.prepare = prepare_with_environment
    SpawnProcess._Popen = staticmethod(ForkServerProcess._Popen)
    resource_tracker.ensure_running()
    util.spawnv_passfds = _fork_and_run
    forkserver.ensure_running()


def _fork_and_run(python, arguments, descriptors):
    """In place of starting `python -c CODE`. It ends with the server's process group."""
    util.spawnv_passfds = _spawn
    if pid := os.fork():
        return pid
    try:
        forkserver._forkserver.ensure_running = lambda: None  # A core's workers come from here too.
        exec(arguments[arguments.index("-c") + 1], {})
    finally:
        os._exit(0)
