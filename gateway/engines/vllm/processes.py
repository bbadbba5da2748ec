"""Keeps our signals from vLLM's processes, and keeps those processes from outliving us.

A terminal sends Ctrl-C to a whole process group, and a core that gets it aborts every stream that
we mean to drain. So each process that vLLM starts here takes a session of its own, which its
workers inherit.

Nothing would then end them if we were killed. So each session also has a shell that reads a pipe
whose other end only we hold. The kernel closes that end however we exit, and the shell then kills
its group. Unlike a thread in the core, it works while the core is hung.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import subprocess
from functools import cache
from multiprocessing.connection import Connection
from multiprocessing.context import SpawnProcess
from typing import Any

_KILL_GROUP_AT_EOF = "trap '' HUP INT TERM; read _; kill -s KILL 0"


def isolate_children() -> None:
    """Call before vLLM starts a process."""
    multiprocessing.get_context("spawn").Process = _IsolatedProcess  # type: ignore[misc]


def kill_children() -> None:
    """Kill them now, rather than a moment after we exit. One that is loading ignores SIGTERM."""
    for child in multiprocessing.active_children():
        if isinstance(child, _IsolatedProcess) and child.pid:
            with contextlib.suppress(ProcessLookupError):  # It has no group of its own yet.
                os.killpg(child.pid, signal.SIGKILL)
            child.kill()


@cache
def _lifeline() -> tuple[Connection[Any, Any], Connection[Any, Any]]:
    return multiprocessing.Pipe(duplex=False)


class _IsolatedProcess(SpawnProcess):
    """A spawned process that starts its own session, and the shell that will kill it."""

    def __reduce__(self) -> tuple[Any, ...]:
        # The child calls this function first, and only then unpickles its target, which takes
        # the many seconds of importing vLLM.
        return _start_session, (_lifeline()[0],), self.__dict__


def _start_session(lifeline: Connection[Any, Any]) -> SpawnProcess:
    os.setsid()
    with lifeline:
        subprocess.Popen(["/bin/sh", "-c", _KILL_GROUP_AT_EOF], stdin=lifeline.fileno())
    return SpawnProcess.__new__(SpawnProcess)
