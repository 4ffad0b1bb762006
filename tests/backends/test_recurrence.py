import numpy as np
import pytest

import ggpy as gg
from tests import graphs
from tests.graphs import Inputs, compile_on, patterns_of
from tests.measures import nmse
from tests.weights import random_weight


def vectors(inputs, *shape):
    scales = [1, 0.5, 1, 1, shape[-1] ** -0.5, shape[-1] ** -0.5]
    return zip(*(inputs(*shape, scale=scale) for scale in scales))


@pytest.mark.parametrize("tokens", [1, 19])
@pytest.mark.parametrize("size", [1, 10, 64, 128])
def test_slots_change_in_place_and_padding_changes_nothing(backend, size, tokens):
    inputs = Inputs()
    start = inputs.rng.standard_normal((5, 2, size, size)).astype(np.float32)
    start[1] = np.nan  # a slot that nobody names
    pool, expected_pool = gg.state(start), start.astype(np.float64)
    tensors, values = vectors(inputs, 3, tokens, 2, size)
    slots, lengths = gg.input("slots", 3, "i32"), gg.input("lengths", 3, "i32")
    out, new_pool = gg.rwkv_wkv7(*tensors, pool, slots=slots, lengths=lengths)
    plan = compile_on(backend, out, updates={pool: new_pool}, threads=8)
    assert [step.ops for step in plan.steps] == [["RWKV_WKV7"]]
    for named, counts in [([4, 0, 2], [tokens, 0, 1]), ([2, 3, 4], [tokens // 2, tokens, tokens])]:
        expected = np.zeros(out.shape)
        for at, (slot, count) in enumerate(zip(named, counts)):
            own = (x[at, :count] for x in values)
            expected[at, :count], expected_pool[slot] = graphs.wkv7(*own, expected_pool[slot])
        assert nmse(plan(**inputs.values, slots=named, lengths=counts), expected) < 1e-11
        assert nmse(pool.read([0, 2, 3, 4]), expected_pool[[0, 2, 3, 4]]) < 1e-11
    assert np.isnan(pool.read(1)).all()


def test_a_state_that_is_not_updated_keeps_its_values(backend):
    inputs = Inputs()
    start = inputs.rng.standard_normal((1, 2, 16, 16)).astype(np.float32)
    state = gg.state(start)
    tensors, values = vectors(inputs, 1, 3, 2, 16)
    plan = compile_on(backend, gg.rwkv_wkv7(*tensors, state))
    expected = graphs.wkv7(*(x[0] for x in values), start[0])
    for _ in range(2):
        assert all(nmse(a[0], b) < 1e-12 for a, b in zip(inputs.run(plan), expected))
    assert np.array_equal(state.read(), start)


@pytest.mark.parametrize("tokens", [1, 11])
def test_a_recurrence_fuses_with_its_per_head_programs(tuned_backend, tokens):
    inputs, shape = Inputs(), (2, tokens, 3, 64)
    (r, _, k, v, a, _), (rs, _, ks, vs, as_, _) = vectors(inputs, *shape)
    (low, lows), (up, ups) = (
        inputs(2, tokens, 24, scale=0.2),
        random_weight(inputs.rng, "f16", (192, 24)),
    )
    state = gg.state(np.zeros((2, 3, 64, 64)))
    decay, unit = gg.sigmoid(gg.mul_mat(up, low)).reshape(shape), gg.l2_norm(a, 1e-12)
    out, new_state = gg.rwkv_wkv7(r, decay, k, v, -unit, unit * 0.5, state)
    y = gg.norm(out, 1e-3) + v * gg.sum_rows(k * r)
    plan = compile_on(tuned_backend, y, updates={state: new_state})

    decays = graphs.sigmoid(lows @ ups.T).reshape(shape)
    units = as_ / np.linalg.norm(as_, axis=-1, keepdims=True)
    each = zip(rs, decays, ks, vs, -units, units * 0.5, np.zeros(state.shape))
    outs, states = map(np.stack, zip(*(graphs.wkv7(*sequence) for sequence in each)))
    assert patterns_of(plan)[-1] == "recurrence_program"
    assert {"L2_NORM", "NORM", "SUM_ROWS"} <= set(plan.steps[-1].ops)
    assert tokens > 1 or len(plan.steps) == 1
    assert (
        nmse(inputs.run(plan), graphs.norm(outs, 1e-3) + vs * (ks * rs).sum(-1)[..., None]) < 1e-11
    )
    assert nmse(state.read(), states) < 1e-11
