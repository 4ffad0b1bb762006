"""Machine code stays for as long as a plan needs it, and then goes."""

import gc
import weakref

import numpy as np
import pytest

import ggpy as gg
from ggpy_cpu.runtime import compiler


@pytest.fixture(autouse=True)
def two_spare_kernels(monkeypatch):
    monkeypatch.setattr(compiler, "SPARE_KERNELS", 2)


def load_others():
    for op in (gg.sin, gg.cos, gg.tanh, gg.sqr):
        gg.compile(op(gg.input("x", (8,))), "cpu")
    gc.collect()


def test_a_plan_keeps_its_kernels_and_the_routines_that_they_call():
    w, x = np.arange(-64, 64, dtype=np.float32).reshape(4, 32), np.ones((1, 32), np.float32)
    plan = gg.compile(gg.relu(gg.mul_mat(w, gg.input("x", x.shape))), "cpu")
    assert [step.backend for step in plan.steps] == ["cpu"]
    load_others()
    np.testing.assert_array_equal(plan(x=x), np.maximum(x @ w.T, 0))


def test_a_dropped_plans_kernel_is_unloaded_and_can_come_back():
    negated = -gg.input("x", (8,))
    plan = gg.compile(negated, "cpu")
    engine = weakref.ref(list(compiler._recent.values())[-1].owner)
    load_others()
    assert engine() is not None
    del plan
    gc.collect()
    assert engine() is None
    np.testing.assert_array_equal(gg.compile(negated, "cpu")(x=np.ones(8)), -np.ones(8))
