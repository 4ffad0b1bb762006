import numpy as np
import pytest

import ggpy as gg
from ggpy.backend import Buffer
from ggpy_numpy import NumpyBackend
from tests import graphs
from tests.graphs import Inputs
from tests.measures import nmse


def backend_with(*ops, name="small"):
    class Small(gg.HostBackend):
        registry = gg.Registry()

    Small.registry.ops = {op: NumpyBackend.registry.ops[op] for op in ops}
    return Small(name)


def test_an_op_that_the_backend_lacks_runs_on_the_cpu_and_says_so():
    inputs = Inputs()
    x, xs = inputs(3, 8)
    plan = gg.compile(gg.tanh(x + 1)[1:] + x[1:], backend_with(gg.add))
    ran = [(step.backend, step.ops) for step in plan.steps if step.ops != ["CPY"]]
    assert ran == [("small", ["ADD"]), ("cpu", ["TANH"]), ("small", ["ADD"])]
    assert "small: no kernel for TANH" in plan.explain()
    assert nmse(inputs.run(plan), np.tanh(xs + 1)[1:] + xs[1:]) < 1e-12


def test_without_fallback_a_missing_op_is_an_error():
    with pytest.raises(gg.BackendError, match=r"cannot run TANH of \(3,\) f32 \(small: no kernel"):
        gg.compile(gg.tanh(gg.input("x", 3)), backend_with(gg.add), fallback=False)


def test_a_composite_op_runs_as_the_primitives_that_the_backend_has():
    inputs = Inputs()
    x, xs = inputs(3, 8)
    small = backend_with(gg.add, gg.sub, gg.mul, gg.div, gg.sqr, gg.sqrt, gg.sum_rows)
    plan = gg.compile(gg.norm(x, 0.1), small, fallback=False)
    assert ["SUM_ROWS"] in [step.ops for step in plan.steps]
    assert nmse(inputs.run(plan), graphs.norm(xs, 0.1)) < 1e-12


def test_a_cheap_op_between_two_fallbacks_follows_them():
    plan = gg.compile(gg.tanh(-gg.tanh(gg.input("x", 3))), backend_with(gg.neg))
    assert {step.backend for step in plan.steps} == {"cpu"}


def test_a_state_is_updated_from_another_backend():
    total = gg.state(np.ones(3))
    plan = gg.compile(total + total, backend_with(gg.add), updates={total: gg.sqr(total + total)})
    assert [plan()[0] for _ in range(3)] == [2, 8, 128]


def layers(count):
    weights = np.random.default_rng(0).standard_normal((count, 16, 16), np.float32)
    x, expected = gg.input("x", 16), np.ones(16)
    for at, w in enumerate(weights):
        x, expected = gg.tanh(gg.mul_mat(gg.const(w, name=f"layer.{at}"), x)), np.tanh(w @ expected)
    return x, expected


def matmul_places(plan):
    return [step.backend for step in plan.steps if "MUL_MAT" in step.ops]


def test_weights_fill_each_backend_up_to_its_budget(tuned_backend):
    y, expected = layers(3)
    plan = gg.compile(y, [tuned_backend, "numpy"], budgets={tuned_backend: 2048}, precision="exact")
    assert matmul_places(plan) == [tuned_backend, tuned_backend, "numpy"]
    assert nmse(plan(x=np.ones(16)), expected) < 1e-11
    with pytest.raises(gg.BackendError, match=r"'layer.2' .* needs 1,024 more"):
        gg.compile(y, tuned_backend, budgets={tuned_backend: 2048})


def test_a_pinned_weight_takes_its_matmul_along(tuned_backend):
    y, expected = layers(3)
    plan = gg.compile(y, tuned_backend, pin={"*.1": "numpy"}, precision="exact")
    assert matmul_places(plan) == [tuned_backend, "numpy", tuned_backend]
    assert nmse(plan(x=np.ones(16)), expected) < 1e-11


def test_the_arena_reuses_the_memory_of_dead_values(monkeypatch):
    small, sizes = backend_with(gg.neg), []
    monkeypatch.setattr(
        small, "allocate", lambda n: sizes.append(n) or Buffer(np.zeros(n, "u1"), 0, n)
    )
    y = gg.input("x", 1024)
    for _ in range(50):
        y = -y
    assert gg.compile(y, small)(x=np.ones(1024))[0] == 1
    assert sorted(sizes) == [4096, 2 * 4096]
