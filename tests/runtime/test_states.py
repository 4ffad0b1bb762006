import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ggpy as gg
from ggpy.runtime import discovery
from tests.graphs import compile_on


def test_outputs_see_the_states_as_the_call_found_them(backend):
    total, x = gg.state(np.array([1.0, 2.0])), gg.input("x", 2)
    plan = compile_on(backend, [total, total * 10], updates={total: total + x})
    assert [y.tolist() for y in plan(x=[1, 1])] == [[1, 2], [10, 20]]
    assert [y.tolist() for y in plan(x=[1, 1])] == [[2, 3], [20, 30]]
    assert total.read().tolist() == [3, 4]


@pytest.mark.parametrize("fuse", [True, False])
def test_all_updates_land_together(backend, fuse):
    a, b, c = (gg.state(np.full(3, value, np.float32)) for value in (1, 2, 3))
    plan = compile_on(backend, [], updates={a: b, b: c, c: a[::-1] * 2}, fuse=fuse)
    plan()
    assert [x.read(0) for x in (a, b, c)] == [2, 3, 2]
    plan()
    assert [x.read(0) for x in (a, b, c)] == [3, 2, 4]


def test_a_pool_is_written_in_place_after_it_is_read(backend):
    pool, slot = gg.state(np.arange(12.0).reshape(4, 3)), gg.input("slot", 1, "i32")
    old = gg.get_rows(pool, slot)
    plan = compile_on(backend, old, updates={pool: gg.set_rows(pool, old + 100, slot)})
    assert plan(slot=[2]).tolist() == [[6, 7, 8]]
    assert plan(slot=[2]).tolist() == [[106, 107, 108]]
    assert pool.read(np.s_[:, 0]).tolist() == [0, 3, 206, 9]
    assert all("CPY" not in step.ops for step in plan.steps)


def test_plans_share_a_state_across_backends(backend):
    count = gg.state(np.zeros(2))
    plans = [compile_on(name, count * 1, updates={count: count + 1}) for name in (backend, "numpy")]
    assert [plans[turn % 2]()[0] for turn in range(5)] == [0, 1, 2, 3, 4]


def test_plans_share_one_buffer_for_a_const(backend, monkeypatch):
    device, stored = discovery.backend(backend), []
    store = device.store
    monkeypatch.setattr(device, "store", lambda const: stored.append(const) or store(const))
    w = gg.const(np.ones((32, 32)), dtype="q8_0")
    compile_on(backend, gg.mul_mat(w, gg.input("x", (1, 32))))
    compile_on(backend, gg.get_rows(w, gg.input("ids", 9, "i32")))
    assert stored == [w]


@pytest.mark.parametrize(
    "index", [..., 1, -1, np.s_[1:], np.s_[:, 2], np.s_[::-2, 1:, 0], [2, 0], (0, 1, 1), np.s_[2:2]]
)
@pytest.mark.parametrize("on_device", [False, True])
def test_a_state_is_read_and_written_as_numpy_indexes(backend, index, on_device):
    values = np.arange(24, dtype=np.float32).reshape(3, 4, 2)
    state = gg.state(values)
    plan = compile_on(backend, -state)
    if on_device:
        plan()
    assert np.array_equal(state.read(index), values[index])
    state.write(values[index] * 3 + 1, index)
    values[index] = values[index] * 3 + 1
    assert np.array_equal(plan(), -values)


@pytest.mark.parametrize(
    ("ids", "message"), [([0, 4], "from 0 to 3; got 4"), ([-1, 0], "got -1"), ([2, 2], "2 twice")]
)
def test_bad_ids_are_refused_before_any_state_changes(backend, ids, message):
    pool = gg.state(np.ones((4, 3)))
    written = gg.set_rows(pool, gg.const(np.zeros((2, 3))), gg.input("ids", 2, "i32"))
    plan = compile_on(backend, [], updates={pool: written})
    with pytest.raises(gg.ShapeError, match=f"set_rows: ids .*{message}"):
        plan(ids=ids)
    assert pool.read().all()


def test_a_computed_id_out_of_range_is_an_error(backend):
    plan = compile_on(backend, gg.get_rows(gg.const(np.eye(3)), gg.input("ids", 1, "i32") * 1000))
    assert plan(ids=[0]).tolist() == [[1, 0, 0]]
    with pytest.raises(gg.ShapeError, match="get_rows: ids must be from 0 to 2; got 2000000"):
        plan(ids=[2000])


def test_threads_that_pull_a_state_between_backends_lose_no_update(tuned_backend):
    count = gg.state(np.ones(4))
    plans = [compile_on(name, [], updates={count: count + 1}) for name in ("numpy", tuned_backend)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda turn: plans[turn % 2](), range(600)))
    finally:
        sys.setswitchinterval(interval)
    assert count.read().tolist() == [601] * 4


def test_ctrl_c_waits_until_all_updates_have_landed():
    first, second = gg.state(np.zeros(2)), gg.state(np.zeros(3))

    class Interrupted(gg.HostBackend):
        registry = gg.Registry()

    @Interrupted.registry.runs(gg.add)
    def add(span):
        def launch(a, b):
            if a.shape == first.shape:
                signal.raise_signal(signal.SIGINT)
            return a + b

        return launch

    updates = {first: first + 1, second: second + 1}
    plan = gg.compile([], Interrupted("interrupted"), updates=updates, fallback=False)
    with pytest.raises(KeyboardInterrupt):
        plan()
    assert first.read().all() and second.read().all()


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("kept", ["output", "state"])
def test_a_state_that_is_written_twice_may_keep_its_first_version(backend, kept, fuse):
    pool, checkpoint = gg.state(np.zeros((3, 1))), gg.state(np.zeros((3, 1)))
    x = gg.input("x", (1, 1))
    first = gg.set_rows(pool, x, [0])
    updates = {pool: gg.set_rows(first, x * 2, [1])}
    if kept == "output":
        result = gg.compile(first, backend, fuse, updates, False)(x=[[1]])
    else:
        gg.compile([], backend, fuse, updates | {checkpoint: first}, False)(x=[[1]])
        result = checkpoint.read()
    assert (result.tolist(), pool.read().tolist()) == ([[1], [0], [0]], [[1], [2], [0]])


def test_any_chains_of_writes_give_what_copies_would():
    for seed in range(300):
        rng, x = np.random.default_rng(seed), gg.input("x", (1, 2))
        made = [(gg.state(values), values) for values in rng.integers(99, size=(3, 4, 2)) * 1.0]
        for step in range(rng.integers(1, 7)):
            (tensor, values), row = made[rng.integers(len(made))], rng.integers(4)
            other, others = made[rng.integers(len(made))]
            values = values.copy()
            values[row] = others[0] + step
            made.append((gg.set_rows(tensor, other[:1] + x * step, [int(row)]), values))
        picks = [made[at] for at in rng.integers(len(made), size=5)]
        states, outputs = [state for state, _ in made[:3]], [x, picks[3][0], picks[4][0]]
        plan = gg.compile(outputs, "numpy", updates={s: new for s, (new, _) in zip(states, picks)})
        _, *results = plan(x=[[1, 1]])
        for actual, (_, wanted) in zip([*(state.read() for state in states), *results], picks):
            assert (actual == wanted).all(), seed


def test_an_integer_reaches_an_i32_state_unrounded(backend):
    counter, counters = gg.state(np.int32(0)), gg.state(np.zeros(2, np.int32))
    updates = {counter: 2**24 + 1, counters: gg.set(counters, np.int32(2**24 + 1), 0)}
    gg.compile([], backend, updates=updates)()
    assert (counter.read(), *counters.read()) == (2**24 + 1, 2**24 + 1, 0)
