"""Sequences that cross LongRoPE's original context, of 32 tokens here, in either direction."""

import numpy as np
import pytest

from ggpy.llm.engine.runner import Runner
from tests.llm.architectures import folders
from tests.llm.architectures.folders import COLUMNS, TOKENS, worst_error
from tests.llm.architectures.test_logits import load


@pytest.fixture
def folder(tmp_path):
    return folders.write(tmp_path / "model", "phi3-long")


def test_steps_forks_rollbacks_and_saved_files_have_the_logits_of_their_length(folder, tmp_path):
    model, expected = load(folder, fuse=False), folders.stepwise("phi3-long")
    assert worst_error(expected[:32], folders.stored("phi3-long")[1][:32]) > 0.01

    def step(counts):
        logits = model.step({x: TOKENS[len(x) :][:count] for x, count in counts.items()})
        assert all(worst_error(logits[x][COLUMNS], expected[len(x) - 1]) < 1e-8 for x in counts)

    def restored(sequence):
        sequence.save(tmp_path / "saved")
        return model.restore(tmp_path / "saved")

    short, long = model.sequence(history=12), model.sequence(history=12)
    step({short: 31, long: 40})
    step({short: 1, long: 1})
    step({restored(short): 1, short.fork(): 5, restored(long): 2, long.fork(): 1})
    long.rollback(12)
    step({restored(long): 1, long.fork(): 3, long: 4, short: 1})


@pytest.mark.parametrize("draft", [None, "model"])
@pytest.mark.parametrize("on_device", [False, True])
def test_replies_and_the_prefix_cache_cross_it(folder, monkeypatch, on_device, draft):
    plain = load(folder, fuse=False)
    monkeypatch.setattr(Runner, "on_one_accelerator", on_device)
    model = load(folder, fuse=False, draft=draft and plain)
    model.stop_tokens, model.stop_texts = frozenset(), ()
    for lengths, cached in (([27], [0]), ([22, 30, 36], [21, 27, 27])):
        prompts = [TOKENS[:x] for x in lengths]
        replies = list(model.generate_batch(prompts, 8, temperature=0, logprobs=1))
        assert all(x.cached_tokens >= least for x, least in zip(replies, cached))
        for tokens, reply in zip(prompts, replies):
            for token, logprobs in zip(reply.tokens, reply.logprobs, strict=True):
                logits = plain.logits(tokens)[-1].astype(np.float64)
                best = logits.max() - np.logaddexp.reduce(logits)
                assert logprobs[token] == pytest.approx(best, abs=1e-4)
                tokens = [*tokens, token]
