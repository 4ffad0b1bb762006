"""The cases with recurrent states or latent caches, in each kind of step that the engine takes."""

import numpy as np
import pytest

from tests.llm.architectures import folders
from tests.llm.architectures.folders import COLUMNS, TOKENS, worst_error
from tests.llm.architectures.test_logits import load
from tests.llm.speculation.verifying import check_drafts


@pytest.mark.parametrize("name", ["mamba2-groups", "nemotron-h-moe", "lfm2-moe", "deepseek-v3"])
def test_ragged_steps_prefixes_and_drafts_keep_the_logits(tmp_path, backend, name):
    folder, (_, expected) = folders.write(tmp_path, name), folders.stored(name)
    model = load(folder, backend, fuse=backend != "numpy")

    sequences = [model.sequence() for _ in range(3)]
    for counts in ([5, 1, 18], [1, 2, 3], [1, 1, 1], [17, 1, 2]):
        fed = {x: TOKENS[len(x) :][:count] for x, count in zip(sequences, counts)}
        logits = np.array([*model.step(fed).values()])
        assert worst_error(logits[:, COLUMNS], expected[[len(x) - 1 for x in sequences]]) < 1e-8

    for end in (20, 40):
        (reply,) = model.generate_batch([TOKENS[:end]], 1, temperature=0, logprobs=1)
    assert reply.cached_tokens >= 16
    logits = model.logits(TOKENS[:40])[-1].astype(np.float64)
    assert reply.tokens == [logits.argmax()]
    best = logits.max() - np.logaddexp.reduce(logits)
    assert reply.logprobs[0][reply.tokens[0]] == pytest.approx(best, abs=1e-4)

    check_drafts(load(folder, backend, fuse=backend != "numpy"), folder)
