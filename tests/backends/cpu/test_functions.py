import ml_dtypes
import numpy as np
import pytest

import ggpy as gg


def all_sorts_of_floats():
    rng = np.random.default_rng(0)
    anything = rng.integers(0, 2**32, 100_003, np.uint32).view(np.float32)
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, 88.72, 88.73, -103.9, 1e-45, 65519, 65520]
    near_zeros = np.pi / 2 * rng.integers(1, 3_000_000, 5000)
    ordinary = [rng.uniform(-110, 110, 50_000), rng.uniform(-2, 2, 50_000), near_zeros, special]
    return np.concatenate([anything, *(np.asarray(x, np.float32) for x in ordinary)])


@pytest.mark.parametrize("name", ["exp", "log", "tanh", "sin", "cos"])
def test_functions_are_within_three_ulp_over_the_whole_range(compiled, name):
    x = all_sorts_of_floats()
    y = compiled(getattr(gg, name)(gg.input("x", x.shape)))(x=x)
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(x.astype(np.float64))
        nearest = exact.astype(np.float32)
    finite = np.isfinite(nearest)
    np.testing.assert_array_equal(y[~finite], nearest[~finite])
    assert (np.abs(y[finite] - exact[finite]) / np.spacing(np.abs(nearest[finite]))).max() < 3


@pytest.mark.parametrize(("dtype", "kind"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_16_bit_floats_are_widened_exactly_and_narrowed_to_the_nearest(compiled, dtype, kind):
    halves = np.arange(2**16, dtype=np.uint16).view(kind)
    with np.errstate(all="ignore"):
        wide = halves.astype(np.float32)
        ties = (wide[:-1] + np.diff(wide) / 2).astype(np.float32)
        x = np.concatenate([all_sorts_of_floats(), ties])
        expected = x.astype(kind).astype(np.float32)
    np.testing.assert_array_equal(compiled(gg.cast(gg.const(halves), "f32"))(), wide)
    narrow = compiled(gg.cast(gg.input("x", x.shape), dtype))(x=x)
    np.testing.assert_array_equal(narrow.astype(np.float32), expected)
