"""The reference models give the logits that llama.cpp computed for them."""

import numpy as np
import pytest

from ggpy import llm
from tests.measures import nmse


def in_pieces(model, tokens):
    sequence = model.sequence()
    return np.concatenate([sequence.feed(part, "all") for part in np.split(tokens, [3, 4, 93, 97])])


def one_by_one(model, tokens):
    sequence = model.sequence()
    return np.stack([sequence.feed([token]) for token in tokens])


@pytest.mark.parametrize("precision", ["exact", "fast"])
@pytest.mark.parametrize("fuse", [True, False], ids=["fused", "unfused"])
@pytest.mark.parametrize("name", ["rwkv6", "rwkv7", "llama"])
def test_logits_agree_at_every_position(shared, backend, name, fuse, precision):
    path = shared / "models" / "gguf" / f"{name}.gguf"
    reference = np.load(path.with_suffix(".npz"))
    model = llm.load(path, backend, fuse=fuse, precision=precision, fallback=False)

    for feed in (llm.Model.logits, in_pieces, one_by_one):
        logits = feed(model, reference["tokens"])
        assert logits.shape == (150, 256)
        errors = [nmse(*pair) for pair in zip(logits, reference["logits"])]
        if precision == "exact":
            assert np.max(errors) < 1e-8, feed.__name__
        else:
            assert np.median(errors) < 1e-4, feed.__name__

    steps = model.plan().steps
    assert {step.backend for step in steps} == {backend}
    assert any(step.pattern for step in steps) == fuse


@pytest.mark.parametrize("pattern", ["lerp", "norm_mul_add", "key_adjust", "rwkv_rk"])
def test_rwkv7_as_written_fires_the_named_pattern(shared, backend, pattern):
    path = shared / "models" / "gguf" / "rwkv7.gguf"
    reference = np.load(path.with_suffix(".npz"))
    model = llm.load(path, backend, fuse=[pattern], precision="exact", fallback=False)
    assert nmse(model.sequence().feed(reference["tokens"][:4]), reference["logits"][3]) < 1e-8
    assert sum(step.pattern == pattern for step in model.plan(tokens=4).steps) >= 3  # the layers
