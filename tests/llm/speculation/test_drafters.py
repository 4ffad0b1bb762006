"""What n-gram lookup and a draft model propose."""

import random

import pytest

import ggpy as gg
from ggpy import llm
from ggpy.llm.speculation.draft_model import ModelDrafter
from ggpy.llm.speculation.drafter import Draft, DraftRequest
from ggpy.llm.speculation.ngram import NgramDrafter
from tests.llm import tiny
from tests.llm.tiny import TOKENS


@pytest.mark.parametrize(
    ("text", "draft", "match"),
    [
        ("a", "", 0),
        ("abcda", "", 0),
        ("abcdefg-ab", "cdef", 2),
        ("ab1234-ab5678-ab", "5678", 3),
        ("wxyzab1234 ab5678 wxyzab", "1234", 6),  # the longer match, not the later
        ("xababa", "baba", 3),
        ("0123456789abcdefghij+0123456789abcdefghij", "+012", 16),
    ],
)
def test_an_ngram_draft_is_what_followed_the_match(text, draft, match):
    whole, piecemeal, tokens = NgramDrafter(), NgramDrafter(), list(text.encode())
    for length in range(1, len(tokens)):
        piecemeal.propose([DraftRequest(tokens[:length], 3, 1)])
    for drafter in (whole, piecemeal):
        assert drafter.propose([DraftRequest(tokens, 3, 4)]) == [Draft(list(draft.encode()), match)]
        drafter.forget(3)
        assert drafter.propose([DraftRequest(tokens[-2:], 3, 4)]) == [Draft([])]


def small(tmp_path, name, **options):
    path, true_logits = tiny.write(tmp_path, name)
    model = llm.load(path, "numpy", precision="exact", fuse=False, **options)
    return model, ModelDrafter(model, name != "llama", model.vocabulary), true_logits


@pytest.mark.parametrize("name", ["llama", "rwkv7"])
def test_a_draft_model_decodes_greedily_whatever_became_of_its_last_draft(tmp_path, name):
    model, drafter, true_logits = small(tmp_path, name)
    dice, texts = random.Random(0), {4: TOKENS[:13], 7: TOKENS[20:21]}
    for _ in range(8):
        requests = [DraftRequest(text, slot, dice.randint(1, 4)) for slot, text in texts.items()]
        for (text, _, most), draft in zip(requests, drafter.propose(requests)):
            assert draft.tokens == true_logits(text + draft.tokens[:-1])[-most:].argmax(-1).tolist()
            text += draft.tokens[: dice.randint(0, most)] + dice.choices(
                TOKENS, k=dice.randint(1, 2)
            )
    for slot in texts:
        drafter.forget(slot)
    cache = model._runner.cache
    cache.collect()
    assert cache.slots.used == cache.pages.used == 0


def test_a_draft_model_stops_at_its_context_and_when_it_has_no_room(tmp_path, monkeypatch):
    model, drafter, _ = small(tmp_path, "llama", context=8)
    requests = [DraftRequest(TOKENS[:count], count, 4) for count in (9, 8, 6, 2)]
    assert [len(x.tokens) for x in drafter.propose(requests)] == [0, 1, 3, 4]

    def refuse(*_):
        raise gg.BackendError("full")

    with monkeypatch.context() as patch:
        patch.setattr(model._runner, "reserve", refuse)
        requests = [DraftRequest(TOKENS[:count], count - 1, 1) for count in (7, 3)]
        assert drafter.propose(requests) == [Draft([]), Draft([])]
    assert [len(x.tokens) for x in drafter.propose(requests)] == [1, 0]
