"""What the tests of every backend see only in the best instruction set."""

import numpy as np
import pytest

import ggpy as gg
from tests.measures import nmse


def agrees_with_the_reference(compiled, outputs, ops):
    plan = compiled(outputs)
    assert any(set(ops) <= set(step.ops) for step in plan.steps)
    for actual, expected in zip(plan(), gg.compile(outputs, "numpy", fuse=False)(), strict=True):
        assert nmse(actual, expected) < 1e-10


@pytest.mark.parametrize("size", [5, 75])
@pytest.mark.parametrize("name", ["rwkv_wkv7", "rwkv_wkv6", "gated_delta_net"])
def test_recurrences_run_fused_over_several_blocks_of_tokens(compiled, name, size):
    rng = np.random.default_rng(0)
    shape = (2, 101, 3, size)

    def normal(*shape):
        return gg.const(rng.standard_normal(shape))

    r, k, v = (gg.l2_norm(normal(*shape), 1e-6) for _ in range(3))
    decay = gg.sigmoid(gg.mul_mat(normal(3 * size, 9), normal(2, 101, 9)).reshape(shape))
    operands = {
        "rwkv_wkv7": (r, decay, k, v, -k, k * 0.5),
        "rwkv_wkv6": (k, v, r, normal(3, size), decay),
        "gated_delta_net": (r, k, v, -decay, gg.sigmoid(normal(2, 101, 3, 1))),
    }[name]
    indices = {"slots": gg.const([2, 0]), "lengths": gg.const([101, 40])}
    out, state = getattr(gg, name)(*operands, normal(3, 3, size, size), **indices)
    ops = ["L2_NORM", "MUL_MAT", name.upper(), "RMS_NORM"]
    agrees_with_the_reference(compiled, [gg.rms_norm(out, 1e-3) + v, state], ops)


@pytest.mark.parametrize("width", [1, 13, 9001])
def test_row_programs_take_rows_of_any_width_and_stride(compiled, width):
    x = gg.const(np.random.default_rng(1).standard_normal((width, 3)).astype(np.float16)).T
    y = gg.soft_max(gg.tanh(x[:, ::-1]) * 3) + x
    agrees_with_the_reference(compiled, [y, gg.max_rows(y)], ["TANH", "SOFT_MAX"])
    agrees_with_the_reference(compiled, [gg.silu(x) * x], ["SILU", "MUL"])


@pytest.mark.parametrize("width", [7, 32, 33, 64, 65, 128, 129, 300, 20_000])
def test_sorts_are_stable_and_put_nan_last(compiled, width):
    rng = np.random.default_rng(2)
    x = rng.integers(-9, 9, (40, width)).astype(np.float32)
    x[:, ::7], x[0, 1:5] = np.nan, [np.inf, -np.inf, -0.0, 0.0]
    for varying in range(16):  # a radix sort skips the bytes that a whole row shares
        mask = sum(255 << 8 * byte for byte in range(4) if varying >> byte & 1)
        x[1 + varying] = (rng.integers(2**32, size=width, dtype=np.uint32) & mask).view(np.float32)
    values, counts = gg.const(x), (2, width // 2)
    best = [gg.top_k(values, count) for count in counts]
    plan = compiled([gg.argsort(values), gg.argsort(values, "desc"), *best])
    assert sorted(step.ops for step in plan.steps) == [["ARGSORT"]] * 2 + [["TOP_K"]] * 2
    rising, falling = (np.argsort(keys, kind="stable") for keys in (x, -x))
    for actual, expected in zip(plan(), (rising, falling, *(falling[:, :k] for k in counts))):
        np.testing.assert_array_equal(actual, expected)


def test_scans_have_kernels_of_their_own(compiled):
    rng = np.random.default_rng(3)
    a, b = np.tril(rng.random((2, 9, 9))) + np.eye(9), rng.standard_normal((2, 9, 70))
    plan = compiled([gg.solve_tri(gg.const(a), gg.const(b)), gg.cumsum(gg.const(b))])
    assert sorted(step.ops for step in plan.steps) == [["CUMSUM"], ["SOLVE_TRI"]]
    for actual, expected in zip(plan(), (np.linalg.solve(a, b), b.cumsum(-1))):
        assert nmse(actual, expected) < 1e-12
    shapes = [(2, 4, 3, 19), (2, 6, 4, 3), (2, 6, 4), (4, 19), (2, 6, 2, 19), (2, 6, 2, 19)]
    state, x, dt, rate, write, read = (gg.const(rng.standard_normal(shape)) for shape in shapes)
    scan = gg.ssm_scan(state, x, dt, -gg.exp(rate), write, read, lengths=gg.const([6, 2]))
    agrees_with_the_reference(compiled, list(scan), ["SSM_SCAN"])
