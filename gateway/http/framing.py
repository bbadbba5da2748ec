"""Cuts a connection's input into pieces that are safe to give to the HTTP parser. No I/O.

The parser takes whatever it is given in one call, and has no limits. So no piece runs past the end
of a request, none is costly to parse, and the bytes that are not body are counted here.
"""

from __future__ import annotations

from gateway.errors import ApiError

MAX_HEAD_BYTES = 64 << 10
MAX_HEADERS = 256

_BLANK_LINE = b"\r\n\r\n"
_CHUNKED_PIECE = 1024  # As one-byte chunks, this costs about as much to parse as a short request.
_FRAMING_PER_BODY_BYTE = 8


class RequestFraming:
    """Tracks how much of one request has come, and cuts the next piece of it.

    A head and a chunked body both end with a blank line, so a piece ends at the first of those.
    """

    __slots__ = ("_allowance", "_body_left", "_tail", "in_body")

    def __init__(self) -> None:
        self.in_body = False
        self._allowance = MAX_HEAD_BYTES
        """How many more bytes may come that are not body."""
        self._body_left = 0
        """Of a body with a Content-Length."""
        self._tail = b""

    @property
    def head_bytes(self) -> int:
        """What has come of an unfinished head, or of trailers."""
        return MAX_HEAD_BYTES - min(self._allowance, MAX_HEAD_BYTES)

    def next_piece(self, waiting: bytearray) -> bytearray:
        """The start of `waiting`. Raises if the request is over its limits."""
        if self._body_left:
            piece = waiting[: self._body_left]
            self._body_left -= len(piece)
            return piece
        self._allowance = min(self._allowance, MAX_HEAD_BYTES)
        if self._allowance <= 0:
            what = "chunk extensions and trailers" if self.in_body else "URL and headers"
            raise too_large(f"The request's {what} are over {MAX_HEAD_BYTES} bytes.")
        size = min(self._allowance, _CHUNKED_PIECE) if self.in_body else self._allowance
        if self._tail and (at := (self._tail + waiting[:3]).find(_BLANK_LINE)) >= 0:
            size = min(size, at + len(_BLANK_LINE) - len(self._tail))
        elif (at := waiting.find(_BLANK_LINE, 0, size)) >= 0:
            size = at + len(_BLANK_LINE)
        piece = waiting[:size]
        self._tail = (self._tail + piece[-3:])[-3:]
        self._allowance -= len(piece)
        return piece

    def begin_body(self, length: int) -> None:
        """`length` is 0 for a chunked body."""
        self.in_body, self._body_left, self._allowance = True, length, MAX_HEAD_BYTES

    def count_body(self, size: int) -> None:
        """Each byte of a chunked body pays for itself and for some framing."""
        self._allowance += size * (1 + _FRAMING_PER_BODY_BYTE)


def too_large(message: str) -> ApiError:
    return ApiError(400, "headers_too_large", message)
