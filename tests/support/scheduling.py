"""The little that a scheduler needs of engines and requests."""

from gateway.engines.base import EngineRequest, Sampling
from gateway.scheduling.ticket import Ticket


class StatedEngine:
    """An engine that does nothing, and reports what a test says."""

    def __init__(self, name="engine", adapters=()):
        self.name, self.adapters = name, adapters
        self.load = 0
        self.report = None

    def cache_report(self):
        return self.report


def ticket_of(prompt, owner="", hint=None, **fields):
    request = EngineRequest(prompt=prompt, sampling=Sampling(max_tokens=1), **fields)
    return Ticket(request, owner, hint)


def ids(name, count):
    """Ids that no other name's have in common."""
    return list(range(name << 20, (name << 20) + count))
