"""A key or a value that an F16 cache cannot hold is an error, and harms no other sequence."""

import gguf
import numpy as np
import pytest

import ggpy as gg
from ggpy import llm
from ggpy.llm.cache.overflow import CacheOverflowError
from ggpy.llm.engine.runner import Runner
from tests.formats.writers import Type, write_gguf
from tests.llm import tiny
from tests.llm.engine.test_saving import build_hybrid
from tests.measures import nmse

LOUD = 263
QUIET = [5, 6, 7, 8]
MESSAGE = r'F16 cache.*precision="exact"'


def write_llama(folder, matrix="blk.1.attn_v", loud=LOUD, weight=1e6):
    """One channel of this matrix's result overflows, for the `loud` token alone."""
    settings, weights = tiny.llama()
    for name in ("token_embd", "blk.0.attn_output", "blk.0.ffn_down"):
        rows = weights[f"{name}.weight"]
        (rows.T if name == "token_embd" else rows)[0] = 0
    weights["token_embd.weight"][loud, 0] = 8
    weights[f"{matrix}.weight"][15, 0] = weight
    path = write_gguf(folder / "loud.gguf", "llama", settings, weights)
    return path, lambda tokens: tiny.llama_logits(settings, weights, tokens)


@pytest.mark.parametrize("matrix", ["blk.0.attn_k", "blk.1.attn_v"])
def test_a_call_that_overflows_raises_and_moves_nothing(tmp_path, backend, matrix):
    path, true_logits = write_llama(tmp_path, matrix)
    model = llm.load(path, backend, fallback=False)
    sequence, other = model.sequence(), model.sequence()
    for each in (sequence, other):
        each.feed(QUIET[:3], logits=False)
    for call in [
        lambda: sequence.feed([LOUD]),
        lambda: sequence.feed([1, LOUD, 2], logits=False),
        lambda: sequence.feed([1, 2, LOUD], logits="all"),
        lambda: model.step({other: 1, sequence: LOUD}),
        lambda: model.step({sequence: [LOUD, 1], other: [1, 2, 3]}),
    ]:
        with pytest.raises(CacheOverflowError, match=MESSAGE) as caught:
            call()
        assert caught.value.sequences == [sequence]
        assert len(sequence) == len(other) == 3
    for each in (sequence, other):
        assert nmse(each.feed(QUIET[3:]), true_logits(QUIET)[-1]) < 1e-4


def test_the_check_is_fused_into_the_kernels_that_store_the_rows(tmp_path, tuned_backend):
    path, _ = write_llama(tmp_path)
    steps = llm.load(path, tuned_backend, fallback=False).plan().steps
    checking = [step.ops for step in steps if {"ABS", "LESS", "WHERE"} & set(step.ops)]
    assert len(checking) == 4
    assert all("SET_ROWS" in ops and {"ROPE", "MUL_MAT"} & set(ops) for ops in checking)


@pytest.mark.parametrize("count", [1, 32])
def test_rounding_activations_to_eight_bits_does_not_hide_an_overflow(
    tmp_path, tuned_backend, count
):
    reader = gguf.GGUFReader(write_llama(tmp_path)[0])
    settings, _ = tiny.llama()
    tensors = {
        x.name: (gguf.quantize(x.data, Type.Q8_0), Type.Q8_0) if x.data.ndim == 2 else x.data
        for x in reader.tensors
    }
    path = write_gguf(tmp_path / "q8_0.gguf", "llama", settings, tensors)
    sequence = llm.load(path, tuned_backend, fallback=False).sequence()
    assert np.isfinite(sequence.feed([1] * count)).all()
    with pytest.raises(gg.Error, match=MESSAGE):
        sequence.feed([LOUD] + [1] * (count - 1))


def test_an_overflow_in_an_early_step_of_a_long_feed_is_seen(tmp_path):
    model = llm.load(write_llama(tmp_path)[0], "numpy")
    model._runner.largest_step = 2
    sequence = model.sequence()
    with pytest.raises(gg.Error, match=MESSAGE):
        sequence.feed([LOUD, *QUIET], logits=False)
    assert len(sequence) == 0


def test_f32_caches_hold_it_and_their_file_is_refused_by_f16_ones(tmp_path):
    path, true_logits = write_llama(tmp_path)
    sequence = llm.load(path, "numpy", precision="exact").sequence()
    assert nmse(sequence.feed([1, LOUD]), true_logits([1, LOUD])[-1]) < 1e-8
    sequence.save(tmp_path / "saved")
    with pytest.raises(gg.FileError, match=MESSAGE):
        llm.load(path, "numpy").restore(tmp_path / "saved")


def test_recurrent_states_go_back_where_they_can_and_the_step_can_be_tried_again(
    tmp_path, monkeypatch
):
    monkeypatch.setitem(llm.registry.registered, "hybrid", build_hybrid)
    table = np.eye(4, dtype=np.float32)
    table[3] = 1e5
    model = llm.load(write_gguf(tmp_path / "a", "hybrid", {"width": 4}, {"table": table}), "numpy")
    plain, remembering, other = model.sequence(), model.sequence(history=2), model.sequence()
    with pytest.raises(gg.Error, match=MESSAGE):
        plain.feed([1, 3])  # it goes back to the start
    for sequence in (plain, remembering, other):
        sequence.feed([0])
    with pytest.raises(gg.Error, match=MESSAGE):
        remembering.feed([1, 3])
    expected = [1 + 5, 0, 5, 0]
    np.testing.assert_allclose(remembering.feed([2]), expected, 1e-3)
    twin, late = other.fork(), other.fork()
    longer = other.fork()
    with pytest.raises(gg.Error, match=MESSAGE):
        model.step({plain: 3, other: 2, twin: 2, longer: [2, 1]})
    assert len(other) == len(longer) == 1
    with pytest.raises(gg.Error, match="2 tokens again"):
        longer.feed([2])
    with pytest.raises(gg.Error, match="token, 2, again"):
        other.feed([1])
    for logits in [other.feed([2]), *model.step({twin: 2, late: 2}).values()]:
        np.testing.assert_allclose(logits, expected, 1e-3)
    assert len(other) == len(twin) == 2
    for logits in (other.feed([1]), longer.feed([2, 1])):
        np.testing.assert_allclose(logits, np.array([1, 1, 1.3, 0]) / 0.3, 1e-3)
    with pytest.raises(gg.Error, match="state is lost"):
        plain.feed([0])
    plain.close()
    np.testing.assert_allclose(model.sequence().feed([0, 2]), expected, 1e-3)


def test_an_overflow_while_the_device_samples_names_its_cause(tmp_path, monkeypatch):
    monkeypatch.setattr(Runner, "on_one_accelerator", True)
    first = int(write_llama(tmp_path)[1](QUIET)[-1].argmax())
    model = llm.load(write_llama(tmp_path, loud=first)[0], "numpy")
    tokens = model.generate_tokens(QUIET, temperature=0)
    assert next(tokens) == first
    with pytest.raises(gg.Error, match=MESSAGE) as caught:
        next(tokens)
    assert not caught.value.sequences
