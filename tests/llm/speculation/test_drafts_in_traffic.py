"""Random arrivals, shared prefixes, cancellations and preemption, with drafts of every quality."""

import random

import pytest

from ggpy import llm
from ggpy.llm.engine import runner
from ggpy.llm.speculation import speculator
from ggpy.llm.speculation.drafter import Draft
from tests.llm.scheduler.test_traffic import (
    ARCHITECTURES,
    SAMPLING,
    Traffic,
    assert_no_leak,
    worst_error,
)


class Spoiler:
    """It has each seeded reply from another model, and spoils its drafts at random."""

    is_free, priors = True, (0.9,)

    def __init__(self, traffic, other):
        self.traffic, self.other, self.dice = traffic, other, random.Random(0)
        self.texts, self.owners = {}, {}

    def propose(self, requests):
        drafts = []
        for tokens, slot, most in requests:
            (request,) = (x for x in self.traffic.requests if x.tokens is tokens)
            assert self.owners.setdefault(slot, request) is request
            if request not in self.texts:
                prompt, seed = request.prompt.tolist(), self.traffic.seeds.get(request, 0)
                reply = self.other.generate_tokens(prompt, 50, **SAMPLING, seed=seed)
                self.texts[request] = prompt + list(reply)
            right = self.texts[request][len(tokens) :][: self.dice.randint(0, 5)]
            drafts.append(Draft((right + [1] * self.dice.randint(0, 2))[:most]))
        return drafts

    def forget(self, slot):
        self.owners.pop(slot, None)


def all_that_fit(chances, _, most):
    return [min(len(own), most // len(chances)) for own in chances]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_request_with_drafts_is_as_if_alone(shared, backend, monkeypatch, architecture):
    monkeypatch.setattr(runner, "FIRST_LENGTH", 1)
    monkeypatch.setattr("tests.llm.scheduler.test_traffic.PAGES", 8)
    if backend == "cpu" and architecture in ARCHITECTURES[::2]:  # it stands in for a GPU
        monkeypatch.setattr(runner.Runner, "on_one_accelerator", True)
    path = shared / "models" / "gguf" / f"{architecture}.gguf"
    model, other = (llm.load(path, backend, precision="exact", fallback=False) for _ in range(2))
    traffic = Traffic(model, seed=1, count=20)
    other.stop_tokens = model.stop_tokens = frozenset()
    model._loop.use_drafts(drafter := Spoiler(traffic, other))
    monkeypatch.setattr(speculator, "draft_lengths", all_that_fit)
    requests = traffic.play()
    assert worst_error(path, traffic) < 1e-3
    assert 20 < sum(x.accepted_tokens for x in requests) < sum(x.drafted_tokens for x in requests)
    model._loop.drafting.sweep()
    assert not drafter.owners and (traffic.preempted or architecture == "rwkv7")
    assert_no_leak(model)
