import numpy as np
import pytest

import ggpy as gg
from ggpy.llm.sampling.sampler import Sampler
from tests.llm.sampling import reference

CHANCES = np.array([0.15, 0.5, 0.05, 0.3, 0.0])
LOGITS = np.append(np.log(CHANCES[:4]) + 100, -np.inf).astype(np.float32)
NO_CUTS = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}


def draw(count, **options):
    sampler = Sampler(**NO_CUTS | options)
    return [sampler.choose(LOGITS) for _ in range(count)]


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-320}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 0.5, 0, 0.3, 0]),
        ({"top_p": 0.85}, [0.15, 0.5, 0, 0.3, 0]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"min_p": 0.4}, [0, 0.5, 0, 0.3, 0]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0, 0]),  # 0.5 of the 0.8 that top-k keeps
        ({"min_p": 0.4, "top_p": 0.6}, [0, 0.5, 0, 0.3, 0]),  # top-p comes before min-p
    ],
)
def test_tokens_are_drawn_with_the_chances_that_the_options_leave(options, weights):
    shares = np.bincount(draw(3000, seed=0, **options), minlength=5) / 3000
    expected = np.array(weights) / np.sum(weights)
    np.testing.assert_array_equal(shares > 0, expected > 0)
    np.testing.assert_allclose(shares, expected, atol=0.03)  # three standard errors


def test_a_seed_repeats_its_draws():
    assert draw(30, seed=1) == draw(30, seed=1) != draw(30, seed=2)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", np.nan),
        ("top_k", 1.5),
        ("top_p", 2),
        ("seed", -3),
        ("logprobs", 21),
        ("presence_penalty", np.inf),
        ("logit_bias", [1]),
        ("logit_bias", {"a": 1}),
        ("logit_bias", {-1: 1}),
        ("logit_bias", {1: np.inf}),
        ("logit_bias", {1: np.nan}),
    ],
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises(gg.Error, match=name):
        Sampler(**{name: value})


def test_nan_logits_are_an_error_and_not_a_token():
    with pytest.raises(gg.Error, match="nan"):
        Sampler(temperature=0).choose(np.float32([1, np.nan]))


@pytest.mark.parametrize("vocabulary", [5, 1500, 40_001])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"top_k": 700, "min_p": 0},
        {"top_k": 0},
        {"top_k": 0, "min_p": 0},
        {"top_k": 0, "top_p": 1, "min_p": 1e-4},
        NO_CUTS | {"temperature": 2},
        NO_CUTS | {"typical_p": 0.3},
        {"typical_p": 0.5},
    ],
)
def test_each_place_in_a_reply_has_its_own_number_of_the_seed(vocabulary, options):
    random, sampler = np.random.default_rng(0), Sampler(seed=5, **options)
    draws = np.random.default_rng(5).random(70)
    assert sampler.draw(69) == draws[69]
    for at, number in enumerate(draws[: 70 if vocabulary == 5 else 8]):
        logits = random.normal(0, 1 + at % 4, vocabulary).astype(np.float32)
        logits = logits.round(1) if at % 2 else logits  # with many ties
        logits[1:][random.random(vocabulary - 1) < (0.999 if at % 3 == 2 else 0.1)] = -np.inf
        assert sampler.choose(logits) == reference.sample(logits, number, **options)


def changed(prompt, reply, **options):
    sampler = Sampler(**options)
    sampler.remember(prompt)
    for token in reply:
        sampler.accept(token)
    return sampler.penalties.applied(np.float32([8, 8, -8, 8])).tolist()


def test_presence_and_frequency_count_the_reply_unless_a_window_is_given():
    options = {"presence_penalty": 1, "frequency_penalty": 0.25}
    assert changed([0, 1], [1, 2, 2], **options) == [8, 6.75, -9.5, 8]
    assert changed([0, 1], [1, 2, 2], repeat_last_n=4, **options) == [8, 6.5, -9.5, 8]
    assert changed([0, 1], [1, 2, 2], repetition_penalty=2, **options) == [4, 2.75, -17.5, 8]


def test_a_bias_comes_before_the_penalties_and_outlasts_their_window():
    options = {"logit_bias": {"0": -10, 1: 2, 3: -np.inf}, "repetition_penalty": 2}
    assert changed([1, 0], [2], repeat_last_n=2, **options) == [-4, 10, -16, -np.inf]
    assert changed([1, 0], [2], repeat_last_n=0, **options) == [-2, 10, -8, -np.inf]
    with pytest.raises(gg.Error, match="leave no token"):
        Sampler(logit_bias={0: -np.inf}).choose(np.float32([1]))
