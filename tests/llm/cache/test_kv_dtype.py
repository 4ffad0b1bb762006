"""`kv_dtype`: caches in F16, F32 and Q8_0."""

import gguf
import numpy as np
import pytest
import safetensors.numpy

import ggpy as gg
from ggpy import llm
from tests.formats.writers import Type, write_gguf
from tests.llm import hybrids, tiny
from tests.llm.cache.test_overflow import LOUD, QUIET, write_llama
from tests.llm.tiny import TOKENS
from tests.measures import nmse


def load(path, kv_dtype, backend="numpy"):
    return llm.load(path, backend, kv_dtype=kv_dtype, precision="exact", fallback=False)


def build_mean(file):
    """Its logits are the mean of the cached values, which are rows of the table."""
    table = file.matrix("table", 64, 64)
    keys, values = file.cache("keys", 64), file.cache("values", 64)

    def layer(x, batch):
        heads = x.reshape(*x.shape[:2], 2, 32)
        return batch.attend(keys, values, heads * 0.0, heads, heads).reshape(x.shape)

    return llm.Network(64, lambda tokens: gg.get_rows(table, tokens), [layer], lambda x: x)


def test_a_q8_0_cache_holds_what_ggufs_own_quantiser_gives(tmp_path, monkeypatch, backend):
    monkeypatch.setitem(llm.registry.registered, "mean", build_mean)
    table = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)
    rounded = gguf.dequantize(gguf.quantize(table, Type.Q8_0), Type.Q8_0).astype(np.float64)
    model = load(write_gguf(tmp_path / "a", "mean", {}, {"table": table}), "q8_0", backend)
    first, second = model.sequence(), model.sequence()
    logits = model.step({first: range(19), second: [40, 41]})
    assert nmse(logits[second], rounded[40:42].mean(0)) < 1e-12 < nmse(rounded, table)
    assert nmse(first.fork().feed([19]), rounded[:20].mean(0)) < 1e-12
    assert {step.backend for step in model.plan().steps} == {backend}
    pages = model._runner.cache.caches.rows
    held = sum(x.held_bytes for own in model._runner.states.values() for x in own)
    assert held == 2 * pages * 16 * 2 * 34


@pytest.mark.parametrize("architecture", ["qwen35", "kimi-linear"])
def test_hybrids_stay_near_their_f32_logits(tmp_path, architecture):
    path = hybrids.write(tmp_path, *hybrids.make(architecture))
    exact, half, q8 = (load(path, x).logits(TOKENS[:20]) for x in (None, "f16", "q8_0"))
    assert 0 < nmse(half, exact) < nmse(q8, exact) < 1e-3


def test_a_file_opens_under_any_type_and_q8_0_keeps_its_bits(tmp_path):
    path, true_logits = tiny.write(tmp_path, "llama")
    models = {x: load(path, x) for x in ("f32", "f16", "q8_0")}
    for ours, model in models.items():
        model.sequence().save(tmp_path / "empty")
        sequence = model.sequence()
        sequence.feed(TOKENS[:21])
        sequence.save(tmp_path / "saved")
        own = sequence.feed(TOKENS[21:22])
        for theirs, other in models.items():
            logits = other.restore(tmp_path / "saved").feed(TOKENS[21:22])
            assert nmse(logits, true_logits(TOKENS[:22])[-1]) < 1e-3
            assert (logits == own).all() or ours != theirs
            assert len(other.restore(tmp_path / "empty")) == 0
    assert safetensors.numpy.load_file(tmp_path / "saved")["cache.0"].shape == (21, 32)


@pytest.mark.parametrize("matrix", ["blk.0.attn_k", "blk.1.attn_v"])
def test_a_value_whose_scale_overflows_is_an_error(tmp_path, backend, matrix):
    path, true_logits = write_llama(tmp_path, matrix, weight=1e9)
    sequence = load(path, "q8_0", backend).sequence()
    sequence.feed(QUIET[:2])
    for tokens in ([LOUD], [LOUD, 1]):
        with pytest.raises(gg.Error, match="127 times that in Q8_0"):
            sequence.feed(tokens, logits=False)
    assert nmse(sequence.feed(QUIET[2:]), true_logits(QUIET)[-1]) < 1e-3


def test_what_q8_0_cannot_hold_is_refused(tmp_path):
    path, _ = write_llama(tmp_path, weight=1e9)
    sequence = llm.load(path, "numpy", kv_dtype="f32").sequence()
    sequence.feed([LOUD])
    sequence.save(tmp_path / "saved")
    with pytest.raises(gg.FileError, match="127 times that in Q8_0"):
        load(path, "q8_0").restore(tmp_path / "saved")
    with pytest.raises(gg.Error, match=r"multiple of 4, and those of 'blk\.0\.attn_keys' have 6"):
        load(write_gguf(tmp_path / "a", "llama", *tiny.llama(head_size=6)), "q8_0")
    for wrong in ("q4_0", 8, ["f16"]):
        with pytest.raises(gg.Error, match="kv_dtype: expected None or one of f16, f32, q8_0"):
            load(path, wrong)
