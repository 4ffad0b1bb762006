"""The cases of attention and of its rotary positions."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import ggpy as gg
from ggpy_tools.conformance import values
from ggpy_tools.conformance.case import Case, call
from ggpy_tools.conformance.operands import Data, indices, views_of, weights


def cases() -> Iterator[Case]:
    yield from _rope()
    for case in _attention():
        yield from (case, case.exact())


def _rope() -> Iterator[Case]:
    for mode in ("normal", "neox"):
        for (size, turned), tokens in product([(64, 64), (80, 20), (128, 128)], [1, 2, 7, 33]):
            for drawn in (values.consecutive(64), values.below(2048)):
                x, positions = Data((tokens, 3, size)), indices((tokens,), drawn)
                yield call(gg.rope, x=x, positions=positions, n_dims=turned, mode=mode)
        x, positions = Data((2, 5, 3, 64)), indices((5,), values.below(512))
        for view in views_of(x.shape):
            yield call(gg.rope, x=replace(x, view=view), positions=positions, mode=mode)
        yield call(gg.rope, x=replace(x, dtype="f16"), positions=positions, mode=mode)
        yield call(gg.rope, x=x, positions=indices((2, 5), values.below(512)), mode=mode)
        settings: list[dict[str, Any]] = [
            {"freq_base": 5e5},
            {"freq_scale": 0.25},
            {"freq_scale": 0.25, "ext_factor": 1.0, "n_ctx_orig": 128},
            {"freq_scale": 0.5, "ext_factor": 0.75, "n_ctx_orig": 512, "attn_factor": 1.4},
            {"factors": weights((32,), values=values.uniform(1, 8))},
        ]
        for setting in settings:
            yield call(gg.rope, x=x, positions=positions, mode=mode, **setting)
    sections = {"mrope": (8, 12, 12), "imrope": (11, 11, 10), "vision": (16, 16)}
    for (mode, counts), tokens in product(sections.items(), [1, 2, 7]):
        positions = indices((4, tokens), values.below(512))
        for size, part in [(64, None)] if mode == "vision" else [(64, None), (128, 64)]:
            x = Data((tokens, 3, size))
            yield call(gg.rope, x=x, positions=positions, n_dims=part, mode=mode, sections=counts)


def _attend(
    tokens: int, keys: int, size: int = 64, heads: tuple[int, int] = (4, 2), /, **changes: Any
) -> Case:
    cache = Data((2, heads[1], keys, size), changes.pop("dtype", "f16"))
    q = Data((2, heads[0], tokens, size))
    return call(gg.flash_attn_ext, **{"q": q, "k": cache, "v": cache, **changes})


def _attention() -> Iterator[Case]:
    for tokens, keys in product([1, 3, 16, 35], [1, 37, 64, 515]):
        yield _attend(tokens, keys)
        for drawn in (values.MASK, values.CAUSAL):
            yield _attend(tokens, keys, mask=Data((tokens, keys), "f16", drawn))
        # What lies past a sequence's length is never read.
        pool = Data((5, 2, keys, 64), "f16", view="permuted")
        pooled = {"k": pool, "v": pool, "slots": indices((2,), values.below(5))}
        yield _attend(tokens, keys, lengths=indices((2,), values.below(keys + 1)), **pooled)
        positions = values.consecutive(keys) if tokens <= keys else values.below(keys)
        yield _attend(tokens, keys, positions=indices((2, tokens), positions), **pooled)
    for tokens in (1, 19):
        for size, heads in [(16, (3, 3)), (40, (2, 1)), (64, (9, 3)), (128, (8, 1)), (256, (2, 1))]:
            yield _attend(tokens, 70, size, heads)
        for dtype in ("f32", "bf16"):
            yield _attend(tokens, 70, dtype=dtype)
        yield _attend(tokens, 70, v=Data((2, 2, 70, 32), "f16"))
        yield _attend(tokens, 70, mask=Data((2, 4, tokens, 70), values=values.MASK), scale=0.3)
        yield _attend(
            tokens, 70, mask=Data((tokens, 1), values=values.one_of("shut", -math.inf, 0))
        )
        yield _attend(tokens, 70, mask=Data((tokens, 70), "f16", values.MASK), max_bias=8.0)
        yield _attend(tokens, 70, logit_softcap=1.5)
        yield _attend(tokens, 70, sinks=Data((4,), values=values.normal(mean=4)))
        for view in ("permuted", "misaligned"):
            yield _attend(tokens, 70, q=Data((2, 4, tokens, 64), view=view))
        yield _attend(tokens, 70, k=Data((2, 2, 70, 64), "f16", view="misaligned"))
        yield _attend(tokens, 70, q=Data((2, 4, tokens, 64), values=values.normal(7e4)), scale=1e-6)
        yield _attend(tokens, 70, q=Data((2, 4, tokens, 64), values=values.normal(8)))
        yield replace(_attend(tokens, 70, 64, (2, 1)), threads=8)
    yield _attend(1, 5000)
    yield _attend(0, 37)
    yield _attend(3, 0)
