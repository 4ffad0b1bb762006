"""`Plan.start` gives a call's own outputs, whatever is queued after it."""

import numpy as np
import pytest

import ggpy as gg


@pytest.mark.parametrize("width", [3, 40_000])
def test_calls_that_are_started_keep_their_inputs_and_outputs(backend, width):
    x, total = gg.input("x", (gg.dim("rows", 4), width)), gg.state(np.zeros(width))
    added = total + x[0]
    plan = gg.compile([x * 2, added, x], backend, updates={total: added}, fallback=False)
    assert {span.backend for span in plan.steps} == {backend}
    given = [np.full((1 + at % 4, width), at, np.float32) for at in range(40)]
    started = [plan.start({"x": x}) for x in given]
    for at in (1, 39, *range(40)):
        doubled, summed, same = started[at]()
        np.testing.assert_array_equal(doubled, given[at] * 2)
        np.testing.assert_array_equal(same, given[at])
        np.testing.assert_array_equal(summed, np.full(width, at * (at + 1) / 2))
