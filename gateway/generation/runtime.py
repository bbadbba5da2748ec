"""What every generation of one model runs on."""

from __future__ import annotations

from dataclasses import dataclass

from detok import Tokenizer
from gateway.generation.admission import Admission
from gateway.generation.counters import Counters, Latencies
from gateway.generation.dispatcher import Dispatcher
from gateway.scheduling.pool import Pool


@dataclass(frozen=True, slots=True, kw_only=True)
class Runtime:
    """The parts and limits that a generation needs.

    The tokenizer, the pool, its dispatcher and the latencies are the model's own. All models share
    the rest.
    """

    tokenizer: Tokenizer
    pool: Pool
    dispatcher: Dispatcher
    admission: Admission
    counters: Counters
    latencies: Latencies
    max_moves: int
    """How many engine failures one stream may outlive."""
    stall_timeout: float
    """Seconds of silence after which a stream that has started is moved, if it can be."""
