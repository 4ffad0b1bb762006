"""The attention kernels, at sizes where each path is chosen. They need a GPU."""

import numpy as np
import pytest

import ggpy as gg
from tests.backends.cuda.launches import names
from tests.backends.test_attention import attend
from tests.backends.test_paged_attention import Step
from tests.graphs import Inputs, compile_on
from tests.measures import nmse


@pytest.mark.parametrize("precision", ["exact", "fast"])
@pytest.mark.parametrize(
    ("tokens", "size", "value_size"), [(1, 64, 64), (1, 576, 512), (3, 256, 256), (150, 80, 48)]
)
def test_attention_splits_a_long_cache(gpu, launched, tokens, size, value_size, precision):
    inputs, filled = Inputs(), np.array([2900, 151], np.int32)
    k, v = (
        inputs.rng.standard_normal((2, 2, 3000, n)).astype(np.float16) for n in (size, value_size)
    )
    for slot, length in enumerate(filled):
        k[slot, :, length:] = v[slot, :, length:] = np.nan
    q, qs = inputs(2, 6, tokens, size, scale=1e6)  # past the range of f16
    places = (filled[:, None] - tokens + np.arange(tokens)).astype(np.int32)
    mask = np.where(inputs.rng.random((tokens, 3000)) < 0.3, -np.inf, 0.25).astype(np.float32)
    out = gg.flash_attn_ext(
        q, gg.state(k), gg.state(v), inputs.of(mask), 1e-6 / size**0.5, positions=inputs.of(places)
    )
    expected = [
        attend(
            own / 1e6,
            k[slot, :, :count],
            v[slot, :, :count],
            np.where(np.arange(count) <= last[:, None], mask[:, :count], -np.inf),
        )
        for slot, (own, count, last) in enumerate(zip(qs, filled, places))
    ]
    result = inputs.run(compile_on(gpu, out, precision=precision))
    # Rounding both the queries and the weights to 11 bits costs about 1e-7.
    assert nmse(result, expected) < (1e-11 if precision == "exact" else 1e-6)
    assert names(launched)[0] == ("flash" if precision == "fast" else "attention")
    if gpu.gpu.sm_count > 60 and (precision == "fast" or tokens < 150):
        assert names(launched)[1:] == ["attention_join"]


def caches(inputs, kv_heads, keys, size, value_size):
    """Where V is narrower, it is the start of K, as in MLA."""
    ks, vs = inputs.rng.standard_normal((2, 1, kv_heads, keys, size)).astype(np.float16)
    k = gg.state(ks)
    if value_size < size:
        return k, k[..., :value_size], ks, ks[..., :value_size]
    return k, gg.state(vs), ks, vs


def causal(tokens, keys):
    places = np.arange(keys - tokens, keys, dtype=np.int32)
    return places[None], np.where(np.arange(keys) <= places[:, None], 0, -np.inf)


HEADS = [(16, 16), (64, 64), (96, 96), (128, 128), (256, 256), (192, 128), (576, 512)]


@pytest.mark.parametrize(("size", "value_size"), HEADS)
def test_a_long_prefill_is_right_and_a_nan_reaches_only_later_tokens(
    gpu, launched, size, value_size
):
    """There are more items of work than SMs, so a block takes several."""
    inputs, tokens, keys, spoilt = Inputs(), 3301, 3400, 3250
    k, v, ks, vs = caches(inputs, 2, keys, size, value_size)
    (q, qs), (places, mask) = inputs(1, 8, tokens, size, scale=3), causal(tokens, keys)
    plan = compile_on(
        gpu, gg.flash_attn_ext(q, k, v, positions=inputs.of(places)), precision="fast"
    )
    some = np.r_[0:tokens:37, spoilt - 100, tokens - 1]
    expected, result = attend(qs[0][:, some], ks[0], vs[0], mask[some]), inputs.run(plan)[0]
    assert max(map(nmse, result[some], expected)) < 1e-5
    if size < 576 or gpu.gpu.shared_bytes > 200 << 10:
        assert names(launched) == ["flash"]

    vs[0, :, spoilt, 1] = np.nan
    v.base.write(ks if v.base is k else vs)
    sees, again = places[0] >= spoilt, inputs.run(plan)[0]
    assert (again[~sees] == result[~sees]).all()
    assert np.isnan(again[sees, :, 1]).all()


@pytest.mark.parametrize(("heads", "transposed"), [(2, False), (70, True)])
def test_a_mask_hides_keys_in_blocks_of_every_size(gpu, launched, heads, transposed):
    """The more heads, the more warpgroups a block has."""
    inputs, tokens = Inputs(), 197
    k, v, ks, vs = caches(inputs, 1, tokens, 64, 64)
    q, qs = inputs(1, heads, tokens, 64)
    mask = inputs.rng.standard_normal((tokens, tokens), np.float32)
    mask[mask < -0.5] = -np.inf
    given = inputs.of(mask.T.copy()).T if transposed else inputs.of(mask)
    result = inputs.run(compile_on(gpu, gg.flash_attn_ext(q, k, v, given), precision="fast"))
    assert nmse(result[0], attend(qs[0], ks[0], vs[0], mask)) < 1e-6
    assert names(launched) == ["flash"]


@pytest.mark.parametrize("precision", ["exact", "fast"])
@pytest.mark.parametrize(("tokens", "keys"), [(1, 2000), (70, 70)])
@pytest.mark.parametrize("cap", [0, 4])
def test_sinks_and_a_soft_cap_run_in_the_attention_kernel(
    gpu, launched, cap, tokens, keys, precision
):
    inputs, sinks = Inputs(), np.array([-np.inf, 0.5, 6, 40], np.float32)
    k, v, ks, vs = caches(inputs, 1, keys, 64, 64)
    (q, qs), (places, mask) = inputs(1, 4, tokens, 64, scale=3), causal(tokens, keys)
    extras = {"logit_softcap": cap, "sinks": gg.const(sinks), "positions": inputs.of(places)}
    result = inputs.run(compile_on(gpu, gg.flash_attn_ext(q, k, v, **extras), precision=precision))
    scores = qs[0] @ ks[0, 0].T.astype(float) / 8
    weights = np.exp((cap * np.tanh(scores / cap) if cap else scores) + mask)
    totals = weights.sum(-1, keepdims=True) + np.exp(sinks.astype(float))[:, None, None]
    errors = map(nmse, result[0].swapaxes(0, 1), weights / totals @ vs[0, 0])
    assert max(errors) < (1e-11 if precision == "exact" else 1e-5)
    first = "attention" if precision == "exact" else "flash"
    assert names(launched) == [first, "attention_join"][: 1 + (tokens == 1)]


@pytest.mark.parametrize(("window", "q8"), [(None, False), (None, True), (3000, False)])
def test_a_long_sequence_is_split_even_beside_a_prompt_and_many_others(gpu, launched, window, q8):
    lengths, counts = [9000, *range(1, 700, 7), 2500], [2, *[1] * 100, 1500]
    step = Step(lengths, counts, 3100, 1024, 128, window, q8)
    result = compile_on(gpu, step.graph(), precision="fast")(**step.inputs)
    assert max(map(nmse, result[0], step.expected[0])) < 1e-5
    assert names(launched).count("flash") == 2
    if gpu.gpu.sm_count > 60:
        assert names(launched)[-1] == "attention_join"
