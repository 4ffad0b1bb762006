"""Arithmetic on dims, against the same arithmetic on Python's integers."""

import itertools
import operator
import pickle
import random

import pytest

import ggpy as gg
from ggpy.graph.dims import Sizes, larger, lower, smaller, upper

T, S = gg.dim("t", 40), gg.dim("s", 7)


def formula(rng, depth):
    number = rng.randint(1, 9)
    if not depth:
        return rng.choice([lambda t, s: t, lambda t, s: s, lambda t, s: number - 5])
    left, right = formula(rng, depth - 1), formula(rng, rng.randrange(depth))
    divisions = [
        lambda a, b: a // number,
        lambda a, b: a // -number,
        lambda a, b: a % number,
        lambda a, b: a // larger(b, 1),
    ]
    combine = rng.choice([operator.add, operator.sub, operator.mul, larger, smaller, *divisions])
    return lambda t, s: combine(left(t, s), right(t, s))


def test_a_size_has_the_value_of_its_formula_and_stays_within_its_bounds():
    rng = random.Random(0)
    for _ in range(300):
        function = formula(rng, 3)
        size = function(T, S)
        for t, s in itertools.product((1, 2, 3, 8, 17, 40), (1, 2, 7)):
            assert lower(size) <= Sizes({"t": t, "s": s})(size) == function(t, s) <= upper(size)


def test_sizes_that_are_always_equal_are_one_object():
    assert (T * 8 - 1) // 8 is T - 1
    assert (S * T - S) // (T - 1) is S
    assert smaller(T, 2) + larger(T - 2, 0) is T
    assert pickle.loads(pickle.dumps(T * S // 3)) is T * S // 3


def test_what_only_a_call_can_decide_is_an_error_that_names_the_dim():
    assert T - 1 < T <= 40
    for needs_a_number in (lambda: T < 20, lambda: range(T), lambda: float(T * 2)):
        with pytest.raises(gg.ShapeError, match=r"`t.*only when a plan runs"):
            needs_a_number()
