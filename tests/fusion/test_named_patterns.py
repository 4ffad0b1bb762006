import itertools
import operator

import numpy as np
import pytest

import ggpy as gg
from tests import graphs
from tests.graphs import Inputs, compile_on, patterns_of
from tests.measures import nmse


class Written:
    """Sums and products whose operands are swapped wherever a bit of `swaps` is set."""

    def __init__(self, swaps):
        self.swaps = iter(swaps)

    def _apply(self, function, a, b):
        return function(b, a) if next(self.swaps) else function(a, b)

    def add(self, a, b):
        return self._apply(operator.add, a, b)

    def mul(self, a, b):
        return self._apply(operator.mul, a, b)


ROWS, ROW, HEADS = (5, 96), (96,), (5, 3, 32)

# name: operand shapes, how many ops commute, the graph, and its value
PATTERNS = {
    "lerp": (
        [ROWS, ROWS, ROW],
        2,
        lambda o, x, p, w: o.add(x, o.mul(p - x, w)),
        lambda x, p, w: x * (1 - w) + p * w,
    ),
    "add_mul": (
        [ROWS, ROWS, ROW],
        2,
        lambda o, x, y, s: o.mul(o.add(x, y), s),
        lambda x, y, s: x * s + y * s,
    ),
    "norm_mul": (
        [ROWS, ROW],
        1,
        lambda o, x, w: o.mul(gg.norm(x, 0.1), w),
        lambda x, w: graphs.norm(x, 0.1) * w,
    ),
    "norm_mul_add": (
        [ROWS, ROW, ROW],
        2,
        lambda o, x, w, b: o.add(o.mul(gg.norm(x, 0.1), w), b),
        lambda x, w, b: graphs.norm(x, 0.1) * w + b,
    ),
    "key_adjust": (
        [ROWS, ROWS, ROW],
        4,
        lambda o, k, a, k_a: o.add(k, o.mul(a, o.mul(k, k_a)) - o.mul(k, k_a)),
        lambda k, a, k_a: k * (1 + (a - 1) * k_a),
    ),
    "rwkv_rk": (
        [HEADS, HEADS, HEADS, HEADS, HEADS[1:]],
        4,
        lambda o, y, v, k, r, r_k: o.add(y, o.mul(v, gg.sum_rows(o.mul(o.mul(k, r), r_k)))),
        lambda y, v, k, r, r_k: y + v * np.einsum("thi,thi,hi->th", k, r, r_k)[..., None],
    ),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_a_named_pattern_fires_in_every_operand_order(backend, name):
    shapes, commuting, build, meaning = PATTERNS[name]
    for swaps in itertools.product([False, True], repeat=commuting):
        inputs = Inputs()
        tensors, values = zip(*(inputs(*shape) for shape in shapes))
        plan = compile_on(backend, build(Written(swaps), *tensors))
        assert patterns_of(plan) == [name], swaps
        assert nmse(inputs.run(plan), meaning(*values)) < 1e-12


@pytest.mark.parametrize("name", PATTERNS)
def test_a_named_pattern_fires_with_other_nodes_between_its_own(backend, name):
    shapes, _, build, meaning = PATTERNS[name]
    inputs, strangers = Inputs(), []
    tensors, values = zip(*(inputs(*shape) for shape in shapes))

    class Interleaved(Written):
        def _apply(self, function, a, b):
            strangers.append(gg.scale(tensors[0], len(strangers) + 2))
            return function(a, b)

    # Each operand is computed too, and so comes between the pattern's ops in the running order.
    result = build(Interleaved([]), *(gg.cont(x) for x in tensors))
    for outputs in ([result, *strangers], [*strangers, result]):
        plan = compile_on(backend, outputs, fuse=[name])
        assert [pattern for pattern in patterns_of(plan) if pattern] == [name]
        actual = inputs.run(plan)[0 if outputs[0] is result else -1]
        assert nmse(actual, meaning(*values)) < 1e-12


def test_lerp_fires_with_a_repeat_before_the_multiply(backend):
    inputs = Inputs()
    (x, xs), (p, ps), (w, ws) = inputs(*ROWS), inputs(*ROWS), inputs(6, 1, 96)
    plan = compile_on(backend, x + gg.repeat(p - x, (6, *ROWS)) * w)
    assert [(s.pattern, sorted(s.ops)) for s in plan.steps] == [
        ("lerp", ["ADD", "MUL", "REPEAT", "SUB"])
    ]
    assert nmse(inputs.run(plan), xs + (ps - xs) * ws) < 1e-12


def test_lerps_that_share_their_difference_all_fire(backend):
    inputs = Inputs()
    (x, xs), (p, ps), (w, ws) = inputs(*ROWS), inputs(*ROWS), inputs(3, 96)
    difference = p - x
    plan = compile_on(backend, [x + difference * w[i] for i in range(3)], fuse=["lerp"])
    assert patterns_of(plan) == ["lerp"] * 3
    assert nmse(np.stack(inputs.run(plan)), xs + (ps - xs) * ws[:, None]) < 1e-12


def test_rwkv_rk_fires_through_the_reshapes_between_rows_and_heads(backend):
    inputs = Inputs()
    (y, v, k, r, r_k), values = zip(*[inputs(*ROWS) for _ in range(4)], inputs(3, 32))
    bonus = v.reshape(HEADS) * gg.sum_rows((k * r).reshape(HEADS) * r_k)
    plan = compile_on(backend, y + bonus.reshape(ROWS))
    expected = PATTERNS["rwkv_rk"][3](*(x.reshape(HEADS) for x in values[:4]), values[4])
    assert patterns_of(plan) == ["rwkv_rk"]
    assert nmse(inputs.run(plan), expected.reshape(ROWS)) < 1e-12


def test_a_fused_norm_keeps_its_eps(backend):
    inputs = Inputs()
    (x, xs), (w, ws) = inputs(*ROWS, scale=1e-3), inputs(*ROW)
    plan = compile_on(backend, w * gg.rms_norm(x, 0.1))
    assert patterns_of(plan) == ["norm_mul"]
    assert nmse(inputs.run(plan), graphs.rms_norm(xs, 0.1) * ws) < 1e-12


def test_a_near_miss_is_not_a_lerp(backend):
    inputs = Inputs()
    (x, xs), (p, ps), (w, ws) = inputs(*ROWS), inputs(*ROWS), inputs(*ROW)
    plan = compile_on(backend, [x + (x - p) * w, x[::-1] + (p - x) * w], fuse=["lerp"])
    assert set(patterns_of(plan)) == {None}
    assert nmse(inputs.run(plan), [xs + (xs - ps) * ws, xs[::-1] + (ps - xs) * ws]) < 1e-12
