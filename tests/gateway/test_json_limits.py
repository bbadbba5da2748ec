import json
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from gateway import json_limits

TEXT = st.text('\\"[{,:a철\n', max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.just(0.5) | TEXT,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXT, inner, max_size=4),
)


def everything_in(value):
    inner = [*value, *value.values()] if isinstance(value, dict) else value
    children = inner if isinstance(inner, list) else []
    return [value, *(found for child in children for found in everything_in(child))]


@given(VALUES, st.integers(1, 9), st.sampled_from([None, 1]))
def test_values_are_counted_wherever_the_text_is_sliced(value, slice_bytes, indent):
    found = everything_in(value)
    with mock.patch.object(json_limits, "_SLICE_BYTES", slice_bytes):
        count = json_limits.count_values(json.dumps(value, indent=indent).encode())
    assert count.total == len(found) + found.count([]) + found.count({}) + 2 * found.count(0.5)
    assert count.compound == sum(isinstance(item, str | list | dict) for item in found)
