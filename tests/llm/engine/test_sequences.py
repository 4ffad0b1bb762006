"""Sequences that share a model each get the logits of float64 NumPy on their own tokens."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ggpy as gg
from ggpy import llm
from tests.formats.writers import write_gguf
from tests.llm import tiny
from tests.llm.engine.test_interleaving import in_use
from tests.llm.tiny import TOKENS
from tests.measures import nmse


@pytest.fixture(params=["rwkv7", "llama"])
def written(request, tmp_path):
    return tiny.write(tmp_path, request.param)


def load(path, backend="numpy", **options):
    return llm.load(path, backend, precision="exact", fallback=False, **options)


def test_sequences_of_different_lengths_take_turns_on_one_plan(written, backend):
    path, true_logits = written
    model = load(path, backend)
    texts = {model.sequence(): TOKENS[:13], model.sequence(): TOKENS[20:29]}
    for sequence, text in texts.items():
        assert sequence.feed(text[:-6], logits=False) is None
    for _ in range(6):
        for sequence, text in texts.items():
            logits = sequence.feed([text[len(sequence)]])
            assert nmse(logits, true_logits(text[: len(sequence)])[-1]) < 1e-8


def test_a_batch_in_any_order_equals_each_alone(written, backend):
    path, true_logits = written
    model = load(path, backend)
    texts = {}
    for index in range(4):  # each new sequence may grow the pools under the earlier ones
        sequence = model.sequence()
        texts[sequence] = TOKENS[7 * index :]
        for token in texts[sequence][:index]:
            sequence.feed([token])
    a, b, c, d = texts
    for batch in ([a, b, c], [d, b, a], [c, a, d, b], [b]):
        results = model.step({sequence: texts[sequence][len(sequence)] for sequence in batch})
        assert list(results) == batch
        for sequence, logits in results.items():
            assert nmse(logits, true_logits(texts[sequence][: len(sequence)])[-1]) < 1e-8
    assert [len(sequence) for sequence in texts] == [3, 5, 4, 5]


def test_a_feed_longer_than_a_step_and_the_first_cache_keeps_everything(written, backend):
    path, true_logits = written
    tokens = np.random.default_rng(0).integers(0, 256, 560)
    model = load(path, backend)
    bystander, sequence = model.sequence(), model.sequence()
    bystander.feed(TOKENS[:33])
    assert nmse(sequence.feed(tokens), true_logits(tokens)[-1]) < 1e-8
    assert nmse(bystander.feed(TOKENS[33:34]), true_logits(TOKENS[:34])[-1]) < 1e-8


@pytest.mark.parametrize("architecture", ["rwkv7", "llama"])
def test_nan_in_a_freed_slot_does_not_reach_its_next_owner(tmp_path, backend, architecture):
    settings, weights = getattr(tiny, architecture)()
    expected = getattr(tiny, f"{architecture}_logits")(settings, weights, TOKENS[:3])
    poison = next(token for token in range(1, 256) if token not in TOKENS)
    weights["token_embd.weight"][poison] = np.nan
    model = load(write_gguf(tmp_path / "a.gguf", architecture, settings, weights), backend)
    with model.sequence() as spoiled:
        for _ in range(3):
            spoiled.feed([poison] * 4)
        pools = [x for own in model._runner.states.values() for x in own]
        assert any(np.isnan(state.read()).any() for state in pools)
    assert nmse(model.sequence().feed(TOKENS[:3]), expected[-1]) < 1e-8
    assert len(model._runner.cache.slots.references) == 1  # so it was the same slot


def test_a_context_that_is_no_power_of_two_fills_to_its_last_token(written):
    path, true_logits = written
    sequence = load(path, context=23).sequence()
    sequence.feed(TOKENS[:10])
    with pytest.raises(gg.Error, match="10 tokens and 14 more do not fit in 23"):
        sequence.feed(TOKENS[10:24])
    assert nmse(sequence.feed(TOKENS[10:23], "all"), true_logits(TOKENS[:23])[10:]) < 1e-8


def test_a_collected_sequence_frees_its_slot(written):
    model = load(written[0])
    for _ in range(3):
        model.sequence().feed([1])
    assert in_use(model) == (0, 0)


def test_a_recurrent_state_carries_a_sequence_over_to_another(tmp_path):
    path, true_logits = tiny.write(tmp_path, "rwkv7")
    model = load(path)
    first, second = model.sequence(), model.sequence()
    np.testing.assert_array_equal(first.state, np.zeros(2 * (64 + 2 * 32 * 32 + 64)))
    first.feed(TOKENS[:5])
    second.state = first.state
    assert nmse(second.feed(TOKENS[5:6]), true_logits(TOKENS[:6])[-1]) < 1e-8
    with pytest.raises(gg.ShapeError, match=r"expected shape \(4352,\)"):
        second.state = np.zeros(3)


def test_threads_may_share_a_model(written):
    path, true_logits = written
    model = load(path)
    texts = [TOKENS[start : start + 8] for start in range(6)]

    def decode(text):
        with model.sequence() as sequence:
            return [sequence.feed([token]) for token in text]

    with ThreadPoolExecutor(3) as threads:
        for text, logits in zip(texts, threads.map(decode, texts)):
            assert nmse(np.array(logits), true_logits(text)) < 1e-8


def test_decoding_rwkv7_passes_only_tokens_and_slots(tmp_path):
    model = load(tiny.write(tmp_path, "rwkv7")[0])
    assert set(model.plan().inputs) == {"tokens", "slots"}


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([], "at least one token"),
        ([1, 264], "264 is outside the vocabulary"),
        ([-1], "-1 is outside the vocabulary"),
        ([1.5], "list of integers"),
        ([[1, 2]], "list of integers"),
        ("text", "tokenizer.encode"),
        (7, "list of integers"),
    ],
)
def test_bad_tokens_are_refused_and_change_nothing(tmp_path, tokens, message):
    sequence = load(tiny.write(tmp_path, "rwkv7")[0]).sequence()
    with pytest.raises(gg.Error, match=message):
        sequence.feed(tokens)
    assert len(sequence) == 0
    assert not sequence.state.any()


def test_a_batch_with_a_closed_or_foreign_sequence_moves_none(written):
    model = load(written[0])
    good, closed, foreign = model.sequence(), model.sequence(), load(written[0]).sequence()
    closed.close()
    with pytest.raises(gg.Error, match="closed"):
        closed.feed([1])
    with pytest.raises(gg.Error, match="closed"):
        model.step({good: 1, closed: 1})
    with pytest.raises(gg.Error, match="not a sequence of this model"):
        model.step({good: 1, foreign: 1})
    assert len(good) == 0
