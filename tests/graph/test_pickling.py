"""Graphs and states survive copies and pickles."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

import ggpy as gg
from ggpy.graph.op import OPS
from ggpy.graph.ops.attention import EXTENDED
from tests.graphs import compile_on


def pickled(x):
    return pickle.loads(pickle.dumps(x))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickled])
def test_a_copy_of_a_state_keeps_the_values_of_that_moment(backend, duplicate):
    state = gg.state([3, 4], name="count")
    count = compile_on(backend, [], updates={state: state + 1})
    before = duplicate(state)
    count()
    after = duplicate(state)
    count()
    compile_on(backend, [], updates={after: after * 10})()
    assert [x.read().tolist() for x in (before, after, state)] == [[3, 4], [40, 50], [5, 6]]
    assert (after.name, after.dtype) == ("count", "i32")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_deep_graph_keeps_its_shared_nodes_and_its_states(duplicate):
    total = gg.state([0.0])
    y = half = gg.input("x", 1) + total
    for step in range(1200):
        y = y + 1
        half = y if step == 599 else half
    y, updates = duplicate((y - half, {total: half}))
    plan = gg.compile(y, "numpy", updates=updates, fuse=False)
    assert sum(step.ops == ["ADD"] for step in plan.steps) == 1201
    assert plan(x=[2]) == 600
    assert [x.read() for x in (*updates, total)] == [602, 0]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickled])
def test_a_copy_of_a_tensor_computes_the_same(duplicate):
    y = duplicate(gg.input("x", 2)[::-1] * duplicate(gg.const([2, 3])))
    assert gg.compile(y, "numpy")(x=[1, 10]).tolist() == [20, 3]


def test_every_op_is_loaded_as_itself():
    ops = [*OPS.values(), EXTENDED, gg.input("x", 2).op, gg.input("x", 2)[1:].op]
    assert pickled(ops) == copy.deepcopy(ops) == ops


def test_another_process_runs_a_pickled_graph():
    weights = [
        gg.const(np.full((2, 32), 127), "q8_0"),
        gg.const(np.full((2, 32), 2), "bf16"),
        gg.const(lambda: np.ones((2, 32)), "f16", (2, 32)),
    ]
    y = sum(gg.mul_mat(w, gg.input("x", 64)[::2]) for w in weights)
    program = (
        "import pickle, sys; y = pickle.load(sys.stdin.buffer); import ggpy;"
        "print(ggpy.compile(y, 'numpy')(x=[1, 9] * 32).tolist(), end='')"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], input=pickle.dumps(y))
    assert printed == b"[4160.0, 4160.0]"


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickled])
def test_a_plan_says_that_it_cannot_be_pickled(duplicate):
    with pytest.raises(gg.Error, match="cannot be pickled or copied"):
        duplicate(gg.compile(-gg.input("x", 1), "numpy"))
