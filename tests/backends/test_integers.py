"""Integers stay exact on every backend, or the call is refused. NumPy's int64 is the reference."""

from functools import partial

import numpy as np
import pytest

import ggpy as gg
from ggpy_numpy import evaluate
from tests.graphs import compile_on

LOW, HIGH = -(2**31), 2**31 - 1
EDGES = [
    LOW + 1,
    -(2**24) - 1,
    -65537,
    -65536,
    -1,
    0,
    65535,
    65536,
    2**24,
    2**24 + 1,
    HIGH - 1,
    HIGH,
]


def crowded(*shape):
    """Integers with many ties, and many neighbours that f32 cannot tell apart."""
    rng = np.random.default_rng(0)
    centres = rng.choice([*EDGES, 1_700_000_000, -1_700_003_840], shape)
    return (centres + rng.integers(-2, 3, shape)).clip(LOW + 1, HIGH)


def check(backend, values, pairs, **options):
    plan = compile_on(backend, [graph for graph, _ in pairs], **options)
    for at, (found, (_, expected)) in enumerate(zip(plan(x=values), pairs)):
        assert found.dtype == np.int32, at
        np.testing.assert_array_equal(found, expected, f"output {at}", strict=False)


@pytest.mark.parametrize("shape", [(1,), (2, 3, 70)])
def test_integers_are_ordered_exactly_and_stably(backend, shape):
    x, values = gg.input("x", shape, "i32"), crowded(*shape)
    down, count = np.argsort(-values, kind="stable"), min(5, shape[-1])
    pairs = [
        (gg.argsort(x), np.argsort(values, kind="stable")),
        (gg.argsort(x, "desc"), down),
        (gg.top_k(x, count), down[..., :count]),
        (gg.argmax(x), values.argmax(-1)),
        (gg.max_rows(x), values.max(-1, keepdims=True)),
        (gg.max_rows(-gg.abs(x)), -np.abs(values).min(-1, keepdims=True)),
    ]
    check(backend, values, pairs)


def test_integers_that_are_known_to_be_small_are_sorted_once():
    places = gg.argsort(gg.input("x", 9)) * 2 + 1
    assert (
        sum(step.ops.count("ARGSORT") for step in gg.compile(gg.argsort(places), "numpy").steps)
        == 2
    )


@pytest.mark.parametrize("fuse", [True, False])
def test_elementwise_ops_keep_integers(backend, fuse):
    x, values = gg.input("x", 64, "i32"), crowded(64)
    small, clipped = gg.clamp(x, -46340, 46340), values.clip(-46340, 46340)
    pairs = [
        (gg.maximum(x, x[::-1]), np.maximum(values, values[::-1])),
        (gg.maximum(2**24 + 1, x), np.maximum(values, 2**24 + 1)),
        (gg.clamp(x, -np.inf, 2**24 + 1), np.minimum(values, 2**24 + 1)),
        (gg.abs(x), np.abs(values)),
        (gg.relu(x), np.maximum(values, 0)),
        (gg.sgn(x) * x - gg.step(-x), np.abs(values) - (values < 0)),
        (gg.round(gg.floor(gg.ceil(gg.trunc(x)))), values),
        (gg.scale(small, -46001, 1), clipped * -46001 + 1),
        (gg.where(gg.less(x, 0), 2**24 + 1, 0), np.where(values < 0, 2**24 + 1, 0)),
        (gg.fill(x, 1_700_000_001), 1_700_000_001),
        (gg.tri(gg.diag(x), "upper_diag"), np.diag(values)),
    ]
    check(backend, values, pairs, fuse=fuse)


@pytest.mark.parametrize("shape", [(1,), (3, 257), (70_000,)])
def test_sums_of_integers_are_exact(backend, shape):
    totals = crowded(*shape) // 4
    x, values = gg.input("x", shape, "i32"), np.diff(totals, prepend=0)
    pairs = [(gg.sum_rows(x), totals[..., -1:]), (gg.sum(x), values.sum())]
    if x.size < 1000:
        signs = gg.less(x, 0)
        pairs += [(gg.cumsum(x), totals), (gg.cumsum(signs), (values < 0).cumsum(-1))]
    check(backend, values, pairs)


@pytest.mark.parametrize(
    ("op", "fitting", "large"),
    [
        (gg.sum, [HIGH - 1, 1], [HIGH, 1]),
        (gg.sum_rows, [LOW + 1, -1], [LOW, LOW]),
        (gg.cumsum, [HIGH, -5, 5], [HIGH, 5, -5]),
        (gg.abs, [LOW + 1], [LOW]),
        (lambda x: gg.scale(x, -2, -2), [2**30 - 1], [2**30]),
    ],
)
def test_a_result_past_i32_is_refused(backend, op, fitting, large):
    y = op(gg.input("x", len(large), "i32"))
    for run in (compile_on(backend, y).run, partial(evaluate, y)):
        run({"x": fitting})
        with pytest.raises(gg.ShapeError, match="does not fit in i32"):
            run({"x": large})


def test_integers_are_compared_exactly_with_floats(backend):
    floats = np.float32([*EDGES, LOW, 0.5, 3e9, -3e9, np.inf, -np.inf, np.nan])
    x, y, values = gg.input("x", (64, 1), "i32"), gg.const(floats), crowded(64, 1)
    found = compile_on(backend, [gg.less(x, y), gg.less(y, x), gg.equal(x, y)])(x=values)
    wide = floats.astype(np.float64)
    np.testing.assert_array_equal(found, [values < wide, wide < values, values == wide])


@pytest.mark.parametrize(
    "number", [2**24 + 1.0, 65535.001, -0.5, 1.7e9 + 0.5, 2**31, -(2**40), 1e300, np.inf, np.nan]
)
def test_integers_are_compared_exactly_with_any_number(number):
    x, values = gg.input("x", 256, "i32"), crowded(256)
    graphs = [gg.less(x, number), gg.less(number, x), gg.equal(number, x)]
    found = compile_on("cpu", graphs)(x=values)
    np.testing.assert_array_equal(found, [values < number, number < values, values == number])


def test_float_ops_read_large_integers_without_overflow(backend):
    x, values = gg.input("x", (2, 8), "i32"), np.arange(16.0).reshape(2, 8) * 1e8
    lengths = np.linalg.norm(values, axis=-1, keepdims=True)
    pairs = [
        (gg.mean(x), values.mean(-1, keepdims=True)),
        (gg.rms_norm(x, 0.0), values / lengths * 8**0.5),
        (gg.l2_norm(x, 0.0), values / lengths),
        (gg.reglu(x, x), values**2),
        (gg.add_id(x, x, [1, 1]), values + values[1]),
    ]
    for found, (_, expected) in zip(compile_on(backend, [y for y, _ in pairs])(x=values), pairs):
        np.testing.assert_allclose(found, expected, 1e-5)


FLOATS, INTEGERS = np.zeros((1, 1), np.float32), np.zeros((1, 1), np.int32)


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: gg.concat(x, FLOATS),
        lambda x: gg.where(1, x, 0.5),
        lambda x: gg.set(FLOATS, x, ...),
        lambda x: gg.set_rows(FLOATS, x, [0]),
        lambda x: gg.maximum(x, FLOATS),
        lambda x: gg.clamp(x, 0.5, np.inf),
        lambda x: gg.pool_2d(x, "max", 1, 1, 1, 1),
        lambda x: x - 0.0,
        lambda x: gg.scale(x, 1.0, 1e-9),
    ],
)
def test_an_integer_among_floats_is_exact_or_refused(mix):
    plan = compile_on("cpu", mix(gg.input("x", (1, 1), "i32")))
    assert plan(x=[[2**24 - 1]])[0, 0] == 2**24 - 1
    with pytest.raises(gg.ShapeError, match="may round the integer 16777217"):
        plan(x=[[2**24 + 1]])


def test_an_integer_that_is_not_chosen_may_be_any_size():
    x = gg.input("x", 2, "i32")
    graphs = [gg.where(gg.less(x, 9), x, 0.5), gg.clamp(x, 0.5, 9), gg.concat(np.empty(0), x)]
    found = compile_on("cpu", graphs)(x=[3, HIGH])
    assert [each.tolist() for each in found] == [[3, 0.5], [3, 9], [3, HIGH]]


@pytest.mark.parametrize(
    "update",
    [
        lambda state, x: x,
        lambda state, x: x * 1 + state * 0,
        lambda state, x: gg.set(state, x, ...),
        lambda state, x: gg.set_rows(state, x, [0]),
    ],
)
def test_a_float_enters_an_integer_state_only_if_it_is_whole(backend, update):
    state = gg.state(INTEGERS)
    plan = compile_on(backend, [], updates={state: update(state, gg.input("x", (1, 1)))})
    plan(x=[[-7]])
    for bad in (0.5, np.nan, np.inf, 2**31):
        with pytest.raises(gg.ShapeError, match="i32 cannot take the float"):
            plan(x=[[bad]])
    assert state.read() == -7


def test_a_counter_that_passes_through_f32_is_refused_before_it_sticks():
    count = gg.state([2**24])
    with pytest.raises(gg.ShapeError, match=r"gg\.cast"):
        gg.compile([], "cpu", updates={count: count + 1.0})()


def test_a_ramp_of_integers_that_f32_would_round_is_refused():
    assert gg.compile(gg.arange(0, 10**9, 4 * 10**8), "cpu")().tolist() == [0, 4e8, 8e8]
    with pytest.raises(gg.ShapeError, match='dtype="i32"'):
        gg.arange(2**24, 2**24 + 3)
