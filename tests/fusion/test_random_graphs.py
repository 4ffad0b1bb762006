"""Fused equals unfused, and both equal NumPy, on graphs that nobody designed."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import ggpy as gg
import ggpy_patterns
from tests import graphs
from tests.graphs import Inputs, compile_on

SHAPES = [(8, 8), (2, 4, 8), (2, 32), (8,), (8, 1)]


class RandomGraph:
    """Pairs of a tensor and its float64 value. Later ops prefer recent pairs, but share any."""

    def __init__(self, seed, length):
        self.inputs = Inputs(seed)
        self.rng = self.inputs.rng
        self.pairs = [self.inputs(*shape) for shape in SHAPES]
        start = self.rng.standard_normal((8, 8)).astype(np.float32)
        self.state, self.start = gg.state(start), start
        self.pairs.append((self.state, start.astype(np.float64)))
        moves = [self.unary, self.binary, self.binary, self.row, self.view, self.named]
        moves += [self.matmul, self.gather, self.scatter]
        for _ in range(length):
            self.pairs.append(self.choice(moves)())
        self.outputs = [self.pairs[-1], *(self.pick() for _ in range(self.rng.integers(1, 4)))]
        self.update = self.full((8, 8))

    def choice(self, options):
        return options[self.rng.integers(len(options))]

    def pick(self):
        return self.choice(self.pairs[-4:] if self.rng.random() < 0.7 else self.pairs)

    def full(self, shape=None):
        """A pair of 64 values, in the given shape."""
        x, xs = self.pick()
        if x.size != 64:
            x, xs = self.pairs[0][0] + x.reshape(-1)[:1], self.pairs[0][1] + xs.reshape(-1)[:1]
        shape = shape or self.choice(SHAPES[:3])
        return x.reshape(shape), xs.reshape(shape)

    def operand(self, shape):
        x, xs = self.pick()
        fits = x.ndim <= len(shape) and all(a in (1, b) for a, b in zip(x.shape[::-1], shape[::-1]))
        return (x, xs) if fits else self.full(shape)

    def unary(self):
        x, xs = self.pick()
        return self.choice([(gg.tanh(x), np.tanh(xs)), (-x, -xs), (x * 0.5, xs * 0.5)])

    def binary(self):
        x, xs = self.full()
        y, ys = self.operand(x.shape)
        return self.choice([(x + y, xs + ys), (y - x, ys - xs), (x * gg.tanh(y), xs * np.tanh(ys))])

    def row(self):
        x, xs = self.full()
        return self.choice(
            [
                (gg.norm(x, 0.5), graphs.norm(xs, 0.5)),
                (gg.rms_norm(x, 0.25), graphs.rms_norm(xs, 0.25)),
                (gg.sum_rows(x) * 0.25, xs.sum(-1, keepdims=True) * 0.25),
            ]
        )

    def view(self):
        x, xs = self.full((8, 8))
        index = self.choice([np.s_[::-1], np.s_[:, ::-1], np.s_[3], np.s_[:, 2:3], ...])
        return (x.T, xs.T) if index is ... else (x[index], xs[index])

    def named(self):
        x, xs = self.full()
        (y, ys), (z, zs) = self.operand(x.shape), self.operand(x.shape)
        z, zs = gg.tanh(z), np.tanh(zs)
        return self.choice(
            [
                (ggpy_patterns.lerp(x, y, z), xs + (ys - xs) * zs),
                (ggpy_patterns.add_mul(x, y, z), (xs + ys) * zs),
                (ggpy_patterns.norm_mul_add(x, z, y, eps=0.5), graphs.norm(xs, 0.5) * zs + ys),
            ]
        )

    def matmul(self):
        x, xs = self.full(self.choice(SHAPES[:2]))
        w, ws = self.choice([self.pairs[0], self.full((8, 8))])
        return gg.mul_mat(gg.tanh(w), x) * 0.25, xs @ np.tanh(ws).T * 0.25

    def gather(self):
        (x, xs), (y, ys) = self.full((8, 8)), self.full((8, 8))
        ids, axis = self.rng.integers(0, 8, 8), int(self.rng.integers(2))
        first, rest = (np.s_[:3], np.s_[3:]) if axis == 0 else (np.s_[:, :3], np.s_[:, 3:])
        return self.choice(
            [
                (gg.get_rows(x, self.inputs.of(ids)), xs[ids]),
                (gg.concat(x[rest], y[first], axis), np.concatenate([xs[rest], ys[first]], axis)),
                (gg.repeat(x[:2, :4], (8, 8)), np.tile(xs[:2, :4], (4, 2))),
            ]
        )

    def scatter(self):
        table, values = self.choice([self.pairs[len(SHAPES)], self.full((8, 8))])
        (x, xs), ids = self.full((8, 8)), self.rng.permutation(8)[: self.choice([3, 8])]
        values = values.copy()
        values[ids] = xs[: len(ids)]
        return gg.set_rows(table, x[: len(ids)], self.inputs.of(ids)), values

    def check(self, backend, fuse):
        self.state.write(self.start)
        tensors, expected = zip(*self.outputs)
        plan = compile_on(backend, tensors, fuse=fuse, updates={self.state: self.update[0]})
        results = [*self.inputs.run(plan), self.state.read()]
        for actual, wanted in zip(results, [*expected, self.update[1]], strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-4, err_msg=plan.explain())
        return plan, results


NAMES = [pattern.name for pattern in ggpy_patterns.NAMED]


@pytest.mark.parametrize("fuse", [True, NAMES], ids=["all", "named"])
def test_fused_equals_unfused(backend, fuse):
    fired = set()

    @settings(max_examples=300 if backend == "numpy" else 30)
    @given(st.integers(0, 2**32), st.integers(4, 24))
    def check(seed, length):
        graph = RandomGraph(seed, length)
        (plan, fused), (plain, unfused) = graph.check(backend, fuse), graph.check(backend, False)
        assert all(step.pattern is None and len(step.ops) == 1 for step in plain.steps)
        for a, b in zip(fused, unfused):
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4)
        fired.update(step.pattern for step in plan.steps)

    check()
    open_ended = fuse is True and backend != "numpy"
    assert fired >= ({"row_program", "matmul_program"} if open_ended else {"lerp", "norm_mul_add"})
