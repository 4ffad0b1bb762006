"""The cases of attention and of its rotary positions."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import ggpy as gg
from ggpy.graph import dtypes
from ggpy.rounding import power_above
from ggpy_tools.conformance import values
from ggpy_tools.conformance.case import Case, call
from ggpy_tools.conformance.operands import Data, indices, views_of, weights
from ggpy_tools.conformance.sizes.axis import PAST_16_BITS, Axis
from ggpy_tools.conformance.sizes.family import Family, family
from ggpy_tools.conformance.sizes.inferred import SPARSE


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
            {"n_dims": 32, "attn_factor": 1.4},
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
    yield _attend(0, 37)
    yield _attend(3, 0)


HEAD_SIZES = (64, 80, 96, 112, 128, 192, 256, 576)


def families() -> Iterator[Family]:
    for turn, mode in enumerate(("normal", "neox", "mrope", "imrope", "vision")):
        axes = {name: Axis(size, SPARSE) for name, size in {"tokens": 3, "heads": 2}.items()}
        width = Axis(64, SPARSE, 2 if turn < 2 else 8, models=HEAD_SIZES)
        batch, context = Axis(1, SPARSE * (turn < 2)), Axis(512, SPARSE, models=(131_072, 2**20))
        yield family(
            partial(_rotated, mode), turn, **axes, batch=batch, width=width, context=context
        )
    yield from _attention_families()


def _rotated(mode: str, batch: int, tokens: int, heads: int, width: int, context: int) -> Case:
    """Frequencies are scaled so that angles stay below 2,048, where f32 still holds them well."""
    streams, eighth = mode not in ("normal", "neox"), width // 8
    sections = (2 * eighth,) * 2 if mode == "vision" else (2 * eighth, eighth, eighth)
    return call(
        gg.rope,
        x=Data((*[batch] * (batch > 1), tokens, heads, width)),
        positions=indices((*[4] * streams, *[batch] * (batch > 1), tokens), values.below(context)),
        mode=mode,
        sections=sections if streams else None,
        freq_scale=2048 / power_above(context) if context > 2048 else None,
    )


def _attended(
    seen: str,
    dtype: str,
    precision: str,
    *,
    sequences: int,
    kv_heads: int,
    group: int,
    tokens: int,
    keys: int,
    size: int,
    value_size: int = 0,
    pool: int = 1,
) -> Case:
    """`seen` is how keys are hidden or stand out. Values are as large as keys, unless given."""
    pooled = seen in ("lengths", "positions")
    shape = (pool + sequences if pooled else sequences, kv_heads, keys)
    cache = partial(weights if dtype in dtypes.QUANTISED else Data, dtype=dtype)
    given: dict[str, Any] = {
        "q": Data((sequences, kv_heads * group, tokens, size)),
        "k": cache(
            (*shape, size), values=values.LOUD_LAST_ROW if seen == "loud" else values.NORMAL
        ),
        "v": cache((*shape, value_size or size), values=values.HEAVY_LAST_ROW),
    }
    if pooled:
        given["slots"] = indices((sequences,), values.below(shape[0]))
    if seen == "lengths":
        given["lengths"] = indices((sequences,), values.below(keys + 1))
    elif seen == "positions":
        drawn = values.consecutive if tokens <= keys else values.below
        given["positions"] = indices((sequences, tokens), drawn(keys))
    elif seen in ("mask", "causal", "alibi"):
        hidden = values.CAUSAL if seen == "causal" else values.MASK
        given["mask"] = Data((tokens, keys), "f16", hidden)
        given["max_bias"] = 8.0 if seen == "alibi" else None
    elif seen == "sinks":
        given |= {"sinks": Data((kv_heads * group,)), "logit_softcap": 4.0}
    return replace(call(gg.flash_attn_ext, **given), precision=precision)


def _attention_families() -> Iterator[Family]:
    """A kernel is compiled for each size of head, and serves all other sizes."""
    heads = {"kv_heads": Axis(2, SPARSE, lean=1), "group": Axis(2, SPARSE, models=(16, 32, 128))}
    counts = {"sequences": Axis(2, SPARSE, models=(300,), lean=1), **heads}
    corners = [
        {"tokens": 515, "keys": 515},
        {"sequences": 1, "kv_heads": 1, "tokens": 2050, "keys": 2050},
        {"sequences": 200, "kv_heads": 1, "tokens": 1, "keys": 130},
        {"sequences": 1, "kv_heads": 8, "group": 4, "tokens": 1, "keys": 4100},
        {"sequences": 1, "kv_heads": 1, "tokens": 70, "keys": 16_390},
        {"sequences": 2, "kv_heads": 1, "tokens": 2, "keys": PAST_16_BITS, "pool": 0},
    ]
    variants = [("all", "f16"), ("positions", "f16"), ("causal", "f16"), ("lengths", "f16")]
    variants += [("loud", "f16"), ("mask", "f32"), ("alibi", "bf16"), ("sinks", "f16")]
    for turn, (seen, dtype) in enumerate(variants):
        for exact in (False, True):
            yield family(
                partial(_attended, seen, dtype, "exact" if exact else "fast"),
                turn + exact,
                corners if turn < 4 and not exact else corners[:1] * (not exact),
                **{k: x if not exact else replace(x, every=0) for k, x in counts.items()},
                tokens=Axis((3, 1, 19), 2 if turn < 2 else 6),
                keys=Axis(37, 2 if turn < 2 else 6, models=(40_960, 131_072)),
                size=Axis(16, 0, 16),
                pool=Axis(3, SPARSE * (seen in ("lengths", "positions"))),
            )
    fixed = {
        "sequences": Axis(3, 0),
        "kv_heads": Axis(1, 0),
        "group": Axis(3, 0),
        "keys": Axis(70, 0),
    }
    fixed["tokens"] = Axis((1, 19, 70), 0)
    long = [{"size": 136, "keys": 259, "tokens": 70}, {"size": 144, "keys": 259, "tokens": 70}]
    for turn, (dtype, precision) in enumerate(
        [("f32", "exact"), ("f16", "fast"), ("bf16", "fast")]
    ):
        make = partial(_attended, "all", dtype, precision)
        size = Axis(64, 8, always=HEAD_SIZES * (dtype == "f16"))
        yield family(make, turn, long, **fixed, size=size)
        yield family(make, turn, **fixed, size=Axis(8, 0), value_size=Axis(5, SPARSE))
    latent = [{"size": 576, "value_size": 512}, {"size": 192, "value_size": 128}]
    make = partial(_attended, "all", "f16", "fast")
    yield family(make, 0, latent, **fixed, size=Axis(32, 0, 16), value_size=Axis(16, 6, 16))
    for turn, dtype in enumerate(("q8_0", "q4_0")):
        make = partial(_attended, "all", dtype, "fast")
        yield family(make, turn, **fixed | {"keys": Axis(70, SPARSE)}, size=Axis(32, 0, 32))
