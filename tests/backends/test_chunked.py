"""The chunked kernels, against each rule applied a token at a time in float64."""

import numpy as np
import pytest

import ggpy as gg
from tests import graphs
from tests.graphs import Inputs, compile_on, patterns_of
from tests.measures import nmse
from tests.recurrences import GATES, Recurrence, delta_net, forms_of
from tests.weights import random_weight

RULES = ["gdn", "kda", "wkv7", "wkv6"]
LIMITS = {"exact": 1e-11, "fast": 1e-8}  # 16 bits are kept of each factor


def in_chunks(case, backend, precision="exact"):
    plan = case.compile(backend, form="chunked", precision=precision, threads=8)
    assert forms_of(plan) == ["chunked"] and len(plan.steps) == 1
    return plan


@pytest.mark.parametrize("precision", LIMITS)
@pytest.mark.parametrize("rule", RULES)
def test_chunks_are_right_for_any_decay_and_skip_padding(tuned_backend, rule, precision):
    for gate in GATES:
        case = Recurrence(rule, (4, 150, 2, 64), gate, lengths=[150, 0, 97, 16])
        plan = in_chunks(case, tuned_backend, precision)
        for _ in range(2):  # the second call starts from the first one's states
            assert case.error(plan) < LIMITS[precision], gate


@pytest.mark.parametrize("size", [1, 20, 128])
@pytest.mark.parametrize("rule", RULES)
def test_chunks_take_any_number_of_tokens_and_size_of_head(tuned_backend, rule, size):
    for tokens in (1, 15, 16, 17, 200):
        case = Recurrence(rule, (2, tokens, 3, size))
        assert case.error(in_chunks(case, tuned_backend, "fast")) < LIMITS["fast"], tokens


@pytest.mark.parametrize("grouped", [False, True])
def test_chunks_share_key_heads_in_either_order(tuned_backend, grouped):
    case = Recurrence("gdn", (2, 40, 6, 32), key_heads=2, grouped=grouped)
    assert case.error(in_chunks(case, tuned_backend)) < LIMITS["exact"]


@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_fast_chunks_keep_the_range_of_f32(tuned_backend, scale):
    inputs, shape = Inputs(), (1, 40, 2, 32)
    (q, qs), (k, ks) = inputs(*shape), inputs(*shape, scale=0.15)
    (v, vs), (g, gs) = inputs(*shape, scale=scale), inputs(1, 40, 2, 1, scale=0.01)
    beta, state = np.full(g.shape, 0.5), np.zeros((1, 2, 32, 32))
    out, _ = gg.gated_delta_net(q, k, v, g, gg.const(beta), gg.const(state))
    plan = compile_on(tuned_backend, out, form="chunked", precision="fast")
    expected, _ = delta_net(qs[0], ks[0], vs[0], gs[0], beta[0], state[0])
    assert forms_of(plan) == ["chunked"]
    assert nmse(inputs.run(plan)[0], expected) < LIMITS["fast"]


def test_chunks_fuse_with_the_programs_of_each_head(tuned_backend):
    inputs, shape = Inputs(), (2, 110, 3, 64)
    (q, k, v, z), (qs, ks, vs, zs) = zip(*(inputs(*shape) for _ in range(4)))
    (low, lows), (beta, betas) = inputs(2, 110, 24, scale=0.2), inputs(2, 110, 3, 1)
    up, ups = random_weight(inputs.rng, "f16", (192, 24))
    state = gg.state(np.zeros((2, 3, 64, 64)))
    g = -gg.sigmoid(gg.mul_mat(up, low)).reshape(shape)
    out, new_state = gg.gated_delta_net(q, gg.l2_norm(k, 1e-12), v, g, gg.sigmoid(beta), state)
    y = gg.rms_norm(out, 1e-6) * gg.sigmoid(z) + v
    plan = compile_on(tuned_backend, y, updates={state: new_state}, form="chunked")

    gs = -graphs.sigmoid(lows @ ups.T).reshape(shape)
    units = ks / np.linalg.norm(ks, axis=-1, keepdims=True)
    each = zip(qs, units, vs, gs, graphs.sigmoid(betas), np.zeros(state.shape))
    outs, states = map(np.stack, zip(*(delta_net(*sequence) for sequence in each)))
    assert (patterns_of(plan)[-1], plan.steps[-1].form) == ("recurrence_program", "chunked")
    assert {"L2_NORM", "RMS_NORM"} <= set(plan.steps[-1].ops)
    expected = graphs.rms_norm(outs, 1e-6) * graphs.sigmoid(zs) + vs
    assert nmse(inputs.run(plan), expected) < LIMITS["exact"]
    assert nmse(state.read(), states) < LIMITS["exact"]
