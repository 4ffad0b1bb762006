"""Vulkan promises little of its functions, so the backend has its own."""

import numpy as np
import pytest

import ggpy as gg
from tests.graphs import compile_on

RANDOM = np.random.default_rng(0)
SIZES = np.concatenate([np.logspace(-30, 38, 2000), RANDOM.uniform(0, 90, 2000)])
VALUES = np.concatenate([SIZES, -SIZES, [0, 1, np.inf, -np.inf, np.nan]]).astype(np.float32)


@pytest.mark.parametrize("name", ["exp", "log", "tanh", "sqrt", "sin", "cos"])
def test_a_function_is_right_to_a_few_last_places_at_any_size(vulkan, name):
    actual = compile_on("vulkan", getattr(gg, name)(gg.input("x", VALUES.shape)))(x=VALUES)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(VALUES.astype(np.float64)).astype(np.float32)
    floor = 1e-10 if name in ("sin", "cos") else 2e-38  # subnormals may be flushed
    np.testing.assert_allclose(actual, expected, rtol=5 * 2**-23, atol=floor)


def test_a_quotient_that_f32_holds_is_exact(vulkan):
    a = np.array([6, 49, 1, 0, -3, 2**127, 5, np.inf], np.float32)
    b = np.array([3, 49, 0, 0, np.inf, 2**127, -0.0, 2], np.float32)
    actual = compile_on("vulkan", gg.input("a", 8) / gg.input("b", 8))(a=a, b=b)
    np.testing.assert_array_equal(actual, [2, 1, np.inf, np.nan, 0, 1, -np.inf, np.inf])


def test_halves_round_to_nearest_and_ties_to_even(vulkan):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[:-1] + halves[1:]) / 2
    values = np.concatenate([halves, -ties, np.nextafter(ties, 1e9), [65519, 65520], VALUES])
    values = values.astype(np.float32)
    actual = compile_on("vulkan", gg.cast(gg.input("x", values.shape), "f16"))(x=values)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(actual, values.astype(np.float16))
