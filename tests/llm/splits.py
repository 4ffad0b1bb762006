"""What a model in several parts must get right, wherever the parts are."""

import functools

from ggpy import llm
from tests.llm.tiny import TOKENS
from tests.measures import nmse


@functools.cache
def reference(path):
    """The logits of a text in one piece, from the reference backend alone."""
    model = llm.load(path, "numpy", precision="exact")
    return functools.cache(lambda *tokens: model.logits(tokens)[-1])


def check_fork_and_rollback(model, path):
    a, b, c, d, e, f = TOKENS[:6]
    true = reference(path)
    with model.sequence(history=2) as sequence:
        sequence.feed([a]), sequence.feed([b])
        with sequence.fork() as twin:
            assert nmse(sequence.feed([c]), true(a, b, c)) < 1e-8
            assert nmse(twin.feed([d]), true(a, b, d)) < 1e-8
            sequence.rollback(1), twin.rollback(2)
            assert nmse(sequence.feed([e]), true(a, b, e)) < 1e-8
            assert nmse(twin.feed([f]), true(a, f)) < 1e-8
