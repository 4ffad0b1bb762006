"""Sorts, running sums and triangular solves whose shapes hold dims."""

import numpy as np
import pytest

import ggpy as gg
from tests.graphs import compile_on
from tests.measures import nmse


def plan_of(backend, outputs):
    plan = compile_on(backend, outputs)
    assert not plan.has_fixed_shapes
    return plan


@pytest.mark.parametrize(
    ("width", "widths"),
    [(37, [37]), (gg.dim("width", 5000, least=4), [4, 33, 512, 513, 2048, 2049, 4097, 5000])],
)
def test_rows_of_any_number_and_width_are_sorted_and_summed(tuned_backend, width, widths):
    x, rng = gg.input("x", (gg.dim("rows", 3), width)), np.random.default_rng(0)
    plan = plan_of(tuned_backend, [gg.argsort(x), gg.top_k(x, 4), gg.cumsum(x)])
    assert sorted(step.ops for step in plan.steps) == [["ARGSORT"], ["CUMSUM"], ["TOP_K"]]
    for at, size in enumerate(widths * 2 if len(widths) == 1 else widths):
        values = rng.integers(-900, 900, (1 + at % 3, size)).astype(np.float32)
        order, best, sums = plan(x=values)
        assert np.array_equal(order, values.argsort(kind="stable"))
        assert np.array_equal(best, (-values).argsort(kind="stable")[:, :4])
        assert np.array_equal(sums, values.cumsum(-1))


def test_systems_of_any_number_and_size_are_solved(tuned_backend):
    batch, size, rng = gg.dim("batch", 3), gg.dim("size", 20), np.random.default_rng(0)
    a, b = gg.input("a", (batch, size, size)), gg.input("b", (batch, size, gg.dim("sides", 150)))
    plan = plan_of(tuned_backend, gg.solve_tri(a, b))
    for count, rows, sides in [(1, 1, 1), (3, 20, 150), (2, 7, 64), (2, 5, 19)]:
        lower = np.tril(rng.random((count, rows, rows), np.float32)) + 4 * np.eye(rows)
        right = rng.standard_normal((count, rows, sides), np.float32)
        assert nmse(plan(a=lower, b=right), np.linalg.solve(lower, right)) < 1e-12
