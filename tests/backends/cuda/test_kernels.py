"""Each kernel that the backend chooses by size, at a size where it is chosen. They need a GPU."""

import dataclasses
import re

import numpy as np
import pytest

import ggpy as gg
from ggpy.runtime import discovery
from ggpy_cuda import CudaBackend
from tests import graphs
from tests.backends.test_attention import attend
from tests.backends.test_chunked import LIMITS, RULES, in_chunks
from tests.backends.test_matmul import limit
from tests.backends.test_recurrence import vectors
from tests.graphs import Inputs, compile_on
from tests.measures import nmse
from tests.recurrences import Recurrence
from tests.weights import random_weight


def names(launched):
    return [launch.code.name for launch in launched]


@pytest.mark.parametrize("shape", CudaBackend.tile_shapes)
@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32", "q4_0", "q6_k"])
def test_every_shape_of_tile_gives_the_product_and_the_same_bits_again(gpu, launched, dtype, shape):
    inputs = Inputs()
    w, ws = random_weight(inputs.rng, dtype, (300, 4096))
    (x, xs), (bias, biases) = inputs(150, 4096), inputs(300)
    plan = compile_on(gpu, gg.mul_mat(w, x) + bias, precision="fast", form=shape)
    result = inputs.run(plan)
    assert nmse(result, xs @ ws.T + biases) < limit("fast", dtype)
    assert all((inputs.run(plan) == result).all() for _ in range(5))
    assert names(launched) == ["gemm_prologue", "gemm"]
    if gpu.gpu.sm_count > 60:
        assert launched[-1].arguments[-1] > 1, "so few tiles must use split-K"
    if dtype == "f16" and gpu.gpu.shared_bytes > 200 << 10:
        assert f"Tile<{shape.replace('x', ', ')}," in launched[-1].code.source


@pytest.mark.parametrize("precision", ["exact", "fast"])
@pytest.mark.parametrize("dtype", ["f32", "f16", "q8_0", "q5_k"])
@pytest.mark.parametrize(("width", "k"), [(40_001, 512), (700, 11_008), (70, 57_344)])
def test_a_matvec_streams_more_weights_than_shared_memory_holds(
    gpu, launched, dtype, width, k, precision
):
    inputs = Inputs()
    (w, ws), (x, xs) = random_weight(inputs.rng, dtype, (width, k)), inputs(1, k)
    result = inputs.run(compile_on(gpu, gg.mul_mat(w, x), precision=precision))
    assert nmse(result, xs @ ws.T) < max(limit(precision, dtype), k * 1e-15)
    assert names(launched) == ["matvec"]


@pytest.mark.parametrize(
    ("dtype", "precision"), [("f16", "fast"), ("q4_0", "fast"), ("f32", "exact")]
)
def test_many_rows_are_grouped_by_their_expert(gpu, launched, dtype, precision):
    inputs = Inputs()
    (gate, gates), (up, ups) = (random_weight(inputs.rng, dtype, (7, 100, 192)) for _ in range(2))
    x, xs = inputs(200, 1, 192)
    choices = inputs.rng.choice(7, (200, 5), p=[0.7, 0, 0.1, 0.1, 0.098, 0.002, 0])
    ids = inputs.of(choices.astype(np.int32))[:, 1:4]
    out = gg.mul_mat_id(gate, x, ids) * gg.mul_mat_id(up, x, ids)
    halves = [(w[choices[:, 1:4]] @ xs[..., None])[..., 0] for w in (gates, ups)]
    result = inputs.run(compile_on(gpu, out, precision=precision))
    assert nmse(result, halves[0] * halves[1]) < limit(precision, dtype)
    assert names(launched) == ["group", "gemm_prologue", "gemm"]


@pytest.mark.parametrize("precision", ["exact", "fast"])
@pytest.mark.parametrize(
    ("tokens", "size", "value_size"), [(1, 64, 64), (1, 576, 512), (3, 256, 256), (150, 80, 48)]
)
def test_attention_splits_a_long_cache(need, launched, tokens, size, value_size, precision):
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
    result = inputs.run(compile_on(need("cuda"), out, precision=precision))
    # Rounding both the queries and the weights to 11 bits costs about 1e-7.
    assert nmse(result, expected) < (1e-11 if precision == "exact" else 1e-6)
    if precision == "fast" and size < 576:
        assert names(launched) == ["flash", "attention_join"]
    elif precision == "exact":
        assert names(launched) == ["attention", "attention_join"][: 1 + (tokens < 150)]


@pytest.mark.parametrize(
    ("width", "kept", "rounds"), [(248_320, 40, 3), (2049, 512, 2), (9000, 513, 1)]
)
def test_the_best_few_of_a_long_row_take_several_rounds(need, launched, width, kept, rounds):
    values = np.random.default_rng(0).integers(0, 20_000, (3, width)).astype(np.float32)
    result = compile_on(need("cuda"), gg.top_k(gg.input("x", values.shape), kept))(x=values)
    assert (result == np.argsort(-values, kind="stable")[:, :kept]).all()
    assert names(launched) == ["sort"] * rounds


@pytest.mark.parametrize(("dtype", "rank"), [("f16", 472), ("f32", 232)])
def test_a_recurrence_keeps_in_registers_what_shared_memory_cannot(need, launched, dtype, rank):
    inputs, shape = Inputs(), (1, 1, 64, 64)
    (r, _, k, _, a, b), (rs, _, ks, _, as_, bs) = vectors(inputs, *shape)
    low, lows = inputs(1, 1, rank, scale=0.05)
    ups, values = zip(*(random_weight(inputs.rng, dtype, (4096, rank)) for _ in range(2)))
    decay, v = (gg.sigmoid(gg.mul_mat(up, low)).reshape(shape) for up in ups)
    old = inputs.rng.standard_normal((1, 64, 64, 64), np.float32)
    out, _ = gg.rwkv_wkv7(r, decay, k, v, a, b, gg.state(old))
    result = inputs.run(compile_on(need("cuda"), out))
    decays, vs = (graphs.sigmoid(lows @ up.T).reshape(shape) for up in values)
    expected, _ = graphs.wkv7(*(x[0] for x in (rs, decays, ks, vs, as_, bs, old.astype(float))))
    assert nmse(result[0], expected) < 1e-11
    assert names(launched) == ["recur_once"]
    if discovery.backend("cuda").gpu.architecture == 90:
        assert re.search(r"Matvec<.*, [1-9], 0> m", launched[0].code.source)


@pytest.mark.parametrize("kilobytes", [56, 91, 219])
@pytest.mark.parametrize("rule", RULES)
def test_chunks_arrive_through_any_number_of_stages(gpu, launched, monkeypatch, rule, kilobytes):
    shared_bytes = min(kilobytes << 10, gpu.gpu.shared_bytes)
    monkeypatch.setattr(gpu, "gpu", dataclasses.replace(gpu.gpu, shared_bytes=shared_bytes))
    case = Recurrence(rule, (2, 200, 3, 128))
    assert case.error(in_chunks(case, gpu, "fast")) < LIMITS["fast"]
    assert ("TmaRing> pass" in launched[1].code.source) == gpu.gpu.wgmma
