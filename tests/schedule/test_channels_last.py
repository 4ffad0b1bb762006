"""Convolutions fuse with their neighbours, and their layout changes no value."""

import numpy as np
import pytest

import ggpy as gg
from ggpy.graph.graph import Graph
from ggpy.graph.ops.movement import cont
from ggpy.graph.walk import topological
from ggpy.schedule.channels_last import with_channels_last
from ggpy_numpy import evaluate
from tests.measures import nmse

rng = np.random.default_rng(0)
X = rng.standard_normal((2, 8, 6, 4), np.float32)


def weights(*shape):
    return gg.const(rng.standard_normal(shape) / 4)


def convolved():
    return gg.conv(gg.input("x", X.shape), weights(8, 8, 3, 3), padding=1)


def copies_for(y):
    """How many copies the rewritten graph makes after its convolution. Its values must stay."""
    (rewritten,) = with_channels_last(Graph((y,), {}), ()).outputs
    nodes = topological([rewritten])
    assert not any(x.op is gg.conv for x in nodes)
    assert nmse(evaluate(rewritten, {"x": X}), evaluate(y, {"x": X})) < 1e-24
    return sum(x.op is cont for x in nodes) - 1


@pytest.mark.parametrize(
    "use",
    [
        lambda y: y * weights(8, 1, 1) + weights(4),
        lambda y: y[:, 2:6, 1:, ::-2],
        lambda y: y[1, :, 2],
        lambda y: y.reshape(2, 2, 4, 24).transpose(0, 3, 2, 1),
        lambda y: gg.concat(y, y[:, :3], 1),
        lambda y: gg.roll(gg.pad(y, [(1, 0), (0, 2)]), (1, 2), (1, 3)),
        lambda y: gg.pool(y, "avg", 3, stride=2, padding=1, count_padding=False),
        lambda y: gg.pool_2d(y, "avg", 2, 3, 1, 2, 1, 0) + gg.pool_2d(y, "max", 2, 3, 1, 2, 1, 0),
        lambda y: gg.conv_dw(y, weights(8, 1, 5, 3), padding=(2, 1)),
        lambda y: gg.interpolate(y, (7, 3), "linear"),
        lambda y: gg.mul_mat(weights(5, 8), y.transpose(0, 2, 3, 1)),
    ],
)
def test_an_op_after_a_convolution_needs_no_transposed_copy(use):
    assert copies_for(gg.sum_rows(use(convolved()))) == 0


@pytest.mark.parametrize(
    "use", [gg.cumsum, lambda y: y.reshape(2, -1)[:, 5:], lambda y: gg.mul_mat(y, weights(3, 4))]
)
def test_an_op_that_needs_the_written_order_gets_one_copy(use):
    assert copies_for(gg.sum_rows(use(convolved()))) == 1


def test_random_views_of_a_convolution_keep_their_values():
    source = convolved()
    for _ in range(60):
        y = source
        for _ in range(3):
            y = y.transpose(rng.permutation(y.ndim).tolist())
            if rng.random() < 0.3:
                y = y.reshape(-1, *y.shape[2:], 1)
            elif rng.random() < 0.6:
                y = y[int(rng.integers(y.shape[0])) :: int(rng.choice([1, 2, -1]))]
        copies_for(y + 1.0)


def test_a_block_is_one_span_for_each_convolution_at_every_size(backend):
    x = gg.input("x", (gg.dim("batch", 3), gg.dim("length", 40), 16)).mT
    y = gg.relu(gg.conv(x, weights(16, 16, 3), weights(16), padding=1))
    y = gg.conv(gg.silu(gg.conv_dw(y, weights(16, 1, 3), padding=1)), weights(16, 16, 1)) + y
    plan = gg.compile(y.mT, backend, fallback=False, precision="exact")
    assert not plan.has_fixed_shapes
    if backend != "numpy":
        assert [step.ops for step in plan.steps] == [
            ["WINDOW_ROWS", "MUL_MAT", "ADD", "RELU"],
            ["CONV_DW", "SILU", "MUL_MAT", "ADD"],
        ]
    reference = gg.compile(y.mT, "numpy", fuse=False)
    for shape in [(1, 1, 16), (3, 37, 16)]:
        values = rng.standard_normal(shape, np.float32)
        assert nmse(plan(x=values), reference(x=values)) < 1e-11


@pytest.mark.parametrize(
    ("channels", "taps", "moves"),
    [
        (8, (3, 3), {"padding": 1}),
        (3, (11, 9), {"padding": 5}),
        (37, (2, 5), {"stride": (3, 2), "padding": [(3, 1), (4, 9)], "dilation": (1, 2)}),
    ],
)
def test_the_cpus_depthwise_kernel_takes_every_size(channels, taps, moves):
    x = gg.input("x", (gg.dim("batch", 3), gg.dim("height", 9), gg.dim("width", 40), channels))
    y = gg.conv_dw(x.transpose(0, 3, 1, 2), weights(channels, 1, *taps), **moves)
    plan, reference = gg.compile(y, "cpu"), gg.compile(y, "numpy", fuse=False)
    assert plan.steps[0].ops == ["CONV_DW_NHWC"] and not plan.has_fixed_shapes
    for shape in [(1, 1, 1), (3, 9, 7), (1, 2, 8), (2, 5, 9), (1, 4, 40)]:
        values = rng.standard_normal((*shape, channels), np.float32)
        assert nmse(plan(x=values), reference(x=values)) < 1e-12


def test_a_window_never_computes_its_input_again():
    y = gg.exp(gg.input("x", (1, 2, 40)))
    for _ in range(2):
        y = gg.pool(y, "max", 3, stride=1)
    assert [step.ops for step in gg.compile(y, "cpu").steps] == [["EXP"], ["POOL"], ["POOL"]]


@pytest.mark.parametrize("precision", ["fast", "exact"])
def test_a_large_3x3_convolution_takes_winograds_form_and_keeps_infinities(precision):
    kernel = weights(100, 128, 3, 3)

    def convolution(batch):
        return gg.conv(gg.input("x", (batch, 128, 12, 14)), kernel, padding=[(1, 0), (1, 1)])

    plan = gg.compile(convolution(gg.dim("batch", 2)), "cpu", precision=precision)
    ops = {op for step in plan.steps for op in step.ops}
    assert ("WINOGRAD_TILES" in ops) == (precision == "fast") and not plan.has_fixed_shapes
    x = rng.standard_normal((2, 128, 12, 14), np.float32)
    for value in (1, np.inf, np.nan, -np.inf, 1):
        x[1, 5, 6, 7] = value
        with np.errstate(all="ignore"):
            actual, expected = plan(x=x), evaluate(convolution(2), {"x": x})
        finite = np.isfinite(expected)
        np.testing.assert_array_equal(actual[~finite], expected[~finite])
        assert nmse(actual[finite], expected[finite]) < 1e-12


def test_a_call_that_winograds_form_cannot_take_updates_a_state_once():
    y = gg.conv(gg.input("x", (1, 128, 12, 14)), np.ones((100, 128, 3, 3)), padding=1)
    count = gg.state([0.0])
    plan = gg.compile({"y": gg.relu(y)}, "cpu", updates={count: count + 1})
    assert any("WINOGRAD_TILES" in step.ops for step in plan.steps)
    x = np.zeros((1, 128, 12, 14))
    x[0, 5, 6, 7] = -np.inf
    assert not plan(x=x)["y"].any() and count.read() == 1


@pytest.mark.parametrize(
    "slide",
    [
        lambda x: gg.conv(x, np.ones((2, 4, 3)), stride=2),
        lambda x: gg.conv_dw(x, np.ones((4, 1, 2)), dilation=2),
        lambda x: gg.conv_transpose(x, np.ones((4, 2, 1)), padding=1),
        lambda x: gg.pool(x, "max", 3),
        lambda x: gg.pool_2d(x, "avg", 3, 1, 1, 1),
        lambda x: gg.im2col(np.ones((2, 4, 3)), x, is_2d=False),
    ],
)
def test_a_call_that_is_too_short_for_a_window_is_refused(slide):
    plan = gg.compile(slide(gg.input("x", (1, 4, gg.dim("length", 9)))), "numpy")
    assert plan(x=np.ones((1, 4, 3))).size
    with pytest.raises(gg.ShapeError, match=r"length = 2, .*\(1, 4, 2\) is too small"):
        plan(x=np.ones((1, 4, 2)))


@pytest.mark.parametrize("size", [2, 10])
def test_a_maximum_keeps_nan_but_for_ggmls_pools(backend, size):
    x = rng.standard_normal((1, 2 * size, size, 8), np.float32)
    x[0, 1, 1, 3] = np.nan
    image = gg.input("x", x.shape).transpose(0, 3, 1, 2)
    pools = [gg.pool(image, "max", size), gg.pool_2d(image, "max", *[size] * 4)]
    pools.append(gg.pool_1d(image, "max", size, size))
    kept, skipped, of_rows = gg.compile(pools, backend)(x=x)
    windows = x.transpose(0, 3, 1, 2).reshape(1, 8, 2, 1, -1)
    np.testing.assert_array_equal(kept, windows.max(-1))
    np.testing.assert_array_equal(skipped, np.nanmax(windows, -1))
    np.testing.assert_array_equal(of_rows[..., 0], np.nanmax(x, 2).transpose(0, 2, 1))


def test_a_length_that_may_be_too_short_for_a_window_gets_a_plan_for_each_size():
    first, second = weights(8, 8, 4), weights(8, 8, 1)

    def network(length):
        return gg.conv(gg.conv(gg.input("x", (1, 8, length)), first), second)

    plan, x = gg.compile(network(gg.dim("length", 30)), "cpu"), np.ones((1, 8, 9))
    assert nmse(plan(x=x), evaluate(network(9), {"x": x})) < 1e-12
    with pytest.raises(gg.ShapeError, match="length"):
        plan(x=x[..., :2])
