import numpy as np
import pytest

import ggpy as gg
from tests.graphs import Inputs, compile_on
from tests.measures import nmse


def attend(q, k, v, mask):
    """One sequence: q [heads, tokens, size], k and v [kv_heads, keys, size]."""
    k, v = (x.astype(np.float64).repeat(len(q) // len(k), 0) for x in (k, v))
    weights = np.exp(q @ k.swapaxes(1, 2) / np.sqrt(q.shape[-1]) + mask)
    return (weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300) @ v).swapaxes(0, 1)


def test_rounding_does_not_pile_up_over_a_long_cache_that_repeats(need):
    inputs = Inputs()
    q, qs = inputs(1, 2, 1, 32)
    ks, vs = inputs.rng.standard_normal((2, 1, 1, 16, 32), np.float32)
    k, v = (inputs.of(np.tile(x, (1, 1, 8192, 1))) for x in (ks, vs))
    plan = compile_on(need("cpu"), gg.flash_attn_ext(q, k, v))
    assert nmse(inputs.run(plan), [attend(qs[0], ks[0], vs[0], 0)]) < 1e-9


@pytest.mark.parametrize(("size", "value_size"), [(64, 64), (10, 37)])
@pytest.mark.parametrize("tokens", [1, 21])
def test_a_masked_key_counts_for_nothing(backend, tokens, size, value_size):
    inputs = Inputs()
    (q, qs), (k, ks), (v, vs) = (
        inputs(2, 6, tokens, size),
        inputs(2, 2, 300, size),
        inputs(2, 2, 300, value_size),
    )
    mask = np.where(inputs.rng.random((tokens, 300)) < 0.5, -np.inf, 0.25).astype(np.float32)
    mask[1:2] = -np.inf
    plan = compile_on(backend, gg.flash_attn_ext(q, k, v, inputs.of(mask)))
    assert nmse(inputs.run(plan), [attend(*own, mask) for own in zip(qs, ks, vs)]) < 1e-11


@pytest.mark.parametrize("tokens", [1, 5])
def test_each_call_reads_its_own_slots_up_to_its_own_lengths(backend, tokens):
    inputs, filled = Inputs(), [40, 7, 290]
    cache = inputs.rng.standard_normal((2, 3, 320, 2, 32)).astype(np.float16)
    for slot, length in enumerate(filled):
        cache[:, slot, length:] = np.nan
    k, v = (gg.state(half).transpose(0, 2, 1, 3) for half in cache)
    q, qs = inputs(2, 4, tokens, 32)
    slots, lengths = gg.input("slots", 2, "i32"), gg.input("lengths", 2, "i32")
    positions = gg.input("positions", (2, tokens), "i32")
    out = gg.flash_attn_ext(q, k, v, slots=slots, lengths=lengths, positions=positions)
    plan = compile_on(backend, out)
    for named in ([2, 0], [1, 2], [2, 0]):
        counts = np.take(filled, named)
        places = counts[:, None] - 3 + np.arange(tokens)  # the last tokens are padding
        expected = []
        for own, slot, count, last in zip(qs, named, counts, places):
            causal = np.where(np.arange(count) <= last[:, None], 0, -np.inf)
            expected.append(attend(own, *cache[:, slot, :count].swapaxes(1, 2), causal))
        actual = plan(**inputs.values, slots=named, lengths=counts, positions=places)
        assert nmse(actual, expected) < 1e-11


def test_one_plan_serves_any_sequences_tokens_and_keys(backend):
    sequences, tokens, keys = gg.dim("sequences", 8), gg.dim("tokens", 256), gg.dim("keys", 4096)
    k, v = (gg.input(name, (sequences, keys, 2, 32), "f16").transpose(0, 2, 1, 3) for name in "kv")
    q, mask = gg.input("q", (sequences, 4, tokens, 32)), gg.input("mask", (tokens, keys))
    plan = compile_on(backend, gg.flash_attn_ext(q, k, v, mask), precision="fast")
    rng = np.random.default_rng(0)
    for count, length, cached in [(1, 1, 1), (3, 2, 700), (2, 67, 90)]:
        qs, masks = rng.standard_normal((count, 4, length, 32)), rng.random((length, cached))
        ks, vs = rng.standard_normal((2, count, cached, 2, 32)).astype(np.float16)
        expected = [attend(*own, masks) for own in zip(qs, ks.swapaxes(1, 2), vs.swapaxes(1, 2))]
        assert nmse(plan(q=qs, k=ks, v=vs, mask=masks), expected) < 1e-6
    assert not plan.has_fixed_shapes
