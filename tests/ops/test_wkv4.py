"""`rwkv_wkv4` against its definition: a softmax over all the tokens so far."""

import numpy as np
import pytest

import ggpy as gg
from tests.measures import nmse


def softmax_average(k, v, tf, td):
    out = np.empty(k.shape)
    for token in range(len(k)):
        ages = np.arange(token)[::-1, None]
        scores = np.vstack([k[:token] + ages * td, k[token] + tf])
        odds = np.exp(scores - scores.max(0))
        out[token] = (odds * v[: token + 1]).sum(0) / odds.sum(0)
    return out


@pytest.mark.parametrize("centre", [0, 200, -200], ids=["plain", "overflow", "underflow"])
def test_two_calls_from_a_zero_state_average_all_their_tokens(backend, centre):
    random = np.random.default_rng(0)
    k, v = random.normal(centre, 3, (12, 20)), random.normal(size=(12, 20))
    tf, td = random.normal(size=20), -np.exp(random.normal(size=20))
    state = gg.state(np.zeros((1, 3, 20), np.float32))
    out, new = gg.rwkv_wkv4(gg.input("k", (1, 6, 20)), gg.input("v", (1, 6, 20)), tf, td, state)
    plan = gg.compile(out, backend, updates={state: new}, fallback=False)
    halves = [plan(k=k[None, at : at + 6], v=v[None, at : at + 6])[0] for at in (0, 6)]
    assert nmse(np.vstack(halves), softmax_average(k, v, tf, td)) < 1e-9
    assert [(step.backend, list(step.ops)) for step in plan.steps] == [(backend, ["RWKV_WKV4"])]


def test_a_state_without_its_three_rows_is_refused():
    x, row = gg.input("x", (1, 2, 8)), np.zeros(8)
    with pytest.raises(gg.ShapeError, match=r"rwkv_wkv4: state must have the shape \(1, 3, 8\)"):
        gg.rwkv_wkv4(x, x, row, row, x)
