"""The arithmetic for lists that lie end to end."""

import struct

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tfloop.data.records import ragged


@given(st.lists(st.tuples(st.integers(-99, 99), st.integers(0, 5)), min_size=1), st.integers(1, 4))
def test_ranges_are_pythons_ranges_end_to_end(runs, step):
    starts, counts = np.array(runs).T
    expected = [n for start, count in runs for n in range(start, start + step * count, step)]
    assert ragged.ranges(starts, counts, step).tolist() == expected


def test_a_value_can_begin_at_any_byte():
    data = bytes(range(9))
    expected = [struct.unpack_from("<I", data, start)[0] for start in range(6)]
    assert ragged.value_at_each_byte(data, np.dtype("<u4")).tolist() == expected
