"""NumPy's operators and functions at their edges, and bool and NumPy's types at a plan's ends."""

import math
import pickle

import numpy as np
import pytest

import ggpy as gg
from ggpy_numpy import evaluate
from tests.ops.primitives import primitives

RNG = np.random.default_rng(0)
ENDS = [0, 1, -1, 2, -3, 7, 2**24 + 1, 2**30, 2**31 - 1, 2**31 - 2, -(2**31), 1 - 2**31]
INTEGERS = np.r_[ENDS, RNG.integers(-(2**31), 2**31, 52) >> RNG.integers(0, 31, 52)].astype("i4")
SPECIAL = np.array([0, -0.0, 1, -1, 0.5, -2, 3, -2.5, 10, np.inf, -np.inf, np.nan], "f4")


def computed(backend, function, **arrays):
    """By ggpy, and by NumPy."""
    inputs = {name: gg.input(name, x.shape, x.dtype) for name, x in arrays.items()}
    plan = gg.compile(function(gg, **inputs), backend, fallback=False)
    with np.errstate(all="ignore"):
        return zip(plan(**arrays), function(np, **arrays), strict=True)


def assert_the_same(backend, function, **arrays):
    for at, (actual, expected) in enumerate(computed(backend, function, **arrays)):
        assert actual.dtype.kind == expected.dtype.kind, at
        np.testing.assert_array_equal(actual, expected, f"output {at}")


def test_integers_divide_exactly_over_their_whole_range(backend):
    def function(xp, a, b):
        return [*divmod(a, b), a // 7, a % -7]

    assert_the_same(backend, function, a=INTEGERS[:, None], b=INTEGERS)


def test_the_bits_of_integers():
    def function(xp, a, b, n):
        return [a & b, a | b, a ^ b, ~a, a & 255, 6 | a, a << 31, a >> 31, a >> 5, a << n, a >> n]

    assert_the_same("numpy", function, a=INTEGERS[:, None], b=INTEGERS, n=np.arange(32, dtype="i4"))


def test_a_remainder_of_floats_is_exact(backend):
    def function(xp, a, b):
        return [a % b, xp.fmod(a, b), a % 1, a // b]

    a, b = any_floats(subnormal=backend != "vulkan")
    for at, (actual, expected) in enumerate(computed(backend, function, a=a[:, None], b=b)):
        is_quotient = at == 3 and backend in ("numpy", "vulkan")  # in f64, or within one ulp
        np.testing.assert_allclose(actual, expected, 3e-7 * is_quotient)
        assert is_quotient or (np.signbit(actual) == np.signbit(expected))[expected == 0].all()


def test_a_backend_of_primitives_has_the_same_remainders():
    a, b = any_floats(subnormal=True)
    assert_the_same(primitives, lambda xp, a, b: [xp.fmod(a, b)], a=a[:, None], b=b)


def any_floats(subnormal):
    """Dividends and divisors, whose quotients have every size. A device may flush subnormals."""
    near = RNG.normal(size=40) * 10 ** RNG.uniform(-1, 10, 40)
    far = RNG.normal(size=40) * 10 ** RNG.uniform(-44 if subnormal else -25, 37, 40)
    ends = [np.finfo("f4").max, 1e-45 if subnormal else 1e-25, 2.0**28, 0.1, -0.1]
    return (np.r_[SPECIAL, ends, near[at::2], far[at::2]].astype("f4") for at in (0, 1))


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_the_first_nan_wins_argmax_and_argmin(backend, axis):
    x = np.array([[1, np.inf, np.nan, np.nan], [-np.inf, 2, 5, np.nan], [4, 0, 7, 3]], "f4")
    assert_the_same(backend, lambda xp, x: [x.argmax(axis), x.argmin(axis)], x=x)


def test_ggmls_argmax_skips_nan():
    assert evaluate(gg.argmax(gg.const([1, np.nan, 2]))) == 2


def test_a_remainder_refuses_an_integer_that_it_would_round():
    with pytest.raises(gg.ShapeError, match="may round the integer 16777217"):
        evaluate(gg.const([2**24 + 1]) % 2.0)


def test_a_product_along_a_dim_takes_every_size():
    x = gg.input("x", gg.dim("n", 40, least=0))
    plan, values = gg.compile(x.prod(), "numpy"), RNG.uniform(0.5, 2, 40).astype("f4")
    for n in range(41):
        assert plan(x=values[:n]) == pytest.approx(values[:n].prod(dtype=float), 1e-5)


def test_powers(backend):
    def function(xp, a, b):
        return [a**b, a**3, a**-2, a**2.4, a**0, a**64]

    for actual, expected in computed(backend, function, a=SPECIAL[:, None], b=SPECIAL):
        np.testing.assert_allclose(actual, expected, 2e-6)


def test_whole_powers_are_exact(backend):
    def function(xp, n):
        return [2.0**n, 0.5**n, (-3) ** n, n**5]

    assert_the_same(backend, function, n=np.arange(32, dtype="i4"))


def test_rounding_to_decimals_and_repeating():
    def function(xp, x, n):
        repeats = [x.repeat(2), n.repeat(3, 0), x.repeat([2, 0, 1], 0), (x > 0).repeat([2], -1)]
        joined = xp.concatenate([x, x.T.astype("f2").astype("f4")], None)
        return [x.round(1), x.round(-1), n.round(-1), n.round(2), n.trace(1), joined, *repeats]

    x = np.array([[0.25, -1.5], [14, 25], [-35, 1e3]], "f4")
    n = np.array([[5, 15, -25], [2**24 + 1, 26, -2_000_000_004]], "i4")
    assert_the_same("numpy", function, x=x, n=n)


def test_nan_and_halves_go_as_in_numpy():
    def function(xp, a, b):
        extremes = [xp.minimum(a, b), (a + b).max(0), (a + b)[:9].min(0), (a * 1.5).round()]
        return [a <= b, a >= b, a != b, xp.isnan(a), xp.isinf(a), xp.isfinite(a), *extremes]

    assert_the_same("numpy", function, a=SPECIAL[:, None], b=SPECIAL)


def test_erf_keeps_its_relative_accuracy(backend):
    x = np.r_[np.linspace(-5, 5, 201), 1e-20, -1e-4].astype("f4")
    found = gg.compile(gg.erf(gg.input("x", x.shape)), backend)(x=x)
    np.testing.assert_allclose(found, [math.erf(value) for value in x], 1e-6)


def test_the_ops_of_rows_take_an_axis():
    x, keep = RNG.normal(size=(3, 4, 5)), RNG.random((4, 1)) < [[2], [2], [0], [2]]
    c, weights = gg.const(x), np.exp(x) * keep
    centred = x - x.mean((0, 2), keepdims=True)
    pairs = [
        (gg.soft_max(c, keep, axis=1), weights / weights.sum(1, keepdims=True)),
        (gg.log_soft_max(c * 100, 0), x * 100 - np.logaddexp.reduce(x * 100, 0)),
        (gg.logsumexp(c * 100, 1), np.logaddexp.reduce(x * 100, 1)),
        (gg.norm(c, 0.0, axis=(0, 2)), centred / x.std((0, 2), keepdims=True)),
        (gg.l2_norm(c, 0.0, axis=0), x / np.linalg.norm(x, axis=0)),
        (gg.top_k(c, 2, axis=1), np.argsort(-x, 1)[:, :2]),
        (gg.sum_rows(c, 0), x.sum(0, keepdims=True)),
        (gg.max_rows(c, 1, keepdims=False), x.max(1)),
        (gg.mean(c), x.mean(-1, keepdims=True)),
        (gg.argmax(c), x.argmax(-1)),
        (gg.concat([c, c]), np.concatenate([x, x], -1)),
        (gg.concatenate(gg.split(c, 3)[::-1]), x[::-1]),
        (gg.rsqrt(c.var(0, ddof=1)), 1 / x.std(0, ddof=1)),
        (c[x[..., 0] > 0, 1:], x[x[..., 0] > 0, 1:]),
        (c.take([7, -1]), x.take([7, -1])),
    ]
    for tensor, expected in pairs:
        np.testing.assert_allclose(evaluate(tensor), expected, 1e-4, 1e-4, strict=False)
        assert tensor.shape == expected.shape


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 8), (2, 3, 5, 8)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 6)]),
        ("ij,kl,jk->li", [(2, 3), (4, 5), (3, 4)]),
        ("Ba, a... -> ...B", [(2, 3), (3, 4, 5)]),
    ],
)
def test_einsum_runs_as_matmuls(equation, shapes):
    arrays = [RNG.integers(-3, 4, shape) / 2 for shape in shapes]
    plan = gg.compile(gg.einsum(equation, *arrays), "numpy")
    assert sum(x.ops.count("MUL_MAT") for x in plan.steps) == len(shapes) - 1
    np.testing.assert_array_equal(plan(), np.einsum(equation, *arrays))


def test_an_index_is_checked_as_it_was_given(backend):
    values, ids = np.arange(64.0).reshape(2, 32), gg.input("ids", 2, np.int64)
    plan = gg.compile([gg.const(values, "f16")[ids], gg.const(values)[ids, ids + 9]], backend)
    rows, picked = plan(ids=np.array([-2, 1]))
    assert (rows.tolist(), picked.tolist()) == (values.tolist(), [7, 42])
    for wrong in (2, -3):
        with pytest.raises(gg.ShapeError, match=f"an index must be from -2 to 1; got {wrong}"):
            plan(ids=[0, wrong])
    with pytest.raises(gg.ShapeError, match="32-bit integers"):
        plan(ids=np.array([0, 2**32]))


def test_a_negative_exponent_of_an_integer_is_refused():
    with pytest.raises(gg.ShapeError, match="exponents of integers must be from 0 to 31; got -1"):
        gg.compile(2 ** gg.input("n", (), int), "numpy")(n=-1)


@pytest.mark.parametrize(
    "mask", [lambda m: m, lambda m: ~~m & True, lambda m: 1 - (m <= 0), lambda m: m[::-1][::-1]]
)
def test_a_bool_input_selects_and_takes_ones_and_zeros(mask):
    plan = gg.compile(gg.soft_max(np.zeros(3), mask(gg.input("m", 3, bool))), "numpy")
    assert plan.inputs["m"].dtype == "bool"
    for given in ([True, False, True], np.array([1, 0, 1], np.int32)):
        assert plan(m=given).tolist() == [0.5, 0, 0.5]
    with pytest.raises(gg.ShapeError, match="expected booleans, or ones and zeros; got 2"):
        plan(m=np.array([1, 0, 2], np.int32))


def test_a_state_of_booleans_takes_logic():
    seen = gg.state(np.zeros(3, bool))
    plan = gg.compile(~seen, "numpy", updates={seen: seen | (gg.input("x", 3) > 0)})
    plan(x=[1, 0, 0])
    assert plan(x=[0, 0, 1]).tolist() == [False, True, True]


def test_outputs_come_back_under_their_names():
    x, m = gg.input("x", 2), gg.input("m", 2, "bool")
    outputs = pickle.loads(pickle.dumps({"m": m, "any": (x > 1).any(), "n": gg.pad(m, [1], True)}))
    plan, inputs = gg.compile(outputs, "numpy"), {"x": [1, 2], "m": [True, False]}
    calls = plan(**inputs), plan.start(inputs)(), plan.run(inputs, True), evaluate(outputs, inputs)
    for found in calls:
        assert [(name, y.dtype, y.tolist()) for name, y in found.items()] == [
            ("m", bool, [True, False]),
            ("any", bool, True),
            ("n", bool, [True, False, True]),
        ]


def test_numpys_types_name_ggpys():
    kinds = [np.float32, "float64", float, np.dtype("f2"), np.int64, int, np.bool_]
    names = ["f32", "f32", "f32", "f16", "i32", "i32", "bool"]
    for make in (lambda x: gg.input("x", 1, x), lambda x: gg.const([1], x), gg.const([1]).astype):
        assert [make(kind).dtype for kind in kinds] == names
    assert gg.input("image", 1, np.uint8).dtype == gg.arange(3, dtype=np.int64).dtype == "i32"


def test_tensors_are_still_keys_and_differ_from_other_things():
    x, y = gg.input("x", 2), gg.input("y", 3)
    assert {x: 1, y: 2}[y] == 2 and (x, y) in {(x, y), (y, x)} and len(y) == 3
    assert x not in (None, "x")


def test_a_dim_compares_from_either_side():
    rows = gg.dim("rows", 8)
    x = gg.input("x", rows)
    found = gg.compile([rows < x, x < rows, x % rows], "numpy")(x=[1, 5])
    assert [y.tolist() for y in found] == [[False, True], [True, False], [1, 1]]
