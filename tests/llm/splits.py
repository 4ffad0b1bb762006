"""What a model in several parts must get right, wherever the parts are."""

import functools

from ggpy import llm
from tests.llm.tiny import TOKENS
from tests.measures import nmse


@functools.cache
def reference(path):
    """The logits after up to four tokens, from one plan on the reference backend."""
    model = llm.load(path, "numpy", precision="exact", fuse=False)
    return lambda *tokens: model.logits([*tokens, 0, 0, 0][:4])[len(tokens) - 1]


def check_fork_and_rollback(model, path):
    """It builds one step, as that is what takes the time: nothing grows, or is fed again."""
    a, b, c, d, e, f = TOKENS[:6]
    true = reference(path)
    with model.sequence(history=1) as sequence:
        model.sequence().close()
        sequence.feed([a]), sequence.feed([b])
        with sequence.fork() as twin:
            assert nmse(sequence.feed([c]), true(a, b, c)) < 1e-8
            twin.rollback(1)
            assert nmse(twin.feed([d]), true(a, d)) < 1e-8
            sequence.rollback(1)
            assert nmse(sequence.feed([e]), true(a, b, e)) < 1e-8
            assert nmse(twin.feed([f]), true(a, d, f)) < 1e-8
