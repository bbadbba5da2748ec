"""Starts servers by forking them from a parent process that has their libraries loaded.

Importing those is most of what a start costs: 3 s for a gateway, and 15 s for each process of vLLM.
A forked server is still a process of its own, with real sockets and signals. It runs its module as
`python -m` does, and exits as Python does.
"""

import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
from functools import cache
from pathlib import Path

from harness import preload, warm_spawning


class Forked:
    """`python -m COMMAND` in a session of its own, with the methods of `Popen` that tests use.

    `libraries` names what `harness.preload` loads for it.
    """

    def __init__(self, libraries, command, env, log):
        self._command, self._exit_code = command, None
        ours, theirs = socket.socketpair()
        with ours, theirs:
            socket.send_fds(_parent(libraries)[1], [b"."], [theirs.fileno(), log.fileno()])
            self._news = ours.makefile("rb", buffering=0)
            ours.sendall(json.dumps([command, env, str(Path.cwd())]).encode() + b"\n")
        self.pid = int(self._news.readline())

    def poll(self, timeout=0):
        if self._exit_code is None:
            watcher = select.poll()
            watcher.register(self._news, select.POLLIN)
            if watcher.poll(None if timeout is None else timeout * 1000):
                with self._news:
                    self._exit_code = int(self._news.readline())
        return self._exit_code

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self._command, timeout)
        return self._exit_code

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


@cache
def _parent(libraries):
    """The process, and the socket that is its standard input. It ends when we do."""
    ours, theirs = socket.socketpair()
    with theirs:
        command, root = [sys.executable, "-m", __name__, libraries], Path(__file__).parents[1]
        return subprocess.Popen(command, stdin=theirs, cwd=root, start_new_session=True), ours


def _fork_for_each_request():
    """Returns only in a child, with the two descriptors that came with its request."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps them.
    with socket.socket(fileno=os.dup(0)) as requests:
        while descriptors := socket.recv_fds(requests, 1, 2)[1]:
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return descriptors
            for descriptor in descriptors:
                os.close(descriptor)
    os._exit(0)


def _start_server(caller, log):
    """Forks again. The server tells the caller its pid, and this process tells how it ended."""
    with open(caller, "rb") as request, open(os.devnull) as nothing:
        command, env, folder = json.loads(request.readline())
        if pid := os.fork():
            try:
                os.write(caller, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            finally:
                os._exit(0)
        os.setsid()
        for number, descriptor in enumerate((nothing.fileno(), log, log)):
            os.dup2(descriptor, number)
        os.close(log)
        os.write(caller, b"%d\n" % os.getpid())
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    if warm_spawning.SWITCH in env:
        warm_spawning.start()
    sys.argv = command
    runpy.run_module(command[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    preload.load(sys.argv[1])
    _start_server(*_fork_for_each_request())
