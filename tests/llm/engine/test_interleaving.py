"""Everything that sequences can do, in a seeded random order, on each architecture."""

import random

import numpy as np
import pytest

from ggpy import llm
from ggpy.llm.cache.slot_ops import SlotOps
from ggpy.llm.engine.step import Step
from tests.formats.pth_writer import write_pth
from tests.llm import tiny_rwkv
from tests.measures import nmse

SHARED = ["kimi-linear", "llama", "qwen35", "qwen35moe", "qwen3next", "rwkv6", "rwkv7"]
HISTORY, ROUNDS = 3, 2


class Session:
    """Four sequences, the tokens that each should hold, and all the logits that came back."""

    def __init__(self, model, folder, fresh_plans=False):
        self.model, self.path, self.fresh_plans = model, folder / "sequence", fresh_plans
        self.random = random.Random(0)
        self.texts = {model.sequence(HISTORY): [] for _ in range(4)}
        self.reach = dict.fromkeys(self.texts, 0)  # how many tokens each can take back
        self.seen = []

    def play(self):
        moves = [self.feed, self.swap, self.replace, self.fork, self.rollback, self.restore]
        for _ in range(ROUNDS):
            for move in self.random.sample(moves, len(moves)):
                if self.fresh_plans:
                    self.model._runner._steps.clear()
                    self.model._runner.slot_ops._plans.clear()
                # Whatever the move touched takes a step, so that any harm shows.
                touched = move(max(self.random.sample(list(self.texts), 2), key=self.reach.get))
                others = [x for x in self.texts if x not in touched]
                batch = touched + self.random.sample(
                    others, self.random.randint(3, 4) - len(touched)
                )
                self.step(self.random.sample(batch, len(batch)))
                assert all(len(sequence) == len(text) for sequence, text in self.texts.items())
        for sequence in self.texts:
            sequence.close()
        return self.seen

    def note(self, sequence, tokens, logits):
        for token, row in zip(tokens, logits, strict=True):
            self.texts[sequence].append(token)
            self.seen.append((tuple(self.texts[sequence]), row))
        self.reach[sequence] = min(self.reach[sequence] + len(tokens), HISTORY)

    def step(self, batch):
        tokens = {sequence: self.random.randrange(256) for sequence in batch}
        for sequence, logits in self.model.step(tokens).items():
            self.note(sequence, [tokens[sequence]], [logits])

    def feed(self, sequence):
        tokens = self.random.choices(range(256), k=self.random.randint(3, 4))
        self.note(sequence, tokens, sequence.feed(tokens, "all"))
        return [sequence]

    def swap(self, sequence):
        """Two sequences take turns on the plan for one."""
        pair = [sequence, self.another(sequence)]
        for each in pair * 2:
            self.step([each])
        return pair

    def replace(self, sequence):
        self.close(sequence)
        return self.add(self.model.sequence(HISTORY), [], 0)

    def fork(self, sequence):
        self.close(self.another(sequence))
        (twin,) = self.add(sequence.fork(), self.texts[sequence], self.reach[sequence])
        return [sequence, *self.rollback(twin)]

    def rollback(self, sequence):
        count = self.random.randint(min(self.reach[sequence], 1), self.reach[sequence])
        sequence.rollback(count)
        del self.texts[sequence][len(self.texts[sequence]) - count :]
        self.reach[sequence] -= count
        return [sequence]

    def restore(self, sequence):
        sequence.save(self.path)
        self.close(self.another(sequence))
        (again,) = self.add(
            self.model.restore(self.path), self.texts[sequence], self.reach[sequence]
        )
        return [sequence, *self.rollback(again)]

    def another(self, sequence):
        return self.random.choice([x for x in self.texts if x is not sequence])

    def add(self, sequence, text, reach):
        self.texts[sequence], self.reach[sequence] = list(text), reach
        return [sequence]

    def close(self, sequence):
        sequence.close()
        del self.texts[sequence]


def load(path, backend):
    return llm.load(path, backend, precision="exact", fallback=False)


def worst_error(model, seen):
    """Against a new sequence for each text, with no other sequence open."""
    alone = {}
    for text, _ in reversed(seen):
        if text not in alone:
            with model.sequence() as sequence:
                for at, token in enumerate(text):
                    alone[text[: at + 1]] = sequence.feed([token])
    return np.max([nmse(logits, alone[text]) for text, logits in seen])


@pytest.fixture(scope="module", params=[*SHARED, "4", "5.2"])
def path(request, tmp_path_factory):
    if request.param in SHARED:
        return request.getfixturevalue("shared") / "models" / "gguf" / f"{request.param}.gguf"
    return write_pth(tmp_path_factory.mktemp("rwkv") / "a.pth", tiny_rwkv.checkpoint(request.param))


def test_every_shared_architecture_is_covered(shared):
    assert sorted(path.stem for path in (shared / "models" / "gguf").glob("*.gguf")) == SHARED


def test_each_sequence_is_as_if_alone_and_reused_plans_equal_fresh_ones(
    tmp_path, path, tuned_backend
):
    model = load(path, tuned_backend)
    reused = Session(model, tmp_path).play()
    assert {step.backend for step in model.plan(sequences=4).steps} == {tuned_backend}
    assert worst_error(model, reused) < 1e-8
    fresh = Session(load(path, tuned_backend), tmp_path, fresh_plans=True).play()
    np.testing.assert_array_equal([row for _, row in reused], [row for _, row in fresh])


def keep_the_first_slots(monkeypatch):
    run, first = Step.run, {}
    monkeypatch.setattr(
        Step, "run", lambda step, slots, *rest: run(step, first.setdefault(step, slots), *rest)
    )


def leave_freed_slots_as_they_are(monkeypatch):
    monkeypatch.setattr(SlotOps, "clear", lambda slot_ops, slot: None)


@pytest.mark.parametrize("plant", [keep_the_first_slots, leave_freed_slots_as_they_are])
def test_a_planted_stale_slot_is_noticed(tmp_path, monkeypatch, plant):
    path = write_pth(tmp_path / "a.pth", tiny_rwkv.checkpoint("7"))
    with monkeypatch.context() as faulty:
        plant(faulty)
        seen = Session(load(path, "numpy"), tmp_path).play()
    assert worst_error(load(path, "numpy"), seen) > 1e-3
