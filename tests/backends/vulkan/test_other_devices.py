"""The shaders of other devices, run on this one: the least that Vulkan allows, and large GPUs."""

import numpy as np
import pytest

import ggpy as gg
from tests import graphs
from tests.backends.test_attention import attend
from tests.backends.test_paged_attention import Step
from tests.backends.vulkan.test_matmuls import join_on
from tests.graphs import Inputs
from tests.measures import nmse
from tests.recurrences import Recurrence
from tests.weights import random_weight


def test_a_row_program_reduces_and_stores_halves_side_by_side(device):
    inputs = Inputs()
    x, xs = inputs(9, 301)
    plan = gg.compile(gg.cast(gg.soft_max(x), "f16"), device, fallback=False)
    assert nmse(inputs.run(plan), np.exp(xs) / np.exp(xs).sum(-1)[:, None]) < 2**-22
    assert device.ran == ["row_program"]


def test_spare_lanes_add_nothing_to_a_maximum(device):
    x = gg.input("x", (1, 12))
    plan = gg.compile(gg.max_rows(x * gg.arange(12)), device, fallback=False)
    assert plan(x=np.eye(12)[8:9]) == 8
    assert device.ran == ["row_program"]


@pytest.mark.parametrize(("tokens", "kernel"), [(1, "recur_once"), (21, "recur")])
def test_a_recurrence_steps_its_state(device, tokens, kernel):
    inputs = Inputs()
    tensors, values = zip(*(inputs(1, tokens, 2, 16, scale=0.3) for _ in range(6)))
    state, start = inputs(1, 2, 16, 16)
    if tokens == 1:  # then a small matmul joins it
        (w, ws), (x, xs) = random_weight(inputs.rng, "f16", (32, 21)), inputs(1, 21)
        tensors = (tensors[0] + gg.mul_mat(w, x).reshape(1, 1, 2, 16), *tensors[1:])
        values = (values[0] + (xs @ ws.T).reshape(1, 1, 2, 16), *values[1:])
    plan = gg.compile(gg.rwkv_wkv7(*tensors, state), device, fallback=False)
    for actual, wanted in zip(inputs.run(plan), graphs.wkv7(*(x[0] for x in values), start[0])):
        assert nmse(actual[0], wanted) < 1e-12
    assert device.ran == ["copy", kernel]


@pytest.mark.parametrize("tokens", [1, 37])
def test_blocks_share_out_the_keys_that_each_token_sees(device, tokens):
    inputs = Inputs()
    q, qs = inputs(1, 4, tokens, 72)
    ks, vs = (inputs.rng.standard_normal((2, 400, size)).astype(np.float16) for size in (72, 136))
    positions = gg.input("positions", (1, tokens), "i32")
    k, v = gg.const(ks[None]), gg.input("v", (1, *vs.shape), "f16")
    plan = gg.compile(gg.flash_attn_ext(q, k, v, positions=positions), device, precision="exact")
    for last in (398, 40, 200):
        places = last - np.arange(tokens)[::-1]
        expected = attend(qs[0], ks, vs, np.where(np.arange(400) <= places[:, None], 0, -np.inf))
        spoilt = vs.copy()
        spoilt[:, last + (tokens == 1) :] = np.nan
        actual = plan(**inputs.values, v=spoilt[None], positions=places[None])[0]
        assert np.isnan(actual[-1]).all() == (tokens > 1)
        assert nmse(actual[: max(tokens - 1, 1)], expected[: max(tokens - 1, 1)]) < 1e-11
    assert (device.ran, device.splits > 1) == (["attention", *join_on(device)], True)


@pytest.mark.parametrize("device", ["large", "opaque"], indirect=True)
def test_a_prompt_attends_on_matrices_and_reads_no_key_past_its_last(device):
    if not device.gpu.matrices:
        pytest.skip("this device has no cooperative matrices")
    inputs = Inputs()
    q, qs = inputs(1, 2, 21, 72, scale=1e3)
    cache = inputs.rng.standard_normal((2, 1, 160, 72)) * np.reshape([1e-3, 1], (2, 1, 1, 1))
    ks, vs = cache.astype(np.float16)
    ks[:, 150:] = vs[:, 150:] = np.nan
    places = 129 + np.arange(21)
    out = gg.flash_attn_ext(q, gg.const(ks[None]), gg.const(vs[None]), positions=places[None])
    causal = np.where(np.arange(150) <= places[:, None], 0, -np.inf)
    expected = attend(qs[0], ks[:, :150], vs[:, :150], causal)
    assert 1e-9 < nmse(inputs.run(gg.compile(out, device))[0], expected) < 1e-6  # it rounds
    assert (device.ran, "= mma(" in device.sources["attention"]) == (["attention"], device.gpu.mma)


def test_a_prompt_and_the_short_sequences_beside_it_get_a_launch_each(device):
    step = Step([270, 9, 100], [1, 2, 19], 30, 32, window=150, q8=True)
    result = gg.compile(step.graph(), device, fallback=False)(**step.inputs)
    assert nmse(result, step.expected) < (1e-6 if device.gpu.matrices else 1e-11)
    assert (device.ran, device.splits > 1) == (["attention", *join_on(device)] * 2, True)


@pytest.mark.parametrize("device", ["least", "small"], indirect=True)
@pytest.mark.parametrize(("width", "kept"), [(301, 9), (600, 128)])
def test_routing_is_one_kernel_and_keeps_the_first_of_equal_scores(device, width, kept):
    xs = np.random.default_rng(0).integers(-40, 40, (3, width)) / 8
    x = gg.input("x", xs.shape)
    ids = gg.top_k(x, kept)
    shares = gg.soft_max(gg.get_rows(x[..., None], ids)[..., 0])
    best, weights = gg.compile([ids, shares], device, fallback=False)(x=xs)
    expected = np.argsort(-xs, kind="stable")[:, :kept]
    powers = np.exp(np.take_along_axis(xs, expected, 1))
    assert np.array_equal(best, expected)
    assert nmse(weights, powers / powers.sum(1, keepdims=True)) < 1e-12
    assert device.ran == ["routing"]


@pytest.mark.parametrize("device", [8, 16, 32, 64], indirect=True)
def test_reductions_are_right_for_any_size_of_subgroup(device):
    inputs = Inputs()
    (w, ws), (x, xs) = random_weight(inputs.rng, "f32", (75, 1000)), inputs(1, 1000)
    outputs = [gg.mul_mat(w, x), gg.rms_norm(x, 1e-5)]
    product, normed = inputs.run(gg.compile(outputs, device, fuse=False, fallback=False))
    assert nmse(product, xs @ ws.T) < 1e-11
    assert nmse(normed, graphs.rms_norm(xs, 1e-5)) < 1e-12
    assert sorted(device.ran) == ["matvec", "row_program"]


def test_a_head_that_needs_too_many_threads_is_refused(least):
    vectors = [gg.input("x", (1, 1, 1, 256))] * 6
    with pytest.raises(gg.BackendError, match=r"heads of 256 .* allows 128"):
        gg.compile(gg.rwkv_wkv7(*vectors, gg.input("state", (1, 1, 256, 256))), least)


@pytest.mark.parametrize(("rule", "size"), [("gdn", 64), ("wkv7", 128)])
def test_chunks_shrink_to_the_shared_memory(device, rule, size):
    case = Recurrence(rule, (2, 37, 1, size), "mixed", lengths=[37, 6])
    assert case.error(case.compile(device, form="chunked")) < 1e-11
    assert device.ran == ["chunk_before", "chunk_pass", "chunk_after"]


@pytest.mark.slow
@pytest.mark.parametrize("device", ["small"], indirect=True)
@pytest.mark.parametrize(("rule", "size"), [("gdn", 128), ("wkv7", 100)])
def test_large_heads_that_fill_the_gpu_pass_their_state_in_larger_blocks(device, rule, size):
    case = Recurrence(rule, (2, 37, 1, size), "mixed", lengths=[37, 6])
    assert case.error(case.compile(device, form="chunked")) < 1e-11
    assert "#define THREADS 512" in device.sources["chunk_pass"]
