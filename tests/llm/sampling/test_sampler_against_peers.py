"""The sampler against libllama's, from the folder GGPY_GGML_LIB."""

import os
from ctypes import c_size_t
from pathlib import Path

import numpy as np
import pytest

from ggpy.llm.sampling import ranking
from ggpy.llm.sampling.sampler import Sampler
from tests.llm import libllama
from tests.llm.sampling.reference import softmax

pytestmark = pytest.mark.peer


@pytest.mark.parametrize("typical_p", [1.0, 0.6])
def test_every_option_leaves_the_chances_that_llama_cpp_leaves(typical_p):
    folder = Path(os.environ.get("GGPY_GGML_LIB", ""))
    if not (folder / "libllama.so").exists():
        pytest.skip("no libllama; set GGPY_GGML_LIB to the folder that holds libllama.so")
    random, one = np.random.default_rng(0), c_size_t(1)
    logits, seen = random.normal(0, 1.5, 60).astype("f"), random.integers(60, size=90).tolist()
    biases = {seen[-1]: 4.0, int(logits.argmax()): -np.inf}
    listed = np.array(list(biases.items()), "i4,f4")
    chain = [("logit_bias", 60, 2, listed.ctypes), ("penalties", 50, 1.3, 0.2, 0.4), ("top_k", 30)]
    chain += [("typical", typical_p, one), ("top_p", 0.9, one), ("min_p", 0.1, one), ("temp", 1.5)]
    left = libllama.sampled_logits(folder, logits, seen, chain)

    sampler = Sampler(
        logit_bias=biases,
        repeat_last_n=50,
        repetition_penalty=1.3,
        frequency_penalty=0.2,
        presence_penalty=0.4,
        top_k=30,
        typical_p=typical_p,
        top_p=0.9,
        min_p=0.1,
        temperature=1.5,
    )
    sampler.remember(seen[:70])
    for token in seen[70:]:
        sampler.accept(token)
    ours, draws = sampler.penalties.applied(logits), np.arange(1000) / 1000
    tokens = [ranking.sample(ours, ours.max(), sampler.settings, x) for x in draws]
    assert set(tokens) == left.keys()
    shares = np.bincount(tokens)[list(left)] / len(draws)
    np.testing.assert_allclose(shares, softmax(np.array([*left.values()])), atol=1 / len(draws))
