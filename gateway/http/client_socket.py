"""A client's socket, whatever is spoken on it: how much is read, what is delivered, how it ends.

It stands between the event loop's transport and one of uvicorn's handlers, and looks to each like
the other. Input waits here as plain bytes, and the handler takes it a small piece at a time.
"""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import socket
import struct
import sys
import termios
from collections.abc import Callable
from time import monotonic
from typing import Any, Protocol

from gateway.http.step_queue import charge, queue_step, run_step

_MAX_WAITING_BYTES = 256 << 10
_SECONDS_A_READ = 2e-4
_LINGER_SECONDS = 2
_STUCK_SECONDS = 2
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class SocketHandler(Protocol):
    """What parses a socket's input and answers it: HTTP, or a WebSocket after an upgrade."""

    @property
    def is_serving(self) -> bool:
        """Whether a whole request has come, and its reply has not ended."""

    @property
    def is_replying(self) -> bool:
        """Whether a reply has started and not ended."""

    @property
    def held_bytes(self) -> int:
        """Input that it has taken and no route has read."""

    def take(self, waiting: bytearray) -> int:
        """Parse a piece from the start of `waiting` and return its size, or 0 to take none yet."""

    def tick(self, seconds: float) -> None: ...

    def on_closing(self) -> None:
        """Nothing more can be written. `connection_lost` follows."""

    def connection_lost(self, exc: Exception | None) -> None: ...

    def pause_writing(self) -> None: ...

    def resume_writing(self) -> None: ...

    def shutdown(self) -> None: ...


class ClientSocket(asyncio.Protocol):
    """Bounds a client's unparsed input, and closes so that a whole reply arrives whole."""

    def __init__(
        self,
        transport: asyncio.Transport,
        handler: SocketHandler,
        on_lost: Callable[[ClientSocket], None],
    ) -> None:
        self.handler = handler
        self.is_trusted = False
        """A request on it has shown a key, or has called the API where none is asked for."""
        self.used_at = monotonic()
        self.get_extra_info = transport.get_extra_info
        self._transport = transport
        self._socket = transport.get_extra_info("socket")
        """Its number is -1 once it is closed."""
        self._on_lost = on_lost
        self._waiting = bytearray()
        self._has_turn = False
        self._is_paused = False
        self._discards = False
        self._waits_to_discard = False
        self._is_closing = False
        self._has_reported_loss = False
        self._undelivered = 0
        self._stuck_for = self._lingered_for = self._quiet_for = 0.0
        transport.set_protocol(self)

    # Reading

    def data_received(self, data: bytes) -> None:
        if self._discards:
            self._quiet_for = 0
            self._discard_in_turn()
            return
        self._waiting += data
        if not self._has_turn:
            self._has_turn = True
            run_step(self._use_turn)
        self._update_reading()

    def feed_soon(self) -> None:
        """Offer the waiting input to the handler again."""
        if self._waiting and not self._has_turn:
            self._has_turn = True
            queue_step(self._use_turn)

    def discard_input(self) -> None:
        """Throw away all input from now on. Only by reading on can we see the client leave."""
        self._discards = True
        self._waiting = bytearray()
        if not self._transport.is_reading():
            self._discard_in_turn()

    @property
    def is_backed_up(self) -> bool:
        """Whether we have stopped reading."""
        return not self._discards and (self._is_paused or len(self._waiting) > _MAX_WAITING_BYTES)

    def pause_reading(self) -> None:
        self._is_paused = True
        self._update_reading()

    def resume_reading(self) -> None:
        self._is_paused = False
        self._update_reading()
        self.feed_soon()

    def _use_turn(self) -> None:
        self._has_turn = False
        if self._feed() and self._feed():  # Two pieces are a request's head and its body.
            self.feed_soon()
        self._update_reading()

    def _feed(self) -> bool:
        """Whether the handler took a piece, and more input waits."""
        if not self._waiting or self._is_paused or self._transport.is_closing():
            return False
        size = self.handler.take(self._waiting)
        del self._waiting[:size]
        return bool(size and self._waiting)

    def _discard_in_turn(self) -> None:
        """Left to itself, the loop reads megabytes from each such socket in every pass."""
        if not self._waits_to_discard:
            self._waits_to_discard = True
            self._update_reading()
            queue_step(self._discard_more)

    def _discard_more(self) -> None:
        self._waits_to_discard = False
        self._update_reading()
        charge(_SECONDS_A_READ)

    def _update_reading(self) -> None:
        """Pause or resume reading from the kernel, to suit what waits here."""
        if self._transport.is_closing():
            return
        if self.is_backed_up or self._waits_to_discard:
            self._transport.pause_reading()
        else:
            self._transport.resume_reading()

    # Writing

    def write(self, data: bytes) -> None:
        if not self.is_closing():
            self._transport.write(data)

    def get_write_buffer_size(self) -> int:
        return self._transport.get_write_buffer_size()

    def pause_writing(self) -> None:
        self.handler.pause_writing()

    def resume_writing(self) -> None:
        self._stuck_for = 0
        self.handler.resume_writing()
        self.feed_soon()

    def set_protocol(self, handler: Any) -> None:
        self.handler = handler

    @property
    def held_bytes(self) -> int:
        """Of the process's memory, in both directions."""
        return len(self._waiting) + self.handler.held_bytes + self.get_write_buffer_size()

    @property
    def is_stuck(self) -> bool:
        """Whether the client has read nothing of what waits for it, for some seconds."""
        return self._stuck_for > _STUCK_SECONDS

    def count_undelivered(self) -> int:
        """Bytes written that the client's machine has not acknowledged."""
        in_kernel = 0
        if sys.platform == "linux" and self._socket.fileno() >= 0:
            answer = fcntl.ioctl(self._socket.fileno(), termios.TIOCOUTQ, bytes(4))
            (in_kernel,) = struct.unpack("i", answer)
        return self.get_write_buffer_size() + in_kernel

    # Ending

    def is_closing(self) -> bool:
        return self._is_closing or self._transport.is_closing()

    def close(self) -> None:
        """Close once all is delivered. Closing with input unread would reset the connection."""
        if self.is_closing():
            return
        if self.handler.is_replying:
            self.abort()
        else:
            self._stop()
            self._transport.write_eof()

    def close_now(self) -> None:
        """Give the file descriptor back. What the kernel has taken may still be delivered."""
        if self.handler.is_replying or self.get_write_buffer_size():
            self.abort()
        else:
            self._stop()
            self._transport.close()

    def abort(self) -> None:
        """Reset the connection, so that not even a reply with no framing can pass for whole."""
        if self._socket.fileno() >= 0:
            with contextlib.suppress(OSError):  # Some systems refuse once the client has reset it.
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self._stop()
        self._transport.abort()

    def eof_received(self) -> None:
        if self.handler.is_replying:
            self.abort()
        else:
            self._stop()

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_lost(self)
        self._is_closing = True
        self._waiting = bytearray()
        self.handler.on_closing()
        self._report_loss()

    def tick(self, seconds: float, request_timeout: float, reader_timeout: float) -> None:
        """Count `seconds` more against a client that is slow to read, to send or to leave."""
        is_behind = self._is_closing or self.get_write_buffer_size()
        before, self._undelivered = self._undelivered, self.count_undelivered() if is_behind else 0
        self._stuck_for = self._stuck_for + seconds if 0 < before <= self._undelivered else 0
        if self._stuck_for > reader_timeout or (self._waiting and self._was_reset()):
            self.abort()
        elif not self._is_closing:
            self.handler.tick(seconds)
        elif not self._undelivered:  # A client may send all of a refused body before it reads.
            self._lingered_for += seconds
            self._quiet_for += seconds
            if self._quiet_for > _LINGER_SECONDS or self._lingered_for > request_timeout:
                self.close_now()

    def _was_reset(self) -> bool:
        """Reading would show this only after all the input that came before it."""
        return bool(self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))

    def _stop(self) -> None:
        if not self._is_closing:
            self._is_closing = True
            self.discard_input()
            self.handler.on_closing()
            asyncio.get_running_loop().call_soon(self._report_loss)

    def _report_loss(self) -> None:
        if not self._has_reported_loss:
            self._has_reported_loss = True
            self.handler.connection_lost(None)
