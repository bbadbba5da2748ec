"""What a request asks of generation, in no protocol's terms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import msgspec

from gateway.engines.base import Grammar
from gateway.errors import BadRequestError
from gateway.generation.truncation import Truncation
from gateway.tracing.context import NO_TRACE, TraceContext
from schemas.limits import MAX_SCHEMA_BYTES

ANY_JSON_OBJECT: Grammar = {"json_object": True}


class StopWatcher(Protocol):
    """Says when an output has reached a stop string. A `detok.Stream` is one, and gives text."""

    @property
    def stopped(self) -> str | None: ...

    def push(self, token_id: int) -> str: ...

    def flush(self) -> str: ...


class GenerationOptions(msgspec.Struct, kw_only=True, gc=False):
    """How to sample, when to stop and what to report, as a protocol's decoder gives it.

    The decoder has checked each value by itself. The planner checks them against the model.
    """

    model: str | None = None
    n: int = 1
    max_tokens: int | None = None
    """0 only scores the prompt. None takes the model's default."""
    min_tokens: int = 0
    sampler: dict[str, float] = {}
    """Those of `CONFIGURABLE` that the request sets. The model's config gives the others."""
    seed: int | None = None
    logit_bias: dict[int, float] = {}
    allowed_token_ids: list[int] | None = None
    grammar: Grammar | None = None
    truncation: Truncation | None = None

    stop: list[str] = []
    include_stop: bool = False
    """The text keeps the stop string that ended it, or the stop id's text."""
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    more_eos_ids: frozenset[int] = frozenset()
    """Ids that end this output as the model's EOS does, such as a chat's end of turn."""

    wants_text: bool = True
    skip_special_tokens: bool = True
    make_stop_watcher: Callable[[], StopWatcher] | None = None
    """For a reply that is parsed: each choice gets one, which finds `stop` in place of its text."""
    logprobs: int | None = None
    """Give the logprob of each sampled id, and of this many of the likeliest."""
    prompt_logprobs: int | None = None
    wants_masks: bool = False
    """Give each id's sampling mask, if the engine tells them."""
    experts_start: int | None = None
    """Give the routed experts from this id of the prompt on, if the engine tells them."""
    is_sample: bool = False
    """It is kept for training. So it has masks and all experts, whatever the client asks."""

    resume_from: Sequence[int] = ()
    """Output ids that the client already has."""
    cache_salt: str | None = None
    priority: int = 0
    trace_context: TraceContext = NO_TRACE
    client_id: str | None = None
    cache_key: str | None = None
    """What the client calls requests that share a prefix. It may be of any length."""
    hint: str | None = None
    """Names the run for the scheduler. It is short, and no other API key has the same."""


def schema_grammar(schema: dict[str, Any], param: str) -> Grammar:
    """`param` names the request's field in an error."""
    text = msgspec.json.encode(schema)
    if len(text) > MAX_SCHEMA_BYTES:
        raise BadRequestError(f"The JSON schema is over {MAX_SCHEMA_BYTES} bytes.", param)
    return {"json": text.decode()}
