"""Standbys that are dear take a bounded share of the time."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ipytriage.kernel.pace import Pace

pytestmark = pytest.mark.quick


@settings(derandomize=True, max_examples=50)
@given(st.floats(0.3, 30), st.lists(st.floats(0, 100), min_size=1, max_size=200))
def test_a_tenth_of_the_cells_time(cost, cells):
    pace, now, spent = Pace(), 1e9, 0.0
    pace.spend(now - cost, now)
    for seconds in cells:
        now += seconds
        if not pace.wait(now):
            pace.spend(now, now + cost)
            now, spent = now + cost, spent + cost
    assert not pace.is_cheap
    assert spent <= sum(cells) / 10 + 1.001
    assert spent > 0 or sum(cells) <= 10.001 * cost


def test_one_slow_moment_does_not_make_them_dear():
    pace = Pace()
    for began, cost in enumerate([0.02, 0.9]):
        pace.spend(began, began + cost)
    assert pace.is_cheap
