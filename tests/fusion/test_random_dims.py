"""Random chains of views, joins, reductions and matmuls over dims, against NumPy."""

import random

import numpy as np
import pytest

import ggpy as gg

A, B = gg.dim("a", 70), gg.dim("b", 6)
SLICES = [np.s_[1:], np.s_[:-1], np.s_[::2], np.s_[::-1], np.s_[-3:], np.s_[:2], np.s_[2::3], -1, 0]


def step(rng, ndim):
    """A function of a tensor or an array of so many axes."""
    axis, order, part = rng.randrange(ndim), rng.sample(range(ndim), ndim), rng.choice(SLICES)
    before = (slice(None),) * axis

    def join(a, b):
        return gg.concat(a, b, axis) if isinstance(a, gg.Tensor) else np.concatenate([a, b], axis)

    def total(x):
        return gg.sum_rows(x) if isinstance(x, gg.Tensor) else x.sum(-1, keepdims=True)

    def merged(x):
        at = min(axis, ndim - 2)
        return x.reshape(*x.shape[:at], x.shape[at] * x.shape[at + 1], *x.shape[at + 2 :])

    steps = [
        lambda x: x.transpose(order),
        lambda x: x[*before, part, ...] if isinstance(part, slice) or ndim > 1 else x,
        lambda x: join(x, x[*before, 1:] * 2),
        lambda x: x * 0.5 + x[*before, ::-1],
        lambda x: x - total(x) / 64,
        lambda x: x[*before, None] + 1 if ndim < 4 else x,
    ]
    if ndim > 1:
        steps += [merged, lambda x: x @ x.mT / 64]
    return rng.choice(steps)


@pytest.mark.parametrize("seed", range(12))
def test_a_random_graph_is_right_at_every_size(seed):
    rng, values = random.Random(seed), np.random.default_rng(seed)
    shape = rng.sample([A, B, rng.choice([1, 3, 32])], 3)
    x, steps = gg.input("x", shape), []
    while len(steps) < 6:
        change = step(rng, x.ndim)
        try:
            changed = change(x)
        except gg.ShapeError:  # it is too large, or would need a dim to divide evenly
            continue
        if changed.size and changed.held_bytes < 1 << 21:
            x, steps = changed, [*steps, change]
    plan = gg.compile(x + 1, "cpu", precision="exact", fallback=False)
    assert not plan.has_fixed_shapes
    for a, b in [(33, 2), (1, 1), (70, 6), (2, 5), (3, 1), (64, 3)]:
        given = expected = values.standard_normal([{A: a, B: b}.get(size, size) for size in shape])
        try:
            for change in steps:
                expected = change(expected)
        except IndexError:
            with pytest.raises(gg.ShapeError):
                plan(x=given)
        else:
            bound = 1e-5 * np.abs(expected).max(initial=1)
            np.testing.assert_allclose(plan(x=given), expected + 1, atol=bound)
