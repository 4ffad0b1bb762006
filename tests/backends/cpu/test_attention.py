import numpy as np
import pytest

import ggpy as gg
from tests.backends.test_paged_attention import Step
from tests.measures import nmse
from tests.weights import FLOATS


def attention(q, k, v, mask, seen):
    """For one sequence, in which token t sees `seen[t]` keys."""
    out = np.zeros((q.shape[1], q.shape[0], v.shape[-1]))
    for head, token in np.ndindex(q.shape[:2]):
        shown = np.flatnonzero(mask[token, : seen[token]] > -np.inf)
        keys, values = (x[head * len(k) // len(q), shown].astype(float) for x in (k, v))
        weights = np.exp(keys @ q[head, token] / np.sqrt(q.shape[-1]) + mask[token, shown])
        out[token, head] = weights @ values / (weights.sum() or 1)
    return out


@pytest.mark.parametrize("tokens", [1, 37])
@pytest.mark.parametrize(("dtype", "size", "value_size"), [("f16", 64, 64), ("bf16", 19, 75)])
def test_attention_reads_only_the_keys_that_each_token_sees(
    compiled, tokens, dtype, size, value_size
):
    rng = np.random.default_rng(0)
    q = rng.standard_normal((2, 6, tokens, size)).astype(np.float32)
    k, v = (rng.standard_normal((3, 600, 2, n)).astype(FLOATS[dtype]) for n in (size, value_size))
    mask = np.where(rng.random((tokens, 600)) < 0.2, -np.inf, rng.random((tokens, 600)))
    slots, lengths = np.array([2, 0]), np.array([530, 20])
    positions = np.stack([np.arange(tokens) + 500, np.arange(tokens)])
    k[2, 530:] = v[2, 530:] = k[0, 20:] = v[0, 20:] = np.nan
    v[2, 520] = np.nan  # seen by the last tokens alone
    indices = {"slots": slots, "lengths": lengths, "positions": positions}
    y = gg.flash_attn_ext(
        gg.const(q),
        *(gg.const(x).transpose(0, 2, 1, 3) for x in (k, v)),
        gg.const(mask),
        **{name: gg.const(x) for name, x in indices.items()},
    )
    plan = compiled(y)
    assert [step.ops for step in plan.steps] == [["FLASH_ATTN_EXT"]]
    for at, actual in enumerate(plan()):
        keys, values = (x[slots[at]].swapaxes(0, 1) for x in (k, v))
        expected = attention(q[at], keys, values, mask, np.minimum(positions[at] + 1, lengths[at]))
        np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
        assert nmse(np.nan_to_num(actual), np.nan_to_num(expected)) < 1e-11


def test_pages_of_q8_are_decoded_for_any_number_of_lanes(compiled):
    step = Step([300, 40], [1, 29], 23, 32, window=70, q8=True)
    assert nmse(compiled(step.graph())(**step.inputs), step.expected) < 1e-11


@pytest.mark.parametrize("tokens", [25, 48, 49])
def test_attention_that_is_not_causal_takes_larger_blocks_of_queries(tokens):
    rng = np.random.default_rng(0)
    q, k, v = (
        rng.standard_normal((heads, count, 19)).astype(np.float32)
        for heads, count in [(32, tokens), (16, 270), (16, 270)]
    )
    actual = gg.compile(gg.flash_attn_ext(*(gg.const(x[None]) for x in (q, k, v))), "cpu")()
    assert nmse(actual[0], attention(q, k, v, np.zeros((tokens, 270)), [270] * tokens)) < 1e-11
