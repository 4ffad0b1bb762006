import numpy as np
import pytest

import ggpy as gg
from ggpy.llm.sampling.sampler import Sampler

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
    [("temperature", -1), ("temperature", np.nan), ("top_k", 1.5), ("top_p", 2), ("seed", -3)],
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises(gg.Error, match=name):
        Sampler(**{name: value})


def test_nan_logits_are_an_error_and_not_a_token():
    with pytest.raises(gg.Error, match="nan"):
        Sampler(temperature=0).choose(np.float32([1, np.nan]))
