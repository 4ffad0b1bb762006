"""Sampling on the device gives the tokens that the host's sampler gives."""

import numpy as np
import pytest

import ggpy as gg
from ggpy import llm
from ggpy.llm.engine import multi_step, runner
from ggpy.llm.engine.sampling import Sampler
from ggpy.runtime import discovery
from tests.devices import BACKENDS
from tests.formats.writers import write_gguf
from tests.llm import tiny
from tests.llm.engine.test_interleaving import in_use

PROMPT = [1, 2, 3]
OPTIONS = [
    {},
    {"temperature": 3, "top_p": 1, "min_p": 0},
    {"temperature": 1e-320},
    {"temperature": 1e300, "top_p": 0.5, "min_p": 0},
    {"top_p": 0},
    {"min_p": 0.6},
]


def chooser(backend, vocabulary, count):
    choice = multi_step.choose(gg.input("logits", (vocabulary,)), count)
    return gg.compile(choice, backend, fallback=False)


@pytest.mark.parametrize(("vocabulary", "top_k"), [(50_257, 40), (50_257, 1)])
def test_the_graph_draws_what_the_host_draws(backend, vocabulary, top_k):
    plan, random = chooser(backend, vocabulary, top_k), np.random.default_rng(0)
    drawn = set()
    for options in OPTIONS:
        host, device = (Sampler(top_k=top_k, seed=1, **options) for _ in range(2))
        for crowd in (slice(0), slice(1000, 1030), slice(-30, None)):
            logits = random.normal(-50, 2, vocabulary).astype(np.float32)
            logits[crowd] += 8  # many of the best in one group, or beside the padding
            logits[::7] = -np.inf
            token, best = plan(logits=logits, **multi_step.inputs(plan, device))
            assert (token, best) == (host.choose(logits), logits.max())
            drawn.add(int((logits > logits[int(token)]).sum()))
    assert drawn == {0} if top_k == 1 else len(drawn) > 4

    logits[[40_000, 777, 9_000]] = 0
    settings = multi_step.inputs(plan, Sampler(top_p=0))
    assert plan(logits=logits, **settings)[0] == 777 or top_k > 1
    logits[31_000] = np.nan
    assert plan(logits=logits, **settings)[1] == np.inf


@pytest.fixture
def lengths(monkeypatch):
    """Has every backend use multi-step decode, with the longest runs, and lists their lengths."""
    seen, run = [], multi_step.MultiStepDecoder.run

    def watched(*arguments):
        chosen = run(*arguments)
        seen.append(len(chosen))
        return chosen

    monkeypatch.setattr(multi_step.Runner, "on_one_accelerator", True)
    monkeypatch.setattr(multi_step, "RUN_SECONDS", 1e6)
    monkeypatch.setattr(multi_step.MultiStepDecoder, "run", watched)
    return seen


def expected(true_logits, count, prompt=PROMPT, **options):
    sampler, tokens = Sampler(**options), list(prompt)
    for _ in range(count):
        tokens.append(sampler.choose(true_logits(tokens)[-1]))
    return tokens[len(prompt) :]


@pytest.mark.parametrize(
    ("name", "architecture"),
    [("numpy", "rwkv7"), ("cuda", "rwkv7"), *((name, "llama") for name in BACKENDS)],
)
def test_generators_take_turns_and_the_host_reads_once_a_run(
    tmp_path, need, name, architecture, lengths, monkeypatch
):
    backend = need(name)
    path, true_logits = tiny.write(tmp_path, architecture)
    model = llm.load(path, backend, precision="exact", fallback=False)
    one, other = (model.generate_tokens(PROMPT, 22, seed=seed) for seed in (1, 2))
    pairs = [(next(one), next(other))]
    device, reads = discovery.backend(backend), []
    read = device.read
    monkeypatch.setattr(device, "read", lambda buffer: reads.append(buffer) or read(buffer))
    pairs += zip(one, other)
    assert [list(x) for x in zip(*pairs)] == [expected(true_logits, 22, seed=x) for x in (1, 2)]
    assert lengths == [1, 16, 16, 5, 4]
    assert len(reads) == len(lengths)


def test_multi_step_runs_grow_the_cache_and_stop_at_an_end_token_and_the_context(
    tmp_path, lengths, monkeypatch, caplog
):
    monkeypatch.setattr(runner, "FIRST_LENGTH", 1)
    path, true_logits = tiny.write(tmp_path, "llama")
    greedy = expected(true_logits, 18, temperature=0)
    model = llm.load(path, "numpy", precision="exact", context=20)
    assert list(model.generate_tokens(PROMPT, None, temperature=0)) == greedy
    assert lengths == [1, 16]
    assert "context of 20 tokens is full" in caplog.text
    for count in (0, 1, 2):
        assert list(model.generate_tokens(PROMPT, count, temperature=0)) == greedy[:count]
    monkeypatch.setattr(model, "stop_tokens", {greedy[5]})
    stopped = list(model.generate_tokens(PROMPT, temperature=0))
    assert stopped == greedy[: greedy.index(greedy[5])] != []
    assert in_use(model) == (0, 0)


def test_a_nan_within_a_multi_step_run_is_an_error_after_the_tokens_before_it(tmp_path, lengths):
    path, true_logits = tiny.write(tmp_path, "llama")
    sound = expected(true_logits, 5, seed=0)
    settings, weights = tiny.llama()
    weights["token_embd.weight"][sound[-1]] = np.nan
    write_gguf(path, "llama", settings, weights)
    tokens = llm.load(path, "numpy", precision="exact").generate_tokens(PROMPT, seed=0)
    assert [next(tokens) for _ in sound] == sound
    with pytest.raises(gg.Error, match="nan"):
        next(tokens)


def test_only_one_accelerator_and_few_candidates_get_multi_step_decode(tmp_path, backend):
    path, _ = tiny.write(tmp_path, "llama")
    suits = llm.load(path, backend)._multi_step.suits
    on_a_gpu = backend in ("cuda", "vulkan")
    assert suits(Sampler()) == suits(Sampler(temperature=0, top_k=0)) == on_a_gpu
    assert not suits(Sampler(top_k=0))
    assert not suits(Sampler(repetition_penalty=1.1))
    assert llm.load(path, [backend, "numpy"])._multi_step.suits(Sampler()) == on_a_gpu
    split = llm.load(path, [backend, "numpy"], pin={"blk.1.*": "numpy"})
    assert not split._multi_step.suits(Sampler())


def test_a_gpu_that_has_a_budget_uses_multi_step_decode(tmp_path, need):
    path, true_logits = tiny.write(tmp_path, "llama")
    options = {"budgets": {"vulkan": 50 << 20}, "precision": "exact"}
    model = llm.load(path, [need("vulkan"), "numpy"], **options)
    assert list(model.generate_tokens(PROMPT, 4, seed=1)) == expected(true_logits, 4, seed=1)
    (plan,) = model._multi_step._plans.values()
    assert {step.backend for step in plan.steps} == {"vulkan"}
