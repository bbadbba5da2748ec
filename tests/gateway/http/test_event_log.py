from hypothesis import given
from hypothesis import strategies as st

from gateway.http.sinks.event_log import EventLog


@given(st.lists(st.binary(min_size=1, max_size=20) | st.integers(1, 80)), st.integers(1, 80))
def test_it_agrees_with_a_list(steps, piece):
    log, events = EventLog(), []
    size = log.size
    for step in steps:
        if isinstance(step, bytes):
            events.append(step)
            log.add(step)
            size += len(events[-1]) + 8
        else:
            freed = log.drop_oldest(step)
            size -= freed
            assert freed >= step or log.count - log.dropped <= 1
        assert (log.size, log.count) == (size, len(events))
        assert log.dropped < log.count or not events
        for after in range(log.dropped, log.count):
            data, last = log.read(after, piece)
            assert last > after and data == b"".join(events[after:last])
            assert len(data) <= piece or last == after + 1
