"""Finding the processes that vLLM starts, and telling whether they have ended."""

import contextlib

import psutil


def named(server, word):
    """The server's processes that have `word` in their command line, which vLLM rewrites."""
    found = []
    for process in server.family():
        with contextlib.suppress(psutil.NoSuchProcess):
            if word in " ".join(process.cmdline()):
                found.append(process)
    return found


def are_gone(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                return False
    return True
