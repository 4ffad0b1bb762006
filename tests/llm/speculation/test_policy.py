"""The policy, on a made-up machine whose steps cost what the test says."""

import random

import pytest

from ggpy.llm.speculation.drafter import Draft, DraftRequest
from ggpy.llm.speculation.speculator import LONGEST_DRAFT, Speculator


class Guesser:
    """The true text is all zeros, and each guess is right with some chance."""

    priors = (0.7, 0.7, 0.7, 0.7)

    def __init__(self, is_free):
        self.is_free, self.chance, self.dice = is_free, 0.0, random.Random(0)

    def propose(self, requests):
        guess = lambda: int(self.dice.random() >= self.chance)  # noqa: E731
        return [Draft([guess() for _ in range(x.most)]) for x in requests]


def speed(speculator, chance, row_cost, sequences=1, steps=1500):
    """Tokens a second, where plain decoding gives 1; and the drafts of each step."""
    speculator.drafter.chance = chance
    texts = speculator.__dict__.setdefault("texts", [[0] for _ in range(sequences)])
    seconds, before, counts = 0.0, sum(map(len, texts)), []
    for _ in range(steps):
        requests = [DraftRequest(text, at, LONGEST_DRAFT) for at, text in enumerate(texts)]
        drafts = speculator.drafts(requests, 64)
        for text, draft in zip(texts, drafts):
            text += [0] * (1 + [*draft, 1].index(1))
        counts.append(sum(map(len, drafts)))
        speculator.record(sequences, counts[-1], cost := row_cost(counts[-1]))
        seconds += cost
    return (sum(map(len, texts)) - before) / sequences / seconds, counts


def best_speed(chance, cost):
    return max(sum(chance**at for at in range(n + 1)) / cost(n) for n in range(LONGEST_DRAFT + 1))


COSTS = {
    "cheap": lambda drafts: 1 + 0.08 * drafts,
    "dear": lambda drafts: 1 + 0.5 * drafts,
    "a cliff": lambda drafts: 1 + 0.05 * drafts + 2 * (drafts > 3),
    "a step": lambda drafts: 1 + 0.02 * drafts + 0.9 * (drafts > 0),
}


@pytest.mark.parametrize("is_free", [True, False])
@pytest.mark.parametrize("cost", COSTS)
@pytest.mark.parametrize("chance", [0.0, 0.3, 0.6, 0.9, 1.0])
def test_it_comes_near_the_best_fixed_length(is_free, cost, chance):
    found, _ = speed(Speculator(Guesser(is_free)), chance, COSTS[cost], steps=600)
    assert found > max(0.85 * best_speed(chance, COSTS[cost]), 0.94)


@pytest.mark.parametrize("is_free", [True, False])
def test_it_drafts_again_when_the_guesses_improve(is_free):
    speculator = Speculator(Guesser(is_free))
    _, counts = speed(speculator, 0.0, COSTS["dear"], steps=600)
    assert sum(map(bool, counts[100:])) < 25
    assert speed(speculator, 1.0, COSTS["dear"], steps=600)[0] > 1.5


def test_it_drafts_again_when_rows_get_cheaper():
    speculator = Speculator(Guesser(is_free=True))
    assert not any(speed(speculator, 0.9, lambda drafts: 1 + 2 * drafts, steps=300)[1][100:])
    assert min(speed(speculator, 0.9, COSTS["cheap"], steps=2000)[1][-100:]) > 1


def test_a_batch_stops_drafting_when_its_rows_cost_their_share():
    found, counts = speed(Speculator(Guesser(True)), 0.6, lambda n: 1 + n / 16, 16, steps=300)
    assert found > 0.96 and not any(counts[-100:])
    found, counts = speed(Speculator(Guesser(True)), 0.9, lambda n: 1 + n / 200, 16, steps=100)
    assert found > 2.5 and max(counts) == 64


def test_a_token_on_the_device_is_awaited_only_for_a_good_draft():
    for chance, is_promising in [(0.0, False), (1.0, True)]:
        speculator = Speculator(Guesser(is_free=True))
        speed(speculator, chance, COSTS["cheap"], steps=50)
        assert speculator.is_promising([DraftRequest([0], 9, 8)], 64) == is_promising
