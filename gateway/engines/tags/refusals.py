"""Says why vLLM refused a structural tag.

When xgrammar refuses one, vLLM tries llguidance, which reads only an older form of tag. The client
gets only that second error, which names the missing key `triggers`.
"""

from __future__ import annotations

import re

from gateway.engines.base import Grammar

_MISLEADING = "Invalid grammar specification: 'triggers'"
_OTHER_LIBRARY = "does not support structural_tag"
_LOG_PREFIX = re.compile(r"\[[\d:]+\] \S+: ")
_REFUSED = "The engine cannot enforce the grammar for this request's tools or answer."
_NEEDS_XGRAMMAR = "vLLM's structured-output backend must be auto or xgrammar."


def explained(message: str, grammar: Grammar | None) -> str:
    """An engine's refusal. A stock server does not tell which of two causes it had."""
    if not grammar or "structural_tag" not in grammar:
        return message
    if _OTHER_LIBRARY in message:
        return f"{_REFUSED} {_NEEDS_XGRAMMAR}"
    if _MISLEADING in message:
        return (
            f"{_REFUSED} Look in its schemas for a pattern, a reference or a bound that xgrammar "
            f"cannot read. If there is none: {_NEEDS_XGRAMMAR}"
        )
    return message


def with_first_cause(error: BaseException) -> str:
    """The message for an error of vLLM in this process, where xgrammar's own is still attached."""
    if _MISLEADING not in str(error) and "Invalid structural tag" not in str(error):
        return str(error)
    first = error
    while first.__context__ is not None:
        first = first.__context__
    if isinstance(first, KeyError):
        return f"{_REFUSED} {_NEEDS_XGRAMMAR}"
    return f"{_REFUSED} {_LOG_PREFIX.sub('', str(first)).strip()[:300]}"
