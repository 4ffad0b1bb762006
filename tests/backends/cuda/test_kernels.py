"""Each kernel that the backend chooses by size, at a size where it is chosen. They need a GPU."""

import dataclasses

import numpy as np
import pytest

import ggpy as gg
from tests import graphs
from tests.backends.cuda.launches import names
from tests.backends.test_chunked import LIMITS, RULES, in_chunks
from tests.backends.test_recurrence import vectors
from tests.graphs import Inputs, compile_on
from tests.measures import nmse
from tests.recurrences import Recurrence
from tests.weights import random_weight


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
    assert launched[0].code.shared_bytes < sum(up.nbytes for up in ups) / 64


@pytest.mark.parametrize("kilobytes", [56, 91, 219])
@pytest.mark.parametrize("rule", RULES)
def test_chunks_arrive_through_any_number_of_stages(gpu, launched, monkeypatch, rule, kilobytes):
    shared_bytes = min(kilobytes << 10, gpu.gpu.shared_bytes)
    monkeypatch.setattr(gpu, "gpu", dataclasses.replace(gpu.gpu, shared_bytes=shared_bytes))
    case = Recurrence(rule, (2, 200, 3, 128))
    assert case.error(in_chunks(case, gpu, "fast")) < LIMITS["fast"]
    assert names(launched)[:2] == ["chunk_before", "chunk_pass"]
    assert launched[1].code.shared_bytes <= shared_bytes


@pytest.mark.parametrize(("width", "kept"), [(5, 5), (33, 2), (256, 8), (2048, 128)])
def test_routing_picks_the_best_and_the_first_of_equals(need, launched, width, kept):
    values = np.random.default_rng(0).integers(0, width // 2, (7, width)).astype(np.float32)
    values[0, 1], values[1] = -np.inf, 3
    x = gg.input("x", values.shape)
    ids = gg.top_k(x, kept)
    outputs = [ids, gg.soft_max(gg.get_rows(x[..., None], ids)[..., 0])]
    chosen, weights = compile_on(need("cuda"), outputs)(x=values)
    assert (chosen == np.argsort(-values, kind="stable")[:, :kept]).all()
    best = np.take_along_axis(values, chosen, 1).astype(float)
    expected = np.exp(best - best[:, :1])
    assert nmse(weights, expected / expected.sum(1, keepdims=True)) < 1e-12
    assert names(launched) == ["routing"]
