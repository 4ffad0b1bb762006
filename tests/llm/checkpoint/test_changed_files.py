"""A model whose files change under it gives its old results or an error, and never a mix."""

import os
import sys

import pytest

import ggpy as gg
from ggpy import llm
from ggpy.llm.engine.step import Step
from ggpy.system import mapped
from tests.formats.writers import write_gguf
from tests.llm import tiny
from tests.measures import nmse

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it locks a mapped file")

CHANGED = "the file changed"


@pytest.fixture(params=[1000, 0], ids=["by descriptor", "by name"])
def written(request, tmp_path, monkeypatch):
    """A model's path, its true logits, and the path of a fine-tune of it."""
    monkeypatch.setattr(mapped, "_MOST_DESCRIPTORS", request.param)
    path, true_logits = tiny.write(tmp_path, "llama")
    os.utime(path, (0, 0))  # a file system's clock may be coarse
    settings, weights = tiny.llama()
    weights["blk.1.ffn_down.weight"] *= 2
    return path, true_logits, write_gguf(tmp_path / "tuned.gguf", "llama", settings, weights)


@pytest.mark.parametrize("size", [None, 0], ids=["overwritten", "emptied"])
@pytest.mark.parametrize("fed", [0, 1])
def test_a_file_that_is_changed_in_place_is_never_read_again(written, tmp_path, size, fed):
    path, _, tuned = written
    model = llm.load(path, "numpy")
    sequence = model.sequence()
    if fed:
        sequence.feed([1])
    path.write_bytes(tuned.read_bytes()[:size])
    for call in [
        lambda: sequence.feed([2]),
        lambda: sequence.feed([2, 3]),
        lambda: model.step({sequence: 2}),
        lambda: sequence.save(tmp_path / "saved"),
    ]:
        with pytest.raises(gg.FileError, match=CHANGED):
            call()
    assert len(sequence) == fed


def test_a_change_during_a_step_withholds_its_logits(written, monkeypatch):
    (path, _, tuned), run = written, Step.run
    sequence = llm.load(path, "numpy").sequence()
    monkeypatch.setattr(Step, "run", lambda *x: path.write_bytes(tuned.read_bytes()) and run(*x))
    with pytest.raises(gg.FileError, match=CHANGED):
        sequence.feed([1])


def test_a_file_that_is_replaced_by_a_rename_or_removed_gives_its_old_results(written):
    path, true_logits, tuned = written
    sequence = llm.load(path, "numpy").sequence()
    os.replace(tuned, path)
    sequence.feed([1, 2])
    path.unlink()
    assert nmse(sequence.feed([3]), true_logits([1, 2, 3])[-1]) < 1e-4


def test_a_gpu_goes_on_with_its_own_copy(tmp_path, backend):
    path, true_logits = tiny.write(tmp_path, "llama")
    sequence = llm.load(path, backend, fallback=False).sequence()
    sequence.feed([1])
    path.write_bytes(b"")
    if backend in ("cuda", "vulkan"):
        assert nmse(sequence.feed([2]), true_logits([1, 2])[-1]) < 1e-4
    else:
        with pytest.raises(gg.FileError, match=CHANGED):
            sequence.feed([2])


def test_a_tokenizer_that_changed_after_the_load_is_refused(tmp_path):
    folder = tiny.write_tokenizer(tiny.write_llama_folder(tmp_path, *tiny.llama()))
    first, second = (llm.load(folder, "numpy") for _ in range(2))
    tiny.write_tokenizer(folder)  # the same again
    assert first.tokenizer.chat_template.source == tiny.TEMPLATE
    tiny.write_tokenizer(folder, template="another")
    for call in (lambda: second.tokenizer, lambda: second.generate_tokens([1])):
        with pytest.raises(gg.FileError, match=rf"tokenizer_config\.json: {CHANGED}"):
            call()
