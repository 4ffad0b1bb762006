"""Feeds sequences through verify steps, and compares all logits with those of plain decoding."""

import functools

import numpy as np

from ggpy import llm
from tests.llm.tiny import TOKENS
from tests.measures import nmse

TEXTS = [[token % 200 for token in TOKENS[at:] + TOKENS[:at]] for at in range(3)]


@functools.cache
def one_by_one(path, **options):
    """`[text, token, vocabulary]`, on the reference backend."""
    model = llm.load(path, "numpy", precision="exact", fuse=False, **options)
    sequences = [model.sequence() for _ in TEXTS]
    steps = [model.step(dict(zip(sequences, tokens))).values() for tokens in zip(*TEXTS)]
    return np.array(list(zip(*steps)))


def check_drafts(model, path, alone=True, **options):
    """Every count of accepted drafts, drafts across a page's end, and plain steps in between."""
    runner, true = model._runner, one_by_one(path, **options)
    sequences = [model.sequence() for _ in TEXTS]

    def verify(drafts):
        """By text, how many drafts are right, and how many wrong ones follow."""
        batch = [sequences[at]._data for at in drafts]
        slots, starts = [x.slot for x in batch], [x.length for x in batch]
        kept = [1 + right for right, _ in drafts.values()]
        fed = [
            TEXTS[at][start : start + 1 + right] + [201] * wrong
            for start, (at, (right, wrong)) in zip(starts, drafts.items())
        ]
        counts, on_device = list(map(len, fed)), runner.on_one_accelerator
        with runner.lock:
            runner.reserve(starts, counts)
            step = runner.schedule_verify(starts, counts, on_device)
            logits = runner.wait(runner.run(step, slots, starts, [x for own in fed for x in own]))
            if on_device:
                logits = runner.sampler_buffers.logits.read()
            runner.commit(step, slots, starts, kept)
        for at, data, own, count in zip(drafts, batch, kept, counts):
            assert nmse(logits[:own], true[at, data.length : data.length + own]) < 1e-8
            logits, data.length = logits[count:], data.length + own
        if runner.cache.caches.pools:
            assert runner.cache.pages.used == sum(-(-len(x) // 16) for x in sequences)

    def decode():
        for at, sequence in enumerate(sequences):
            place = len(sequence)
            assert nmse(sequence.feed([TEXTS[at][place]]), true[at, place]) < 1e-8

    verify({0: (3, 0), 1: (0, 3)})
    decode()
    verify({2: (2, 1), 0: (1, 2), 1: (0, 0)})
    verify({0: (4, 1), 2: (0, 0)})
    verify({1: (0, 0), 0: (3, 3)})  # the accepted ones fill a page
    decode()
    if alone:
        for right in range(4):
            verify({1: (right, 3 - right)})  # the last crosses a page's end
        verify({2: (12, 3)})
        decode()
