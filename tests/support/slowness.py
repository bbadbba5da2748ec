"""How slow this machine is, for the few tests that bound the CPU time of one pass of the loop."""

import time
from functools import cache

_USUAL_SECONDS = 0.018


@cache
def slowness():
    """At least 1. The faults that those tests guard against took many times their bounds."""
    start = time.thread_time()
    sum(range(1_000_000))
    return max(1, (time.thread_time() - start) / _USUAL_SECONDS)
