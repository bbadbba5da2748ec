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
    """Queues log lines for the thread that writes them, and drops the oldest if too many wait."""

    def __init__(self) -> None:
        self._lines: deque[dict[str, Any]] = deque(maxlen=_MAX_WAITING)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="request-log", daemon=True)
        self._thread.start()

    def add(self, line: dict[str, Any]) -> None:
        self._lines.append(line)

    def close(self) -> None:
        self._closing.set()
        self._thread.join(1)

    def _run(self) -> None:
        encode = msgspec.json.Encoder().encode_lines
        is_last = False
        while not is_last:
            is_last = self._closing.wait(_INTERVAL)
            data = encode([self._lines.popleft() for _ in range(len(self._lines))])
            with contextlib.suppress(OSError):
                while data:
                    data = data[os.write(_descriptor, data) :]
