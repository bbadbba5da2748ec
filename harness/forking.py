"""Starts gateways by forking them from one process that has their libraries loaded.

Importing those is most of what a gateway's start costs. A forked gateway is still a process of
its own, with real sockets and signals, and it runs `gateway.cli.main`. It cannot run a model.
"""

import multiprocessing
import os
import subprocess
import sys

_context = multiprocessing.get_context("forkserver")
# Each child runs the parent's main script again, and that imports pytest.
_context.set_forkserver_preload(["harness.preload", "pytest"])


class ForkedGateway:
    """`tokenwire ARGUMENTS` in a session of its own, with the methods of `Popen` that tests use."""

    def __init__(self, arguments, env, log_path):
        self._child = _context.Process(target=_run, args=(arguments, env, log_path), daemon=True)
        self._child.start()
        self.pid = self._child.pid

    def poll(self):
        return self._child.exitcode

    def wait(self, timeout=None):
        self._child.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("tokenwire", timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


def _run(arguments, env, log_path):
    os.setsid()
    with open(log_path, "ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = ["tokenwire", *arguments]

    from gateway.cli import main

    main()
