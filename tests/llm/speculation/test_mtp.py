"""Qwen3.5's multi-token prediction head: its logits, its files, and the drafts that it makes."""

import logging
import os
import re
from pathlib import Path

import numpy as np
import pytest

import ggpy as gg
from ggpy import llm
from ggpy.llm.convert.conversion import convert
from ggpy.llm.engine.step import StepKind
from ggpy.llm.speculation import mtp
from ggpy.llm.speculation.drafter import DraftRequest
from tests.formats.writers import write_folder
from tests.llm import hybrids, libllama, published
from tests.llm.hybrid_logits import true_draft_logits, true_logits
from tests.llm.models.test_hybrids import load
from tests.llm.speculation.test_replies import free_rows
from tests.llm.tiny import TOKENS
from tests.measures import nmse


def make(architecture="qwen35moe", **changes):
    return hybrids.make(architecture, mtp_num_hidden_layers=1, **changes)


@pytest.fixture
def head_logits(monkeypatch):
    """Gets the `[sequences, 1, vocabulary]` logits of each step that a head runs."""
    seen = []

    class Step(mtp.Step):
        def run(self, inputs):
            seen.append(super().run(inputs)[0])

    monkeypatch.setattr(mtp, "Step", Step)
    monkeypatch.setattr(mtp, "StepKind", lambda _, *sizes: StepKind("all", *sizes))
    return seen


def fed(model, tokens, *cuts):
    """A sequence that has all but the last of the tokens."""
    sequence = model.sequence()
    for piece in np.split(tokens[:-1], cuts) if tokens[:-1] else ():
        sequence.feed(piece)
    return sequence


def drafter(model):
    return model._loop.drafting.speculator.drafter


def propose(model, *requests):
    """Each request is a sequence, its tokens and the length of its draft."""
    asked = [DraftRequest(tokens, sequence._data.slot, most) for sequence, tokens, most in requests]
    return [draft.tokens for draft in drafter(model).propose(asked)]


def assert_true_drafts(model, head_logits, config, weights, tokens=TOKENS[:16]):
    expected = true_draft_logits(config, weights, tokens, 3)
    head_logits.clear()
    assert propose(model, (fed(model, tokens), tokens, 3)) == [expected.argmax(-1).tolist()]
    assert nmse(np.concatenate(head_logits)[:, 0], expected) < 1e-8


def test_a_batch_gets_the_true_drafts_and_the_model_is_not_disturbed(
    tmp_path, backend, head_logits
):
    config, weights = make("qwen35")
    model = load(write_folder(tmp_path, config, weights), backend, draft="mtp")
    # The first has been fed nothing, and the second's drafts reach into a new page.
    texts, counts = [TOKENS[:1], TOKENS[3:19], TOKENS[:34]], [2, 4, 3]
    sequences = [fed(model, texts[0]), fed(model, texts[1], 1, 9), fed(model, texts[2], 32).fork()]
    expected = [true_draft_logits(config, weights, *each) for each in zip(texts, counts)]
    pages = model._runner.cache.pages
    model._runner.cache.collect()
    used = pages.used
    for _ in range(2):
        head_logits.clear()
        drafts = propose(model, *zip(sequences, texts, counts))
        assert drafts == [logits.argmax(-1).tolist() for logits in expected]
        for row, index in enumerate([1, 2, 0]):
            found = [step[row, 0] for step in head_logits[: counts[index]]]
            assert nmse(np.array(found), expected[index]) < 1e-8
    assert pages.used == used
    assert all(step.backends == {backend} for step in drafter(model)._steps.values())

    longer = [*texts[1], 5, 6, 7]
    assert nmse(sequences[1].feed(longer[-4:-1]), true_logits(config, weights, longer)[-2]) < 1e-8
    propose(model, (sequences[1], longer, 1))
    assert nmse(head_logits[-1][0], true_draft_logits(config, weights, longer, 1)) < 1e-8


def test_greedy_replies_are_the_same_while_drafts_are_accepted_and_rejected(tmp_path, monkeypatch):
    """Weak layers leave the next token mostly to the last, so the head is often right."""
    config, weights = make()
    for name in weights:
        if re.search(r"(o|out|down)_proj|mtp\.(fc|norm|pre)|model\.norm", name):
            weights[name] /= 32
    weights["mtp.fc.weight"][:, : hybrids.WIDTH] += np.eye(hybrids.WIDTH) / 8
    model = free_rows(load(write_folder(tmp_path, config, weights), draft="mtp"))
    real, proposed = drafter(model).propose, []

    def watched(requests):
        drafts = real(requests)
        proposed.extend((list(x.tokens), draft.tokens) for x, draft in zip(requests, drafts))
        return drafts

    monkeypatch.setattr(drafter(model), "propose", watched)
    prompts = [TOKENS[:13], TOKENS[5:7], TOKENS[20:40]]
    for is_cached in (False, True):
        replies = list(model.generate_batch(prompts, 24, temperature=0))
        for prompt, reply in zip(prompts, replies):
            logits = true_logits(config, weights, prompt + reply.tokens[:-1])
            assert reply.tokens == logits[-24:].argmax(-1).tolist()
            assert bool(reply.cached_tokens) == is_cached
            prompt += [*reply.tokens, 9]
        accepted = sum(x.accepted_tokens for x in replies)
        assert 10 < accepted < sum(x.drafted_tokens for x in replies) - 10
    for tokens, draft in proposed:
        assert draft == true_draft_logits(config, weights, tokens, len(draft)).argmax(-1).tolist()


@pytest.mark.parametrize("architecture", ["qwen35moe", "qwen3next"])
def test_convert_keeps_the_head(tmp_path, architecture, head_logits):
    config, weights = make(architecture)
    folder = write_folder(tmp_path / "model", config, weights)
    for path in (folder, convert(folder, tmp_path / "model.gguf", "f32")):
        assert_true_drafts(load(path, draft="mtp"), head_logits, config, weights)


def test_the_head_of_ollamas_first_files_is_read_and_converted(tmp_path, head_logits):
    config, weights = make()
    parts = {
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "post_attention_norm",
        r"self_attn\.o_proj": "attn_output",
        r"self_attn\.(\w+?)(_proj)?\b": r"attn_\1",
        r"mlp\.gate\b": "ffn_gate_inp",
        r"mlp\.shared_expert_gate": "ffn_gate_inp_shexp",
        r"mlp\.shared_expert\.(\w+)_proj": r"ffn_\1_shexp",
    }

    def add_head(settings, tensors):
        for source in (name for name in weights if name.startswith("mtp.")):
            name, tensor = source, weights[source]
            for old, new in parts.items():
                name = re.sub(old, new, name)
            tensors[name] = tensor + name.endswith("_norm.weight")

    path = hybrids.write(tmp_path, config, weights, published.as_ollama, add_head)
    for each in (path, convert(path, tmp_path / "converted.gguf", "f32")):
        assert_true_drafts(load(each, draft="mtp"), head_logits, config, weights)


def test_a_head_with_its_own_embedding_and_output_uses_them(tmp_path, head_logits):
    config, weights = make("qwen35")
    table = weights["model.embed_tokens.weight"]
    own = {"mtp.embed_tokens.weight": table[::-1], "mtp.shared_head.head.weight": -table}
    weights |= {name: np.ascontiguousarray(tensor) for name, tensor in own.items()}
    model = load(write_folder(tmp_path, config, weights), draft="mtp")
    assert_true_drafts(model, head_logits, config, weights)


@pytest.mark.parametrize("is_gguf", [False, True])
def test_saved_sequences_pass_between_models_with_and_without_the_head(tmp_path, is_gguf):
    config, weights = make("qwen35")
    path = write_folder(tmp_path / "model", config, weights)
    path = convert(path, tmp_path / "model.gguf", "f32") if is_gguf else path
    plain, drafting = load(path), load(path, draft="mtp")
    assert not any("blk.3" in str(x.name) for step in plain.plan().steps for x in step.span.inputs)
    expected = true_logits(config, weights, TOKENS[:20])[-1]
    for source, target in ((plain, drafting), (drafting, plain)):
        with source.sequence(history=2) as sequence:
            sequence.feed([*TOKENS[:19], 0])
            sequence.save(tmp_path / "saved")
        with target.restore(tmp_path / "saved") as sequence:
            sequence.rollback(1)
            assert nmse(sequence.feed([TOKENS[19]]), expected) < 1e-8


def test_a_missing_or_damaged_head_is_an_error_only_when_it_is_asked_for(tmp_path, caplog):
    for architecture in ("qwen35", "kimi-linear"):
        path = write_folder(tmp_path / architecture, *hybrids.make(architecture))
        with pytest.raises(gg.FileError, match=r"multi-token prediction head.*has none"):
            load(path, draft="mtp")
    config, weights = make("qwen35")
    del weights["mtp.fc.weight"]
    path = write_folder(tmp_path / "damaged", config, weights)
    with pytest.raises(gg.FileError, match=r"mtp\.fc\.weight.*is missing"):
        load(path, draft="mtp")
    with caplog.at_level(logging.WARNING):
        converted = convert(path, tmp_path / "model.gguf", "f32")
    assert "MTP head" in caplog.text
    assert nmse(load(converted).logits(TOKENS), true_logits(config, weights, TOKENS)) < 1e-8
    with pytest.raises(gg.Error, match="stages"):
        llm.load(path, draft="mtp", stages=2)


@pytest.mark.peer
@pytest.mark.parametrize("architecture", ["qwen35", "qwen35moe"])
def test_the_heads_logits_are_llama_cpps_at_every_position(tmp_path, architecture, head_logits):
    folder = Path(os.environ.get("GGPY_GGML_LIB", ""))
    if not (folder / "libllama.so").exists():
        pytest.skip("no libllama; set GGPY_GGML_LIB to the folder that holds libllama.so")
    source = write_folder(tmp_path / "model", *make(architecture))
    path = convert(source, tmp_path / "model.gguf", "f32")
    model = load(path, "cpu", draft="mtp")
    with model.sequence() as sequence:
        for at, token in enumerate(TOKENS):
            propose(model, (sequence, TOKENS[: at + 1], 1))
            sequence.feed([token])
    expected = libllama.mtp_logits(folder, path, TOKENS)
    assert max(nmse(a[0, 0], b) for a, b in zip(head_logits, expected, strict=True)) < 1e-8
