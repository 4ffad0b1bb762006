"""Saved sequences: what comes back, and which files are refused."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import ggpy as gg
from ggpy import llm
from ggpy.formats.settings import Settings
from ggpy.formats.tensors import Selection, Stack
from ggpy.llm import reading
from ggpy.llm.checkpoint import identity
from ggpy.llm.checkpoint.base import Checkpoint
from ggpy.llm.engine import saving
from tests.formats.writers import write_gguf
from tests.llm import hybrids, tiny
from tests.llm.engine.test_interleaving import in_use
from tests.llm.tiny import TOKENS
from tests.measures import nmse

SAMPLES = [Path(__file__).parents[1] / "data" / f"version-{n}.sequence" for n in (1, 2)]
"""Tokens 1, 2, 3 and then 0, 2 in the `hybrid` model, with a history of 3. Never rewrite them."""


def build_hybrid(file):
    """Its logits are the token before, plus ten times the mean of all tokens, each one-hot."""
    table, before = file.matrix("table", 4, 4), file.state("before", 4)
    keys, values = file.cache("keys", 4), file.cache("values", 4)

    def layer(x, batch):
        head = x[:, :, None]
        mean = batch.attend(keys, values, head * 0.0, head, head)[:, :, 0]
        return batch.previous(before, x) + mean * 10.0

    return llm.Network(4, lambda tokens: gg.get_rows(table, tokens), [layer], lambda x: x)


@pytest.fixture
def hybrid(tmp_path, monkeypatch):
    monkeypatch.setitem(llm.registry.registered, "hybrid", build_hybrid)
    tensors = {"table": np.eye(4, dtype=np.float32)}
    return llm.load(write_gguf(tmp_path / "a.gguf", "hybrid", {"width": 4}, tensors), "numpy")


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.stem)
def test_a_file_of_each_version_opens_with_its_history(hybrid, sample):
    sequence = hybrid.restore(sample)
    assert len(sequence) == 5
    np.testing.assert_allclose(
        sequence.feed([3]), np.array([1, 1, 2, 2]) / 0.6 + [0, 0, 1, 0], 1e-3
    )
    sequence = hybrid.restore(sample)
    with pytest.raises(gg.Error, match="only 3"):
        sequence.rollback(4)
    sequence.rollback(3)
    np.testing.assert_allclose(
        sequence.feed([0]), np.array([1, 1, 1, 0]) / 0.3 + [0, 0, 1, 0], 1e-3
    )


@pytest.mark.parametrize("architecture", ["rwkv7", "llama"])
def test_a_sequence_moves_between_backends(tmp_path, tuned_backend, architecture):
    path, true_logits = tiny.write(tmp_path, architecture)
    models = [llm.load(path, name, precision="exact") for name in ("numpy", tuned_backend)]
    sequence = models[0].sequence(history=1)
    for turn in range(3):  # the first is empty
        sequence.save(tmp_path / "saved")
        sequence = models[(turn + 1) % 2].restore(tmp_path / "saved")
        sequence.rollback(min(turn, 1))
        logits = sequence.feed([*TOKENS[3 * turn : 3 * turn + 3], 0])
        assert nmse(logits, true_logits([*TOKENS[: 3 * turn + 3], 0])[-1]) < 1e-8


@pytest.mark.parametrize("order", [("exact", "fast"), ("fast", "exact")])
def test_caches_move_between_precisions(tmp_path, order):
    path, true_logits = tiny.write(tmp_path, "llama")
    first, second = (llm.load(path, "numpy", precision=each) for each in order)
    sequence = first.sequence()
    sequence.feed(TOKENS[:8])
    sequence.save(tmp_path / "saved")
    logits = second.restore(tmp_path / "saved").feed(TOKENS[8:9])
    assert nmse(logits, true_logits(TOKENS[:9])[-1]) < 1e-4


def test_another_model_or_a_short_context_refuses_the_file(tmp_path):
    def load(architecture, settings, weights, **options):
        path = write_gguf(
            tmp_path / f"{len(list(tmp_path.iterdir()))}", architecture, settings, weights
        )
        return llm.load(path, "numpy", **options)

    sequence = load("llama", *tiny.llama()).sequence()
    sequence.feed(TOKENS[:8])
    sequence.save(tmp_path / "saved")
    settings, tuned = tiny.llama()
    tuned["blk.1.ffn_up.weight"][50, 3] += 1e-3
    for model, message in [
        (load("llama", settings, tuned), "another model: the weights .* 'blk.1.ffn_up.weight'"),
        (load("llama", *tiny.llama(**{"rope.freq_base": 9.0})), "settings .* 'rope.freq_base'"),
        (load("rwkv7", *tiny.rwkv7()), "another model: the settings .* 'architecture'"),
        (load("llama", *tiny.llama(), context=7), "8 tokens do not fit in a context of 7"),
    ]:
        with pytest.raises(gg.FileError, match=message):
            model.restore(tmp_path / "saved")


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {"rope.scaling.factor": 4.0}),
        ({"rope.scaling.type": "linear"}, {"rope.scaling.type": "yarn"}),
        ({"layers": [1, 0]}, {"layers": [0, 1]}),
        ({"rope": {"factor": 2}}, {"rope": {"factor": 3}}),
        ({"rope.freq_base": 1000000.0}, {"rope.freq_base": 1000001.0}),
    ],
)
def test_any_setting_tells_two_models_apart(tmp_path, ours, theirs):
    first, second = (
        identity.identify(Checkpoint(tmp_path, "own", Settings(tmp_path, values), {}))
        for values in (ours, theirs)
    )
    assert identity.difference(first, first) is None
    for pair in [(first, second), (second, first)]:
        assert identity.difference(*pair) == f"the settings differ, first in {min(theirs)!r}"


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.stem)
def test_a_setting_or_a_weight_that_was_added_refuses_a_file_of_any_version(
    tmp_path, monkeypatch, sample
):
    def build(file):
        file.skip("bias")
        return build_hybrid(file)

    monkeypatch.setitem(llm.registry.registered, "hybrid", build)
    table = np.eye(4, dtype=np.float32)
    for name, settings, tensors in [("scale", {"scale": 2.0}, {}), ("bias", {}, {"bias": table})]:
        contents = {"width": 4} | settings, {"table": table} | tensors
        with pytest.raises(gg.FileError, match=f"another model: .* '{name}'"):
            llm.load(write_gguf(tmp_path / name, "hybrid", *contents), "numpy").restore(sample)


def test_one_changed_value_in_a_large_weight_is_another_model(tmp_path):
    table, found = np.zeros((4096, 64), np.float32), []
    for value in (0, 1):
        table[100, 7] = value
        path = write_gguf(tmp_path / f"{value}.gguf", "own", {"width": 64}, {"table": table})
        found.append(identity.identify(reading.read(path)))
    assert found[0]["weights"] == found[1]["weights"]  # the samples miss it
    assert identity.difference(*found) == "the weights differ, first in 'table'"


def test_a_save_replaces_only_a_saved_sequence(hybrid, tmp_path):
    safetensors.numpy.save_file({"weight": np.zeros(2)}, tmp_path / "weights", {"header": "{}"})
    (tmp_path / "notes").write_text("a day's work")
    (tmp_path / "soft").symlink_to(tmp_path / "a.gguf")
    (tmp_path / "hard").hardlink_to(tmp_path / "a.gguf")
    for path in list(tmp_path.iterdir()):
        before = path.read_bytes()
        with pytest.raises(gg.FileError, match="name another output"):
            hybrid.sequence().save(path)
        assert path.read_bytes() == before
    for old in (b"", SAMPLES[0].read_bytes()[:-5], SAMPLES[1].read_bytes()):
        (tmp_path / "saved").write_bytes(old)
        hybrid.sequence().save(tmp_path / "saved")
        hybrid.restore(tmp_path / "saved").save(tmp_path / "saved")
        assert len(hybrid.restore(tmp_path / "saved")) == 0


def test_a_model_is_recognised_without_joining_its_experts(tmp_path, monkeypatch):
    config, weights = hybrids.make("qwen3next")
    first = reading.read(hybrids.write_folder(tmp_path / "first", config, weights))
    weights["model.layers.0.mlp.experts.5.up_proj.weight"][3, 3] += 1
    second = reading.read(hybrids.write_folder(tmp_path / "second", config, weights))
    assert {Stack, Selection} <= set(map(type, first.tensors.values()))
    for kind in (Stack, Selection):
        monkeypatch.setattr(kind, "data", property(lambda _: pytest.fail("it was built")))
    ours, theirs = (identity.identify(each)["weights"] for each in (first, second))
    assert [name for name in ours if ours[name] != theirs[name]] == ["blk.0.ffn_up_exps.weight"]


def test_a_file_with_any_byte_changed_or_cut_off_is_refused(hybrid, tmp_path):
    data, path = SAMPLES[-1].read_bytes(), tmp_path / "saved"
    for at in range(len(data)):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(gg.FileError, match="saved"):
                hybrid.restore(path)
    assert in_use(hybrid) == (0, 0)


def test_a_later_version_and_other_files_are_told_apart(hybrid, tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(saving, "VERSION", 3)
        hybrid.sequence().save(tmp_path / "later")
    safetensors.numpy.save_file({"weight": np.zeros(2)}, tmp_path / "weights")
    for path, message in [
        (tmp_path / "later", "of version 3; this ggpy reads versions 1 to 2"),
        (tmp_path / "weights", "weights: not a saved sequence"),
        (tmp_path / "a.gguf", "or not a saved sequence"),
        (tmp_path / "absent", "No such file"),
        (tmp_path, "not a regular file"),
        (7, "expected a path"),
    ]:
        with pytest.raises(gg.FileError, match=message):
            hybrid.restore(path)


def test_a_save_that_fails_leaves_the_old_file(hybrid, tmp_path, monkeypatch):
    def full_disk(path, content):
        path.write_text("part")
        raise OSError(28, "No space left on device")

    path = tmp_path / "saved"
    path.write_bytes(old := SAMPLES[0].read_bytes())
    monkeypatch.setattr(Path, "write_bytes", full_disk)
    with pytest.raises(gg.FileError, match="saved: cannot be written: No space"):
        hybrid.sequence().save(path)
    assert path.read_bytes() == old
    assert sorted(each.name for each in tmp_path.iterdir()) == ["a.gguf", "saved"]
