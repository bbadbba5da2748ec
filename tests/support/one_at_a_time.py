"""A scheduler whose holds a test can foresee, to test all that lies around the real one."""

from unittest import mock

from gateway.scheduling.scheduler import Figures, Scheduler
from tests.support.memory_gateway import MemoryGateway


class OneAtATime(Scheduler):
    """Holds a request while every engine has one. `calls` has what it was told, in order."""

    def __init__(self, max_hold, **options):
        super().__init__(max_hold, **options)
        self.max_hold = max_hold
        self.calls = []
        self.tickets = []
        self.running = set()
        self.deadlines = {}

    @property
    def next_deadline(self):
        return next(iter(self.deadlines.values()), None)

    def place(self, ticket, engines, now, *, may_wait):
        self.calls.append(("place", may_wait))
        self.tickets.append(ticket)
        if may_wait and self.max_hold and (self.deadlines or not self._idle(engines)):
            self.deadlines[ticket] = now + self.max_hold
        else:
            self._run(ticket, engines)

    def release(self, engines, now, *, at_once=False):
        ticket = next(iter(self.deadlines))
        engines = [e for e in engines if ticket.request.adapter in (None, *e.adapters)]
        if engines and not (at_once or now >= self.next_deadline or self._idle(engines)):
            return None
        del self.deadlines[ticket]
        if engines:
            self._run(ticket, engines)
        return ticket

    def begin(self, ticket, now):
        self.calls.append(("begin",))

    def end(self, ticket, now, output_tokens, cached_tokens):
        self.calls.append(("end", output_tokens, cached_tokens))
        self.running.discard(ticket)
        self.deadlines.pop(ticket, None)

    def observe(self, engines, now):
        return

    def figures(self):
        return Figures(len(self.deadlines), 0, 0)

    def _idle(self, engines):
        busy = {ticket.engine for ticket in self.running}
        return [engine for engine in engines if engine not in busy]

    def _run(self, ticket, engines):
        ticket.engine = (self._idle(engines) or engines)[0]
        self.running.add(ticket)


def one_at_a_time(tokenizer, engines=1, **settings):
    """A `MemoryGateway` with that scheduler. Its `lines` are the request log's."""
    with mock.patch("gateway.server.hosting.Scheduler", OneAtATime):
        gateway = MemoryGateway(tokenizer, engines, **settings)
    gateway.lines = []
    gateway.parts.request_log.add = gateway.lines.append
    return gateway
