"""Replies with drafts are those without."""

import gc
import itertools
import weakref

import numpy as np
import pytest

import ggpy as gg
from ggpy import llm
from ggpy.llm.speculation.drafter import Draft
from ggpy.llm.speculation.speculator import Speculator
from ggpy.runtime.budget import NoRoomError
from tests.llm import tiny
from tests.llm.tiny import TOKENS

PROMPTS = [TOKENS[:13], TOKENS[5:7], TOKENS[20:40]]
OPTIONS = {"temperature": 0.9, "seed": 3, "presence_penalty": 0.5, "logprobs": 1}


def load(path, backend="numpy", **options):
    return llm.load(path, backend, precision="exact", fuse=backend != "numpy", **options)


def free_rows(model):
    """Every step seems to take as long as any other."""
    drafting, clock = model._loop.drafting, itertools.count().__next__
    drafting.speculator = Speculator(drafting.speculator.drafter, on_a_gpu=True, clock=clock)
    return model


class Oracle:
    """It knows the replies, and by turns drafts nothing, or gets a token wrong, or none."""

    is_free, priors = True, (0.9,)

    def __init__(self, replies):
        self.texts = [prompt + reply.tokens for prompt, reply in zip(PROMPTS, replies)]
        self.turns, self.slots = itertools.cycle([4, 0, None, 2, 4, None, None, 1]), set()

    def propose(self, requests):
        drafts = []
        for tokens, slot, most in requests:
            (text,) = (x for x in self.texts if x[: len(tokens)] == tokens)
            right, true = next(self.turns), text[len(tokens) :]
            drafts.append(Draft([] if right is None else [*true[:right], 0, 0][: min(most, 4)]))
            self.slots.add(slot)
        return drafts

    def forget(self, slot):
        self.slots.discard(slot)


def check_replies(model, count=26):
    expected = list(model.generate_batch(PROMPTS, count, **OPTIONS))
    model._loop.use_drafts(oracle := Oracle(expected))
    found = list(free_rows(model).generate_batch(PROMPTS, count, **OPTIONS))
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.tokens == theirs.tokens and not theirs.drafted_tokens
        for x, y in zip(ours.logprobs, theirs.logprobs, strict=True):
            assert x == pytest.approx(y, abs=1e-3)
    assert not oracle.slots
    return expected, sum(x.accepted_tokens for x in found), sum(x.drafted_tokens for x in found)


@pytest.mark.parametrize("name", ["llama", "qwen35"])
def test_a_batch_keeps_its_tokens_and_logprobs(shared, name):
    model = load(shared / "models" / "gguf" / f"{name}.gguf", prefix_cache=False)
    _, accepted, drafted = check_replies(model)
    assert 10 < accepted < drafted
    model._runner.cache.collect()
    assert model._runner.cache.slots.used == model._runner.cache.pages.used == 0


@pytest.mark.parametrize("device", ["vulkan", "cuda"])
def test_so_it_does_where_tokens_pass_on_the_device(tmp_path, need, device):
    model = load(tiny.write(tmp_path, "llama")[0], need(device))
    assert model._runner.on_one_accelerator and check_replies(model)[1] > 0


def test_and_in_stages(shared, ray_cluster):
    model = load(shared / "models" / "gguf" / "qwen35.gguf", stages=2, cluster=ray_cluster)
    assert check_replies(model)[1] > 0


@pytest.mark.parametrize("where", ["schedule_verify", "prepare_commit"])
def test_without_room_drafts_are_dropped(tmp_path, monkeypatch, where):
    def refuse(*_):
        refusals.append(where)
        raise NoRoomError("full")

    owners = {"schedule_verify": "runner.Runner", "prepare_commit": "verify.VerifyStep"}
    monkeypatch.setattr(f"ggpy.llm.engine.{owners[where]}.{where}", refuse)
    refusals = []
    check_replies(load(tiny.write(tmp_path, "rwkv7")[0]))
    assert len(refusals) == 1


def test_a_reply_that_stops_among_its_drafts_leaves_the_right_prefix(tmp_path):
    path, true_logits = tiny.write(tmp_path, "rwkv7")
    model = load(path)
    text = PROMPTS[0] + list(model.generate_tokens(PROMPTS[0], 12, temperature=0))
    model = free_rows(load(path, draft=model))
    model.__dict__["stop_tokens"] = frozenset(text[-4:-3])
    (first,) = model.generate_batch(PROMPTS[:1], 12, temperature=0)
    assert first.tokens == text[13:-4] and 0 < first.accepted_tokens < first.drafted_tokens
    (second,) = model.generate_batch([[*text[:-4], 7]], 1, temperature=0, logprobs=0)
    logits = true_logits([*text[:-4], 7])[-1]
    best = logits.max() - np.logaddexp.reduce(logits)
    assert second.cached_tokens == len(text) - 4
    assert second.logprobs == [pytest.approx({logits.argmax(): best}, abs=1e-4)]


@pytest.mark.parametrize("draft", ["ngram", "rwkv7", "llama"])
def test_each_drafter_gives_the_greedy_text_up_to_a_full_context(tmp_path, draft):
    path, true_logits = tiny.write(tmp_path, "llama")
    options = {"temperature": 0, "logit_bias": {5: 100.0, 6: 100.0}}  # so it repeats itself
    draft = draft if draft == "ngram" else tiny.write(tmp_path, draft)[0]
    model = free_rows(load(path, draft=draft, context=40))
    (reply,) = model.generate_batch(PROMPTS[:1], None, **options)
    logits = true_logits(PROMPTS[0] + reply.tokens[:-1])[12:, 5:7]
    assert reply.tokens == (5 + logits.argmax(-1)).tolist() and len(reply.tokens) == 28
    assert reply.drafted_tokens


def test_a_cancelled_reply_frees_the_draft_models_memory(tmp_path):
    path, _ = tiny.write(tmp_path, "llama")
    draft = load(path)
    model, cache = free_rows(load(path, draft=draft)), draft._runner.cache
    stream = model.generate_tokens(TOKENS, 100, temperature=0)
    list(itertools.islice(stream, 12))
    assert cache.pages.used
    stream.close()
    cache.collect()
    assert cache.slots.used == cache.pages.used == 0
    gc.disable()
    try:
        runner = weakref.ref(model._runner)
        del model, stream
        assert runner() is None
    finally:
        gc.enable()


def test_a_bad_draft_is_an_error(tmp_path):
    path = tiny.write_tokenizer(tiny.write_llama_folder(tmp_path / "a", *tiny.llama()))
    for draft in (True, 3, "", ["ngram"], tmp_path / "missing"):
        with pytest.raises(gg.Error, match=r'draft: expected .*"ngram", "mtp"'):
            load(path, draft=draft)
    other = load(path)
    other.vocabulary = 500
    with pytest.raises(gg.Error, match="it has 500 tokens, not 264"):
        load(path, draft=other)
    other.vocabulary = 272
    load(path, draft=other)  # padding
    names = (path / "tokenizer.json").read_text().replace('"a"', '"?!"').replace('"b"', '"a"')
    tiny.write_tokenizer(swapped := tiny.write_llama_folder(tmp_path / "b", *tiny.llama()))
    (swapped / "tokenizer.json").write_text(names.replace('"?!"', '"b"'))
    with pytest.raises(gg.Error, match=r"its token \d+ is 'b', not 'a'"):
        load(path, draft=swapped)
