"""A NaN or an infinity reaches the results that depend on it, and no others."""

import numpy as np
import pytest

import ggpy as gg
from tests.backends.test_attention import attend
from tests.graphs import Inputs, compile_on
from tests.measures import nmse
from tests.recurrences import Recurrence, forms_of
from tests.weights import random_weight

LIMITS = {"exact": 1e-11, "fast": 1e-5}


def hiding(way, inputs, positions, keys):
    """The options of causal attention."""
    mask = np.where(np.arange(keys) <= positions[:, None], 0, -np.inf).astype(np.float32)
    if way == "mask":
        return mask, {"mask": inputs.of(mask)}
    options = {"positions": inputs.of(positions[None])}
    return mask, options | ({"sinks": np.full(4, -np.inf)} if way == "sinks" else {})


@pytest.mark.parametrize("precision", LIMITS)
@pytest.mark.parametrize("way", ["positions", "mask", "sinks"])
@pytest.mark.parametrize(("tokens", "keys"), [(2, 700), (70, 90)])
def test_a_key_or_value_reaches_only_the_tokens_that_see_it(backend, tokens, keys, way, precision):
    inputs, positions = Inputs(), np.arange(keys - 5 - tokens, keys - 5)
    q, qs = inputs(1, 4, tokens, 32)
    clean = inputs.rng.standard_normal((2, 1, 2, keys, 32)).astype(np.float16)
    cache, (mask, options) = gg.state(clean), hiding(way, inputs, positions, keys)
    out = gg.flash_attn_ext(q, cache[0], cache[1], **options)
    plan = compile_on(backend, out, precision=precision)
    expected, first = attend(qs[0], *clean[:, 0], mask), tokens // 2
    for half, value in [(0, np.nan), (1, np.nan), (1, np.inf)]:
        spoiled = clean.copy()
        spoiled[..., keys - 5 :, :] = value
        spoiled[half, 0, 1, positions[first], 7] = value
        cache.write(spoiled)
        (actual,) = inputs.run(plan)
        assert nmse(actual[:first], expected[:first]) < LIMITS[precision]
        assert nmse(actual[:, :2], expected[:, :2]) < LIMITS[precision]  # the other key head
        assert not np.isfinite(actual[first:, 2:, 7]).any()


def check_earlier_tokens(backend, rule, form, precision):
    case, token = Recurrence(rule, (1, 40, 2, 32)), 21
    plan = case.compile(backend, form=form, precision=precision)
    start = case.pool.read()
    assert case.error(plan) < 1e-8
    case.pool.write(start)
    (clean,) = case.inputs.run(plan)
    for name, values in case.inputs.values.items():
        for value in (np.nan, np.inf):
            spoiled = values.copy()
            spoiled[0, token, 1, 0] = value
            case.pool.write(start)
            (actual,) = plan.run(case.inputs.values | {name: spoiled})
            assert nmse(actual[:token], clean[:token]) < 1e-8, name
            assert nmse(actual[:, 0], clean[:, 0]) < 1e-8, name
            assert not np.isfinite(actual[token : token + 2, 1]).all(), name
            lasts = not np.isfinite(case.pool.read()).all()
            assert lasts != np.isfinite(actual[token + 1 :]).all(), name
    return plan


@pytest.mark.parametrize("precision", LIMITS)
@pytest.mark.parametrize("rule", ["gdn", "kda", "wkv7", "wkv6"])
def test_a_token_does_not_reach_earlier_ones_in_its_chunk(tuned_backend, rule, precision):
    assert forms_of(check_earlier_tokens(tuned_backend, rule, "chunked", precision)) == ["chunked"]


@pytest.mark.parametrize("rule", ["gdn", "kda"])
def test_a_token_does_not_reach_earlier_ones_in_the_decomposed_delta_rule(rule):
    plan = check_earlier_tokens("cpu", rule, "decomposed", "exact")
    assert any("SOLVE_TRI" in step.ops for step in plan.steps)


@pytest.mark.parametrize("rows", [2, 40])
@pytest.mark.parametrize("dtype", ["f16", "bf16", "q4_0", "q8_0", "q4_k", "q6_k"])
def test_an_infinite_activation_gives_its_own_sign_or_nan(backend, dtype, rows):
    inputs = Inputs()
    (w, ws), (x, xs) = random_weight(inputs.rng, dtype, (24, 256)), inputs(rows, 256)
    plan = compile_on(backend, gg.mul_mat(w, x), precision="fast")
    for value in (np.inf, -np.inf, np.nan):
        inputs.values[x.name][1, 35] = value
        actual = inputs.run(plan)
        with np.errstate(invalid="ignore"):
            assert (np.isnan(actual[1]) | (actual[1] == ws[:, 35] * value)).all()
        assert nmse(np.delete(actual, 1, 0), np.delete(xs @ ws.T, 1, 0)) < 1e-3
