"""The rows of `compare_gpu.py`: what each is compared with, and the work of its process."""

import gc
import json
import math
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import contest
import numpy as np
import random_gguf
from model_shapes import MODELS, Tensor

from ggpy import llm
from ggpy.llm.layers.loader import Loader
from ggpy.runtime import discovery
from ggpy_tools.measure import comparison
from ggpy_tools.measure.models import Case, tokens_per_second

TESTS = {
    "tg128": Case(n_prompt=0, n_gen=128, sequences=1, n_depth=0),
    "tg32": Case(n_prompt=0, n_gen=32, sequences=1, n_depth=0),
    "tg128x32": Case(n_prompt=0, n_gen=128, sequences=32, n_depth=0),
    **{f"tg32x{n}": Case(n_prompt=0, n_gen=32, sequences=n, n_depth=128) for n in (4, 8, 32, 128)},
    "tg32x256": Case(n_prompt=0, n_gen=32, sequences=256, n_depth=128),
    "tg128@32768": Case(n_prompt=0, n_gen=128, sequences=1, n_depth=32768),
    "pp512": Case(n_prompt=512, n_gen=0, sequences=1, n_depth=0),
    "pp512x32": Case(n_prompt=512, n_gen=0, sequences=32, n_depth=0),
    "pp2048": Case(n_prompt=2048, n_gen=0, sequences=1, n_depth=0),
    "pp2048@32768": Case(n_prompt=2048, n_gen=0, sequences=1, n_depth=32768),
    "generate128": Case(n_prompt=0, n_gen=128, sequences=1, n_depth=0),
    "generate32x256": Case(n_prompt=0, n_gen=32, sequences=256, n_depth=0),
}
CHECKED_STEPS = CHECKED_PROMPTS = 4
WARM_SECONDS = 0.5
"""A GPU that has been idle takes a while to raise its clocks."""


class Row(NamedTuple):
    model: str
    type: str
    test: str  # one of TESTS, or "start"
    peer: float | None = None  # its tokens a second on an H100 80GB HBM3
    peer_name: str = "llama.cpp"

    @property
    def name(self) -> str:
        return f"{self.model} {self.type} {self.test}"

    @property
    def tensors(self) -> dict[str, Tensor]:
        _, body, head = random_gguf.FILE_TYPES[self.type]
        return {x.name: x for x in MODELS[self.model].tensors(body, head)}

    @property
    def gigabytes(self) -> float:
        """About what its process takes of the GPU: the weights, the caches and room to work."""
        case = TESTS[self.test]
        caches = (0.04 if "rwkv" in self.model else 0.12) * case.sequences + 1.5e-4 * case.n_depth
        return 1.5 + caches + sum(x.nbytes for x in self.tensors.values()) / 1e9


_OURS_ALONE = [Row("rwkv7-1.5b", "f16", "generate128"), Row("rwkv7-1.5b", "f16", "start")]
NEAREST = {
    "gpt-oss-20b mxfp4": "qwen35-35b-a3b q4_k_m",
    "qwen3-30b-a3b q4_k_m": "qwen35-35b-a3b q4_k_m",
    "gemma3-12b q4_k_m": "llama-8b q4_k_m",
}
"""A model without a peer is compared with one that the kernels were tuned on."""
ROWS = {
    "cuda": [
        Row("llama-8b", "q4_k_m", "tg128", 265),
        Row("llama-8b", "q4_k_m", "tg32x4", 986),
        Row("llama-8b", "q4_k_m", "tg32x8", 1872),
        Row("llama-8b", "q4_k_m", "tg32x32", 3104),
        Row("llama-8b", "q4_k_m", "tg32x128", 4940),
        Row("llama-8b", "q4_k_m", "pp2048", 8992),
        Row("llama-8b", "q4_k_m", "tg128@32768", 172),
        Row("llama-8b", "q4_k_m", "pp2048@32768", 5797),
        Row("llama-8b", "iq2_xs", "tg128"),
        Row("llama-8b", "iq2_xs", "pp2048"),
        Row("llama-8b", "f16", "pp2048", 23757),
        Row("llama-8b", "f16", "tg32x128", 7416),
        Row("qwen35-27b", "q4_k_m", "tg128", 81),
        Row("qwen35-27b", "q4_k_m", "tg32x4", 321),
        Row("qwen35-27b", "q4_k_m", "tg32x8", 576),
        Row("qwen35-27b", "q4_k_m", "tg32x32", 866),
        Row("qwen35-27b", "q4_k_m", "pp2048", 2836),
        Row("qwen35-35b-a3b", "q4_k_m", "tg128", 250),
        Row("qwen35-35b-a3b", "q4_k_m", "tg32x4", 665),
        Row("qwen35-35b-a3b", "q4_k_m", "tg32x32", 1346),
        Row("qwen35-35b-a3b", "q4_k_m", "pp2048", 10788),
        Row("qwen35-35b-a3b", "q4_k_m", "tg128@32768", 229),
        Row("qwen35-35b-a3b", "q4_k_m", "pp2048@32768", 8428),
        Row("kimi-linear-48b-a3b", "q4_k_m", "tg128", 240),
        Row("kimi-linear-48b-a3b", "q4_k_m", "tg32x8", 760),
        Row("kimi-linear-48b-a3b", "q4_k_m", "pp2048", 10528),
        Row("kimi-linear-48b-a3b", "q4_k_m", "pp2048@32768", 4794),
        *(Row(*model.split(), test) for model in NEAREST for test in ("tg128", "tg32x8", "pp2048")),
        Row("gemma3-12b", "q4_k_m", "tg128@32768"),
        Row("rwkv7-1.5b", "f16", "tg128", 282),
        Row("rwkv7-1.5b", "q8_0", "tg128", 283),
        Row("rwkv7-1.5b", "q4_0", "tg128", 289),
        Row("rwkv7-7.2b", "f16", "tg128", 117),
        Row("rwkv7-7.2b", "q4_0", "tg128", 162),
        Row("qwen35-0.8b", "f16", "tg128", 491),
        Row("llama-8b", "f16", "tg128", 171),
        Row("rwkv7-1.5b", "f16", "tg128x32", 4648),
        Row("rwkv7-1.5b", "f16", "tg32x32", 4367),
        Row("rwkv7-1.5b", "f16", "pp512", 17925),
        Row("rwkv7-7.2b", "f16", "pp512", 8213),
        Row("qwen35-0.8b", "f16", "pp512", 42308),
        Row("rwkv7-1.5b-sparse", "f16", "tg128", 606, "Albatross"),
        Row("rwkv7-7.2b-sparse", "f16", "tg128", 213, "Albatross"),
        Row("rwkv7-1.5b-sparse", "f16", "pp512x32", 150523, "Albatross"),
        Row("rwkv7-7.2b-sparse", "f16", "pp512x32", 38219, "Albatross"),
        Row("rwkv7-1.5b-sparse", "f16", "tg32x256", 50111, "Albatross"),
        Row("rwkv7-7.2b-sparse", "f16", "tg32x256", 18105, "Albatross"),
        Row("rwkv7-1.5b-sparse", "f16", "generate32x256", 50111, "Albatross"),
        Row("rwkv7-7.2b-sparse", "f16", "generate32x256", 18105, "Albatross"),
        *_OURS_ALONE,
    ],
    "vulkan": [
        Row("llama-8b", "q4_k_m", "tg128", 218),
        Row("llama-8b", "q4_k_m", "tg32x4", 500),
        Row("llama-8b", "q4_k_m", "tg32x32", 1790),
        Row("llama-8b", "q4_k_m", "pp2048", 12340),
        Row("qwen35-35b-a3b", "q4_k_m", "tg128", 190),
        Row("qwen35-35b-a3b", "q4_k_m", "tg32x4", 359),
        Row("qwen35-35b-a3b", "q4_k_m", "pp2048", 8441),
        Row("rwkv7-1.5b", "f16", "tg128", 192),
        Row("rwkv7-1.5b", "q8_0", "tg128", 209),
        Row("rwkv7-1.5b", "q4_0", "tg128", 219),
        Row("rwkv7-1.5b", "f16", "pp512", 7713),
        *_OURS_ALONE,
    ],
    "offload": [
        Row("qwen35-35b-a3b", "q4_k_m", "tg32", 37),
        Row("qwen35-35b-a3b", "q4_k_m", "pp2048", 567),
    ],
}


def placement(backend: str) -> tuple[str, dict[str, Any]]:
    """The device and the options of `llm.load`. "offload" is CUDA with the experts in host memory,
    and "offload:vulkan" is another device with them there."""
    family, _, device = backend.partition(":")
    if family != "offload":
        return backend, {}
    return device or "cuda", {"pin": {"*_exps.*": "cpu"}}


def limit(row: Row, state_bytes: int, bandwidth: float, flops: float) -> float | None:
    """Tokens a second, if a step only read its weights and rewrote its states, or multiplied. It is
    not known for a long cache, for a batch's choice of experts, or where zeros are skipped."""
    case, tensors, model = TESTS[row.test], row.tensors, MODELS[row.model]
    skips_zeros = "sparse" in row.model and case.sequences == 1 and not case.n_prompt
    has_experts = any("_exps" in name for name in tensors)
    if skips_zeros or case.n_depth > 128 or (has_experts and case.sequences > 1):
        return None
    embedding = tensors.pop("token_embd.weight")
    head = tensors.pop("output.weight", embedding)
    tokens = (case.n_prompt or 1) * case.sequences
    moved = head.nbytes + 2 * state_bytes * case.sequences
    products = case.sequences * math.prod(head.shape)
    for name, tensor in tensors.items():
        used = model.chosen / model.experts if "_exps" in name else 1
        moved += tensor.nbytes * min(used * tokens, 1)
        if name.endswith(".weight") and len(tensor.shape) in (2, 3):
            products += tokens * used * math.prod(tensor.shape)
    return tokens / max(moved / bandwidth, 2 * products / flops)


def some_logits(model: llm.Model, case: Case) -> np.ndarray:
    """From the plan that the case times."""
    random = np.random.default_rng(0)
    sequences = [model.sequence() for _ in range(case.sequences)]
    prompts = (1, min(case.sequences, CHECKED_PROMPTS), case.n_prompt)
    shape = prompts if case.n_prompt else (CHECKED_STEPS, case.sequences)
    steps = random.integers(model.vocabulary, size=shape).tolist()
    return np.array([list(model.step(dict(zip(sequences, ids))).values()) for ids in steps])


def fast_error(path: Path | str, backend: str, cases: list[Case], **options: Any) -> list[float]:
    """The NMSE of each case's logits, from those of an unfused exact run.

    A sigmoid router gives its last choice as much weight as its first, so with random weights any
    rounding swaps experts, which hides all other errors. Here its bias alone chooses them.
    """
    array = Loader.array

    def with_wide_bias(file: Loader, name: str, *shape: int) -> np.ndarray:
        values = array(file, name, *shape)
        return np.float32(2 * values.argsort()) if name.endswith("exp_probs_b.bias") else values

    def logits(**own: Any) -> list[np.ndarray]:
        with mock.patch.object(Loader, "array", with_wide_bias):
            model = llm.load(path, backend, **own)
        return [some_logits(model, case).astype(np.float64) for case in cases]

    exact = logits(fuse=False, precision="exact")
    gc.collect()
    fast = logits(prefix_cache=False, **options)
    gc.collect()
    return [contest.nmse(*pair) for pair in zip(fast, exact)]


def speed(model: llm.Model, row: Row) -> float:
    case = TESTS[row.test]
    if not row.test.startswith("generate"):
        return tokens_per_second(model, case)
    if case.sequences > 1:
        # A prompt of one token makes every step a decode step, so the whole call is timed.
        prompts, start = [[token] for token in range(case.sequences)], time.perf_counter()
        replies = model.generate_batch(prompts, case.n_gen, parallel=case.sequences, seed=0)
        return sum(len(each.tokens) for each in replies) / (time.perf_counter() - start)
    tokens = model.generate_tokens([1], case.n_gen + 1, seed=0)
    next(tokens)
    start = time.perf_counter()
    return len(list(tokens)) / (time.perf_counter() - start)


def timed(model: llm.Model, row: Row, repetitions: int, profile: bool) -> dict[str, Any]:
    case, end = TESTS[row.test], time.perf_counter() + WARM_SECONDS
    while time.perf_counter() < end and case.n_depth <= 128:  # reaching a depth is warm-up enough
        speed(model, row)
    samples = [speed(model, row) for _ in range(repetitions)]
    plan = model.plan(case.n_prompt or 1, case.sequences)
    states = [x for own in model._runner.states.values() for x in own]
    result = {
        "median_ts": statistics.median(samples),
        "samples_ts": samples,
        "launched_steps": len(plan.steps),
        "backends": sorted({each.backend for each in plan.steps}),
        "pool_bytes": sum(x.held_bytes for x in states),
        "state_bytes": model.sequence().state.nbytes,
    }
    return result | ({"steps": comparison.span_times(plan, 5)} if profile else {})


def work(row: Row, path: str, backend: str, repetitions: int, check: bool, profile: bool) -> None:
    """Print a line of JSON when warm, wait for a line, and then print the measurements."""
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # a library's own output must not mix with them
    backend, options = placement(backend)
    case, device = TESTS[row.test], discovery.backend(backend)
    found: dict[str, Any] = {"device": device.description}
    if check:
        (found["nmse"],) = fast_error(path, backend, [case], **options)
    model = llm.load(path, backend, prefix_cache=False, **options)  # a cache would read less
    speed(model, row)
    print(json.dumps(found), file=replies)

    if not sys.stdin.readline():
        return
    print(json.dumps(timed(model, row, repetitions, profile)), file=replies)
    # What the driver gets back leaves out its context, and includes its rounding.
    gc.collect()
    before = device.free_memory()
    del model
    gc.collect()
    after = device.free_memory()
    held = None if before is None or after is None else after - before
    print(json.dumps({"device_bytes": held, "file_bytes": Path(path).stat().st_size}), file=replies)
    os._exit(0)  # the next row is waiting


if __name__ == "__main__":
    fields, *arguments = json.loads(sys.argv[1])
    work(Row(*fields), *arguments)
