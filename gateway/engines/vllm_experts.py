"""Reads `routed_experts` in a stock vLLM's reply: one base64 string, which may be over 100 MB."""

from __future__ import annotations

import logging
import re
from binascii import a2b_base64

from gateway.engines.base import Delta, Engine
from gateway.engines.experts import ExpertRows, read_npy_header

log = logging.getLogger(__name__)

_KEY = b'"routed_experts"'
_OPENING = re.compile(_KEY + rb'\s*:\s*"')


class ExpertsReader:
    """Takes the string out of a reply as it arrives, and delivers its rows in deltas of their own.

    What is not an array of experts is left out, as the reply's ids are of use without it.
    """

    __slots__ = ("_data", "_engine", "_kind", "_request_id")

    def __init__(self, engine: Engine, request_id: str | None) -> None:
        """With no `request_id`, the rows are only taken out."""
        self._engine = engine
        self._request_id = request_id
        self._kind: ExpertRows | None = None
        self._data = b""
        """The start of the header, or of a row."""

    def cut_from(self, json: bytearray) -> None:
        """Shorten the string in the start of a reply. What is left of it is for `feed`."""
        if (key := json.find(_KEY)) >= 0 and (opening := _OPENING.match(json, key)):
            start = opening.end()
            end = len(json) if (quote := json.find(b'"', start)) < 0 else quote
            end -= (end - start) % 4
            self.feed(json[start:end])
            del json[start:end]

    def feed(self, base64: object) -> None:
        """A server of a trainer's own may have another type than a string here."""
        self._engine.gives_experts = True
        if self._request_id is None:
            return
        try:
            if not isinstance(base64, str | bytearray):
                raise ValueError("They are not a string.")
            rows = self._whole_rows(self._data + a2b_base64(base64, strict_mode=True))
        except ValueError as error:
            log.warning("Cannot read the routed experts of %s: %.200s", self._engine.name, error)
            self._request_id = None
            return
        if rows is not None:
            self._engine._deliver((Delta(self._request_id, [], routed_experts=rows),))

    def _whole_rows(self, data: bytes) -> ExpertRows | None:
        start = 0
        if self._kind is None:
            if (header := read_npy_header(data)) is None:
                self._data = data
                return None
            self._kind, start = header
        end = len(data) - (len(data) - start) % self._kind.row_bytes
        self._data = data[end:]
        return self._kind.with_data(data[start:end])
