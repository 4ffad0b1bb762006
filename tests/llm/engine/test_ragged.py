"""Steps with any number of tokens for each sequence, and the few plans behind them."""

import itertools
import random

import numpy as np
import pytest

import ggpy as gg
from ggpy import llm
from ggpy.llm.engine import runner
from ggpy.llm.engine.chunks import ragged_chunks
from tests.formats.writers import write_gguf
from tests.llm import tiny
from tests.llm.tiny import TOKENS
from tests.measures import nmse


def test_chunks_are_full_and_hold_each_token_once():
    dice = random.Random(0)
    for _ in range(200):
        counts = dice.choices([1, 1, 2, 7, 8, 9, 20], k=dice.randint(1, 9))
        owners = [at for at, count in enumerate(counts) for _ in range(count)]
        chunks, finished, end = list(ragged_chunks(counts, 8, 3)), [], 0
        for chunk in chunks:
            sequences = range(len(counts))[chunk.sequences]
            own = [at for at, n in zip(sequences, chunk.counts, strict=True) for _ in range(n)]
            assert owners[chunk.tokens] == own and chunk.tokens.start == end
            assert all(chunk.counts) and len(own) <= 8 and len(sequences) <= 3
            assert len(own) == 8 or len(sequences) == 3 or chunk is chunks[-1]
            finished, end = finished + list(sequences[: chunk.finished]), chunk.tokens.stop
        assert (finished, end) == (list(range(len(counts))), len(owners))


def test_a_prompt_runs_its_last_feed_forward_for_one_token(shared):
    model = llm.load(shared / "models" / "gguf" / "llama.gguf", "numpy")
    schedule = model.plan(7)._general.schedule
    gated = [x.span.node for x in schedule.spans if x.span.node.op is gg.swiglu]
    assert [str(x.shape[1]) for x in gated] == [*["tokens"] * (len(gated) - 1), "logit_rows"]


@pytest.mark.parametrize("name", ["llama", "rwkv7", "qwen35moe", "kimi-linear"])
def test_new_sizes_and_larger_pools_build_no_plan(shared, backend, monkeypatch, name):
    monkeypatch.setattr(runner, "FIRST_LENGTH", 1)
    model = llm.load(shared / "models" / "gguf" / f"{name}.gguf", backend, fallback=False)
    first, second = model.sequence(), model.sequence()
    model.step({first: [1, 2], second: 3}), model.step({first: 4, second: 5}), first.feed([6])
    first.fork()
    plans = [model.plan(), model.plan(sequences=2), model.plan(2)]
    assert not any(plan.has_fixed_shapes or plan._general.schedule.graph.guards for plan in plans)

    def refuse(*_, **__):
        pytest.fail("it built a plan or a kernel")

    monkeypatch.setattr(gg, "compile", refuse)
    monkeypatch.setattr("ggpy.runtime.executable.Executable.__init__", refuse)
    monkeypatch.setattr("ggpy.system.cache.FileCache.read", refuse)
    for storage in (model._runner.cache.states, model._runner.cache.caches):
        if storage.pools:  # even where its first unit of memory would hold what follows
            storage.grow(storage.rows + 1)
    sequences = [first, *(first.fork() for _ in range(6))]
    second.feed(TOKENS[:33], logits=False)
    model.step(dict(zip(sequences, [[1] * 17, 2, [3, 4]])))
    for count in (1, 3, 7):
        assert np.isfinite(list(model.step(dict.fromkeys(sequences[:count], 1)).values())).all()


def test_more_sequences_than_a_step_holds_are_cut_into_several(tmp_path, need):
    path, true_logits = tiny.write(tmp_path, "llama")
    model = llm.load(path, need("cpu"), precision="exact")
    sequences = [model.sequence() for _ in range(513)]
    texts = [TOKENS[at % 7 :][: 1 + at % 3] for at in range(513)]
    expected = {tuple(x): true_logits([*x, 9])[-2:] for x in texts[:21]}
    first, second = model.step(dict(zip(sequences, texts))), model.step(dict.fromkeys(sequences, 9))
    for sequence, text in zip(sequences, texts):
        assert nmse(np.array([first[sequence], second[sequence]]), expected[tuple(text)]) < 1e-8


def sized(x):
    """The identity, written so that it needs its sizes as numbers."""
    return x * np.ones(x.shape)


@pytest.mark.parametrize("identity", [lambda x: x, sized])
def test_a_registered_architecture_takes_ragged_steps(tmp_path, monkeypatch, identity):
    def build(file):
        """Its logits are the token before + 10 * the mean of all + 100 * the position."""
        table, before = file.matrix("table", 4, 4), file.state("before", 4)
        keys, values = file.cache("keys", 4), file.cache("values", 4)

        def layer(x, batch):
            head = identity(x)[:, :, None]
            mean = batch.attend(keys, values, head * 0.0, head, head)[:, :, 0]
            return batch.previous(before, x) + mean * 10.0 + batch.positions[..., None] * 100.0

        return llm.Network(4, lambda tokens: gg.get_rows(table, tokens), [layer], identity)

    monkeypatch.setitem(llm.registry.registered, "own", build)
    table = np.eye(4, dtype=np.float32)
    model = llm.load(write_gguf(tmp_path / "a", "own", {}, {"table": table}), "numpy")
    model._runner.largest_step = 4
    texts = {model.sequence(): [] for _ in range(3)}
    for tokens in [[[0, 1, 2], [3], [1, 1]], [[2], [2], [0]], [[1], [0] * 9, [3]], [[3]]]:
        for (sequence, logits), own in zip(model.step(dict(zip(texts, tokens))).items(), tokens):
            texts[sequence] += own
            rows = table[texts[sequence]]
            expected = rows[-2:-1].sum(0) + 10 * rows.mean(0) + 100 * (len(rows) - 1)
            np.testing.assert_allclose(logits, expected, atol=1e-3)
    assert ("tokens" in model.plan(3).dims) == (identity is not sized)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([], "at least one token"),
        ([1, 264], "264 is outside the vocabulary"),
        ([[1, 2]], "list of integers"),
        (1.5, "list of integers"),
        (None, "list of integers"),
        ("text", "tokenizer.encode"),
        ([1] * 8, "1 tokens and 8 more do not fit in 8"),
        (itertools.repeat(1), "one call takes at most 100"),
    ],
)
def test_if_one_sequence_cannot_take_its_tokens_none_changes(
    tmp_path, monkeypatch, tokens, message
):
    monkeypatch.setattr(llm.arguments, "MOST_TOKENS", 100)
    path, true_logits = tiny.write(tmp_path, "llama")
    model = llm.load(path, "numpy", precision="exact", fuse=False, context=8)
    good, bad = model.sequence(), model.sequence()
    bad.feed([5])
    with pytest.raises(gg.Error, match=message):
        model.step({good: [1, 2], bad: tokens})
    logits = model.step({good: np.array([1, 2]), bad: np.array(6)})
    assert nmse(logits[good], true_logits([1, 2])[-1]) < 1e-8
    assert nmse(logits[bad], true_logits([5, 6])[-1]) < 1e-8
    assert model.step({}) == {}
