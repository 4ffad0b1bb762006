import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ggpy as gg
from ggpy.fusion import region
from ggpy.fusion.region import Region
from tests.graphs import Inputs, compile_on, patterns_of
from tests.measures import nmse

X = gg.input("x", (2, 3))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "'x' is missing; it takes x"),
        ({"x": np.ones((2, 3)), "y": 1}, "'y' is unknown"),
        ({"x": np.ones((3, 2))}, r"input 'x': expected the shape \(2, 3\), got \(3, 2\)"),
        ({"x": "text"}, "expected real numbers, got str"),
        ({"x": np.ones((2, 3), complex)}, "expected real numbers"),
        ({"x": [[1, 2, 3], [4]]}, "expected an array of numbers"),
    ],
)
def test_a_bad_input_is_named(inputs, message):
    with pytest.raises(gg.ShapeError, match=message):
        gg.compile(-X, "numpy")(**inputs)


@pytest.mark.parametrize("value", [0.5, 2**31, np.nan])
def test_an_integer_input_is_never_rounded(value):
    with pytest.raises(gg.ShapeError, match="expected 32-bit integers"):
        gg.compile(-gg.input("ids", 1, "i32"), "numpy")(ids=[value])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backend": "tpu"}, "unknown backend 'tpu'; installed: .*numpy"),
        ({"backend": "numpy:1"}, "only one numpy device"),
        ({"backend": "cuda:first"}, "unknown backend"),
        ({"backend": []}, "empty"),
        ({"precision": "half"}, "'fast' or 'exact'"),
        ({"threads": 0}, "threads must be"),
        ({"fuse": ["lurp"]}, "unknown pattern 'lurp'; known: .*lerp"),
        ({"patterns": [len]}, "made by @gg.pattern"),
        ({"updates": {X: X}}, "only a gg.state"),
        ({"updates": {gg.state(np.ones(2)): X}}, r"cannot be updated to the shape \(2, 3\)"),
        ({"outputs": np.ones(2)}, "outputs must be tensors"),
        ({"outputs": [X, gg.input("x", 5)]}, "two inputs have one name"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises(gg.Error, match=message):
        gg.compile(**{"outputs": -X, "backend": "numpy"} | arguments)


def test_outputs_are_the_callers_own(backend):
    w = gg.const(np.ones((2, 3)))
    plan = compile_on(backend, [X * w, X, w, X.T, X[:0] * 2])
    first = plan(x=np.arange(6).reshape(2, 3))
    for output in plan(x=np.zeros((2, 3))):
        output[...] = -1
    assert [y.tolist() for y in first[:2]] == [[[0, 1, 2], [3, 4, 5]]] * 2
    assert first[3].tolist() == [[0, 3], [1, 4], [2, 5]]
    assert first[4].shape == (0, 3)
    assert plan(x=np.ones((2, 3)))[2].all()


def test_an_input_may_come_through_dlpack(backend):
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    assert compile_on(backend, -X)(x=Foreign(np.ones((2, 3)))).tolist() == [[-1] * 3] * 2


def test_threads_may_share_a_plan(backend):
    plan = compile_on(backend, gg.sum_rows(X * 2))
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda n: plan(x=np.full((2, 3), n))[0, 0], range(200))
    assert list(results) == [6 * n for n in range(200)]


def test_unfused_is_a_span_for_each_op_and_views_run_nothing(backend):
    y = gg.silu(X + 1).reshape(3, 2)[1:] * gg.silu(1 + X)[0, :2]
    plan = compile_on(backend, y, fuse=False)
    assert [(s.pattern, s.ops) for s in plan.steps] == [
        (None, [op]) for op in ("ADD", "SILU", "MUL")
    ]


def test_a_very_wide_graph_grows_few_regions(monkeypatch):
    seeds = []
    monkeypatch.setattr(region, "Region", lambda *given: seeds.append(given) or Region(*given))
    total = x = gg.exp(X)
    for factor in range(150):
        total = total + gg.relu(gg.mul_mat(gg.const(np.eye(3) * factor), x))
    plan = gg.compile(total, "cpu")
    assert 0 < len(seeds) < 450
    assert nmse(plan(x=np.zeros((2, 3))), np.full((2, 3), 1 + sum(range(150)))) < 1e-12


@pytest.mark.parametrize(("rows", "launches"), [(4, 1), (8192, 6)])
def test_stores_share_a_launch_unless_that_keeps_large_values_alive(rows, launches):
    x, ids = gg.input("x", (rows, 64)), gg.input("ids", (1,), "i32")
    updates = {}
    for _ in range(6):
        x = gg.mul_mat(gg.const(np.eye(64)), x)
        state = gg.state(np.zeros((2, 64)))
        updates[state] = gg.set_rows(state, gg.get_rows(x, ids), ids)
    plan = gg.compile(x, "cpu", updates=updates)
    assert sum("SET_ROWS" in step.ops for step in plan.steps) == launches


def test_a_very_deep_graph_compiles(backend):
    y = X
    for _ in range(5000):
        y = y + 1
    assert compile_on(backend, y)(x=np.zeros((2, 3)))[1, 2] == 5000


def test_a_costly_value_is_not_computed_again_for_every_row(tuned_backend):
    w = gg.input("w", 4096)
    for _ in range(12):
        w = gg.tanh(w)
    plan = compile_on(tuned_backend, gg.input("x", (4096, 4096)) * w)
    assert [step.ops for step in plan.steps] == [["TANH"] * 12, ["MUL"]]


def test_spans_that_would_wait_for_each_other_are_not_both_fused(tuned_backend):
    inputs = Inputs()
    (x, xs), (y, ys), (w, ws) = inputs(8, 8), inputs(8, 8), inputs(8, 8)
    a, b = gg.tanh(x), gg.tanh(y)
    plan = compile_on(
        tuned_backend, [a + gg.mul_mat(w, b), b + gg.mul_mat(w, a)], fuse=["row_program"]
    )
    a, b = np.tanh(xs), np.tanh(ys)
    assert patterns_of(plan).count("row_program") == 1
    assert nmse(inputs.run(plan), [a + b @ ws.T, b + a @ ws.T]) < 1e-12


def test_importing_ggpy_loads_no_library_but_numpy():
    code = (
        "import sys, numpy; known = set(sys.modules); import ggpy; print(*set(sys.modules) - known)"
    )
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    packages = {name.split(".")[0] for name in loaded.stdout.split()}
    assert packages - sys.stdlib_module_names - {"numpy", "_missing_stdlib_info"} == {"ggpy"}
