"""One JSON line for each request, on standard output.

A thread writes them, so that a log reader that stalls costs lines and not streams. `logging` would
add a tenth to the cost of a short request.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections import deque
from typing import Any

import msgspec

from gateway.serving.json_text import on_one_line

_INTERVAL = 0.1
_MAX_WAITING = 20_000

_descriptor = 1


def reserve_standard_output() -> None:
    """From now on, what any library or child process prints goes to standard error."""
    global _descriptor
    # A standard stream that we were started without must not get a socket's number.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)
    _descriptor = os.dup(1)
    os.dup2(2, 1)


class RequestLog:
    """Queues log lines for the thread that writes them, and drops new ones while too many wait."""

    def __init__(self) -> None:
        self._lines: deque[dict[str, Any]] = deque()
        self._crowded_out = 0
        self._unwritten = 0
        """Only the thread adds to this."""
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="request-log", daemon=True)
        self._thread.start()

    @property
    def dropped(self) -> int:
        """How many lines are lost."""
        return self._crowded_out + self._unwritten

    def add(self, line: dict[str, Any]) -> None:
        if len(self._lines) < _MAX_WAITING:
            self._lines.append(line)
        else:
            self._crowded_out += 1

    def close(self) -> None:
        self._closing.set()
        self._thread.join(1)

    def _run(self) -> None:
        encode = msgspec.json.Encoder().encode_lines
        is_last = False
        while not is_last:
            is_last = self._closing.wait(_INTERVAL)
            data = on_one_line(encode([self._lines.popleft() for _ in range(len(self._lines))]))
            with contextlib.suppress(OSError):
                while data:
                    data = data[os.write(_descriptor, data) :]
            self._unwritten += data.count(b"\n")
