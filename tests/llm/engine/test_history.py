"""Rollback and fork: how far they reach, what they cost, and what a failed call leaves."""

import copy
import random

import numpy as np
import pytest

import ggpy as gg
from ggpy import llm
from tests.formats.writers import write_gguf
from tests.llm import tiny
from tests.llm.engine.test_interleaving import in_use
from tests.llm.tiny import TOKENS
from tests.measures import nmse

VOCABULARY = 8


def load(path, backend="numpy", **options):
    return llm.load(path, backend, precision="exact", fallback=False, **options)


@pytest.fixture(params=["rwkv7", "llama"])
def written(request, tmp_path):
    return tiny.write(tmp_path, request.param)


@pytest.fixture
def counter(tmp_path, monkeypatch, need):
    """A model whose logits count how often each token is in the sequence."""

    def build(file):
        table, counts = file.matrix("table", None, VOCABULARY), file.state("n", 1, 8, 8)

        def layer(x, batch):
            x = x[:, :, None]
            first = gg.repeat(table[0], x.shape)
            ones = gg.repeat(np.ones(8), x.shape)
            return batch.recur(counts, gg.gated_linear_attn, first, x, first, ones)[:, :, 0]

        return llm.Network(VOCABULARY, lambda ids: gg.get_rows(table, ids), [layer], lambda x: x)

    monkeypatch.setitem(llm.registry.registered, "counter", build)
    table = {"table": np.eye(VOCABULARY, dtype=np.float32)}
    return load(write_gguf(tmp_path / "a.gguf", "counter", {}, table), need("cpu"))


@pytest.mark.parametrize("history", [1, 5, 64, 300])
def test_a_long_walk_can_always_go_back_by_its_history_on_few_snapshots(counter, history):
    sequence, text, reach, dice = counter.sequence(history), [], 0, random.Random(history)
    for _ in range(400):
        if dice.random() < 0.15:
            count = dice.choice([reach, min(reach, 2), dice.randint(0, reach)])
            with pytest.raises(gg.Error, match=f"take back {reach + 1} of .* only {reach};"):
                sequence.rollback(reach + 1)
            sequence.rollback(count)
            text, reach = text[: len(text) - count], reach - count
        tokens = dice.choices(range(VOCABULARY), k=dice.choice([1] * 9 + [7, 40, 40, 600]))
        text, reach = text + tokens, min(reach + len(tokens), history)
        assert sequence.feed(tokens).tolist() == np.bincount(text, minlength=VOCABULARY).tolist()
        assert in_use(counter)[0] <= 1 + 4
    sequence.close()
    assert in_use(counter) == (0, 0)


def test_without_history_nothing_is_kept_and_nothing_goes_back(written):
    model = load(written[0])
    sequence = model.sequence()
    sequence.feed(TOKENS[:4])
    assert in_use(model)[0] == 1
    with pytest.raises(gg.Error, match="history=0"):
        sequence.rollback(1)
    for bad in (-1, 0.5, "1"):
        with pytest.raises(gg.Error, match="rollback: expected an integer"):
            sequence.rollback(bad)
        with pytest.raises(gg.Error, match="history: expected an integer"):
            model.sequence(history=bad)
    assert nmse(sequence.feed(TOKENS[4:5]), written[1](TOKENS[:5])[-1]) < 1e-8


def test_a_fork_keeps_the_history_and_outlives_its_parent(written):
    path, true_logits = written
    parent = load(path).sequence(history=4)
    parent.feed(TOKENS[:4])
    twin = copy.copy(parent)
    parent.rollback(4)
    assert nmse(parent.feed(TOKENS[9:10]), true_logits(TOKENS[9:10])[-1]) < 1e-8
    parent.close()
    twin.rollback(2)
    assert nmse(twin.feed([7]), true_logits([*TOKENS[:2], 7])[-1]) < 1e-8


def test_a_fork_shares_a_cache_of_many_pages_up_to_an_odd_context(tmp_path, tuned_backend):
    path, true_logits = tiny.write(tmp_path, "llama")
    tokens = np.random.default_rng(0).integers(0, 256, 600).tolist()
    parent = load(path, tuned_backend, context=600).sequence(history=3)
    parent.feed([*tokens[:-2], 0, 0], logits=False)
    twin = parent.fork()
    twin.rollback(2)
    assert nmse(twin.feed(tokens[-2:]), true_logits(tokens)[-1]) < 1e-8


@pytest.mark.parametrize("architecture", ["rwkv7", "llama"])
def test_nan_that_was_rolled_back_is_gone(tmp_path, backend, architecture):
    settings, weights = getattr(tiny, architecture)()
    expected = getattr(tiny, f"{architecture}_logits")(settings, weights, TOKENS[:5])
    poison = next(token for token in range(1, 256) if token not in TOKENS)
    weights["token_embd.weight"][poison] = np.nan
    model = load(write_gguf(tmp_path / "a.gguf", architecture, settings, weights), backend)
    sequence = model.sequence(history=3)
    sequence.feed(TOKENS[:4])
    assert np.isnan(sequence.feed([poison] * 3)).any()
    sequence.rollback(3)
    assert nmse(sequence.feed(TOKENS[4:5]), expected[-1]) < 1e-8


def test_setting_the_state_ends_the_history_before_it(counter):
    sequence = counter.sequence(history=4)
    sequence.feed([1, 2])
    sequence.state = sequence.state * 10
    sequence.feed([3, 4])
    with pytest.raises(gg.Error, match="only 2"):
        sequence.rollback(3)
    sequence.rollback(1)
    assert sequence.feed([0]).tolist() == [1, 10, 10, 1, 0, 0, 0, 0]


def forbid_compiling(monkeypatch):
    def refuse(*arguments, **options):
        raise gg.BackendError("no more plans")

    monkeypatch.setattr(gg, "compile", refuse)


def test_a_call_whose_plan_cannot_be_built_moves_nothing(written, monkeypatch):
    path, true_logits = written
    sequence = load(path).sequence(history=3)
    for token in TOKENS[:8]:
        sequence.feed([token])
    with monkeypatch.context() as patch:
        forbid_compiling(patch)
        with pytest.raises(gg.BackendError):
            sequence.feed([1] * 30)
        with pytest.raises(gg.BackendError):
            sequence.rollback(3) if sequence.state.size else sequence.fork()
    assert len(sequence) == 8
    assert nmse(sequence.feed(TOKENS[8:12]), true_logits(TOKENS[:12])[-1]) < 1e-8


def test_a_batch_with_one_full_sequence_moves_none(written):
    path, true_logits = written
    model = load(path, context=4)
    short, full = model.sequence(history=2), model.sequence(history=2)
    full.feed(TOKENS[:4])
    with pytest.raises(gg.Error, match="do not fit in 4"):
        model.step({short: 1, full: 1})
    full.rollback(1)
    logits = model.step({short: 5, full: 6})
    assert nmse(logits[short], true_logits([5])[-1]) < 1e-8
    assert nmse(logits[full], true_logits([*TOKENS[:3], 6])[-1]) < 1e-8
