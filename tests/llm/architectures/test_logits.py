"""Each case has the logits that transformers gave it, from a folder and after conversion."""

import numpy as np
import pytest

from ggpy import llm
from ggpy.llm.convert.conversion import convert
from tests.llm.architectures import folders
from tests.llm.architectures.cases import CASES
from tests.llm.architectures.folders import COLUMNS, TOKENS, worst_error


def load(source, backend="numpy", **options):
    return llm.load(source, backend, **{"precision": "exact", "fallback": False} | options)


def one_by_one(model):
    sequence = model.sequence()
    return np.stack([sequence.feed([token]) for token in TOKENS])


@pytest.mark.parametrize("name", CASES)
def test_a_folder_and_its_gguf_have_the_logits_of_transformers(tmp_path, name):
    folder, (_, expected) = folders.write(tmp_path / "model", name), folders.stored(name)
    for source in (folder, convert(folder, tmp_path, "f32")):
        assert worst_error(load(source, fuse=False).logits(TOKENS)[:, COLUMNS], expected) < 1e-8


@pytest.mark.parametrize("name", CASES)
def test_each_backend_has_them_whole_and_token_by_token(tmp_path, backend, name):
    model = load(folders.write(tmp_path, name), backend)
    _, expected = folders.stored(name)
    assert worst_error(model.logits(TOKENS)[:, COLUMNS], expected) < 1e-8
    assert worst_error(one_by_one(model)[:, COLUMNS], folders.stepwise(name)) < 1e-8
    assert {step.backend for step in model.plan().steps} == {backend}
