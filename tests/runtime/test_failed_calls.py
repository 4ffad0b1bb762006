"""A call that fails a check of what it computes changes no state."""

import numpy as np
import pytest

import ggpy as gg
from ggpy_numpy import evaluate
from tests.graphs import compile_on


def refuses_and_keeps(plan, states, **inputs):
    before = [state.read() for state in states]
    with pytest.raises(gg.ShapeError, match="must be"):
        plan(**inputs)
    np.testing.assert_equal([state.read() for state in states], before)


@pytest.mark.parametrize("fuse", [True, False])
def test_a_bad_computed_index_stops_every_update(backend, fuse):
    table, count = gg.state(np.zeros((3, 2))), gg.state([0])
    pool, ones = gg.state(np.zeros((3, 1, 32, 32))), np.ones((2, 1, 1, 32), np.float32)
    ids, slots, lengths = (gg.input(name, 2, "i32") + 1 for name in ("ids", "slots", "lengths"))
    _, new = gg.rwkv_wkv7(*[ones] * 6, pool, slots=slots, lengths=lengths)
    updates = {count: count + 1, table: gg.set_rows(table, np.full((2, 2), 7.0), ids), pool: new}
    plan = compile_on(backend, [], updates=updates, fuse=fuse)
    good = {"ids": [-1, 0], "slots": [1, 0], "lengths": [0, -1]}
    for name in good:
        refuses_and_keeps(plan, updates, **good | {name: [0, 5]})
    refuses_and_keeps(plan, updates, **good | {"ids": [0, 0]})
    refuses_and_keeps(plan, updates, **good | {"slots": [1, 1]})
    plan(**good)
    assert count.read() == 1
    assert table.read()[:, 0].tolist() == [7, 7, 0]
    assert pool.read().mean((1, 2, 3)).tolist() == [0, 0, 1]


def test_an_index_that_depends_on_new_states_is_checked_before_they_land(backend):
    table, pool = gg.state(np.zeros((2, 1))), gg.state(np.zeros((1, 1, 32, 32)))
    x, ones = gg.input("x", (1, 1)), np.ones((1, 1, 1, 32), np.float32)
    written = gg.set_rows(table, x, [1])
    out, new = gg.rwkv_wkv7(ones, ones, ones, ones * written[1], ones * 0, ones, pool)
    picked = gg.get_rows(np.eye(3), gg.cast(out[0, 0, 0, :1] / 32, "i32"))
    plan = compile_on(backend, picked, updates={table: written, pool: new})
    assert plan(x=[[1]]).tolist() == [[0, 1, 0]]
    refuses_and_keeps(plan, [table, pool], x=[[2]])
    assert plan(x=[[1]]).tolist() == [[0, 0, 1]]


def test_an_index_from_another_backend_is_checked_first(tuned_backend):
    table, offset = gg.state(np.zeros((3, 1)), name="table"), gg.const([1], name="offset")
    written = gg.set_rows(table, np.ones((1, 1)), gg.input("ids", 1, "i32") + offset)
    pin = {"offset": "numpy", "table": tuned_backend}
    plan = gg.compile([], [tuned_backend, "numpy"], updates={table: written}, pin=pin)
    assert {step.backend for step in plan.steps} == {"numpy", tuned_backend}
    refuses_and_keeps(plan, [table], ids=[2])
    plan(ids=[1])
    assert table.read().tolist() == [[0], [0], [1]]


def test_a_table_with_computed_ids_still_changes_in_place():
    table = gg.state(np.zeros((2**16, 8)))
    written = gg.set_rows(table, gg.input("x", (1, 8)), gg.input("ids", 1, "i32") + 1)
    budgets = {"numpy": table.nbytes + 4096}  # which leaves no room for a copy
    plan = compile_on("numpy", [], updates={table: written}, budgets=budgets)
    assert [step.ops for step in plan.steps] == [["ADD"], ["SET_ROWS"]]


def test_ids_that_are_known_to_be_in_range_are_not_fetched(monkeypatch):
    total = gg.state(np.zeros((2, 1)))
    ids = gg.top_k(gg.input("x", 4), 2) * 2 + 1
    plan = compile_on("numpy", [], updates={total: gg.get_rows(np.arange(8.0)[:, None], ids)})
    with monkeypatch.context() as patch:
        patch.delattr(gg.Backend, "fetch")
        plan(x=[0, 5, 1, 9])
    assert total.read().tolist() == [[7], [3]]


def test_the_reference_refuses_the_indices_that_a_plan_refuses():
    rows = gg.get_rows(np.eye(3), gg.input("ids", 1, "i32") + 1)
    with pytest.raises(gg.ShapeError, match="from 0 to 2; got 3"):
        evaluate(rows, {"ids": [2]})
