"""The W3C Trace Context headers, as a client sends them and as an engine gets them."""

from __future__ import annotations

import re
from typing import NamedTuple

MAX_TRACESTATE_LENGTH = 4096
"""W3C asks for 512. Many proxies refuse a header of over 8 KB, which would fail the request."""

_MAX_MEMBERS = 32
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_MEMBER = re.compile(r"([a-z0-9][a-z0-9_*/@-]{0,255})=(?:(?![,=])[ -~]){1,256}")


class TraceContext(NamedTuple):
    """What joins a request to the work that is done for it elsewhere."""

    traceparent: str | None = None
    tracestate: str | None = None

    @staticmethod
    def checked(traceparent: str | None, tracestate: str | None) -> TraceContext:
        """Leaves out a header that is not valid. A state means nothing without its parent."""
        if not (traceparent and _TRACEPARENT.fullmatch(traceparent)):
            return NO_TRACE
        return TraceContext(traceparent, _valid_state(tracestate) if tracestate else None)


NO_TRACE = TraceContext()


def _valid_state(text: str) -> str | None:
    if len(text) > MAX_TRACESTATE_LENGTH:
        return None
    members = [member for part in text.split(",") if (member := part.strip(" \t"))]
    if len(members) > _MAX_MEMBERS:
        return None
    keys = {found[1] for member in members if (found := _MEMBER.fullmatch(member))}
    return ",".join(members) if members and len(keys) == len(members) else None


def trace_headers(traceparent: str | None, tracestate: str | None) -> dict[str, str]:
    pairs = ("traceparent", traceparent), ("tracestate", tracestate)
    return {name: value for name, value in pairs if value}
