"""Which output a backend may write straight to the host."""

import numpy as np
import pytest

import ggpy as gg
from ggpy_numpy import NumpyBackend

X = np.arange(6, dtype=np.float32).reshape(2, 3)


class Direct(NumpyBackend):
    """It spoils the buffer, as one that never wrote there would leave it."""

    def __init__(self):
        super().__init__("direct")
        self.shapes = []

    def run_and_fetch(self, replay, buffer, tensor):
        result = super().run_and_fetch(replay, buffer, tensor)
        self.write(buffer, np.full(buffer.nbytes, 255, np.uint8))
        self.shapes.append(tensor.shape)
        return result


@pytest.mark.parametrize(
    ("outputs", "direct"),
    [
        (lambda x: [x * x], [(2, 3)]),
        (lambda x: [(x * x).reshape(6)], [(6,)]),
        (lambda x: [(y := x * x).sum(0), y], [(3,)]),
        (lambda x: [(y := x * x), y.reshape(6)], []),
        (lambda x: [x], []),
    ],
)
def test_it_is_one_that_the_last_span_computes_and_nothing_else_reads(outputs, direct):
    backend = Direct()
    plan = gg.compile(outputs(gg.input("x", X.shape)), backend)
    for results in (plan(x=X), plan.start({"x": X})()):
        for result, expected in zip(results, outputs(X), strict=True):
            np.testing.assert_array_equal(result, expected, strict=True)
    assert backend.shapes == direct


def test_a_table_that_keeps_some_rows_is_not_written_whole():
    backend, ids = Direct(), gg.const(np.zeros(1, np.int32))
    plan = gg.compile(gg.set_rows(gg.input("x", (2, 3)), gg.input("row", (1, 3)), ids), backend)
    assert plan(x=X, row=[[7, 8, 9]]).tolist() == [[7, 8, 9], [3, 4, 5]]
    assert not backend.shapes


def test_a_states_new_value_stays_on_its_device():
    backend, state = Direct(), gg.state(X)
    written = gg.set_rows(state, gg.input("row", (1, 3)), gg.const(np.zeros(1, np.int32)))
    plan = gg.compile(written, backend, updates={state: written})
    assert plan(row=[[7, 8, 9]]).tolist() == state.read().tolist() == [[7, 8, 9], [3, 4, 5]]
