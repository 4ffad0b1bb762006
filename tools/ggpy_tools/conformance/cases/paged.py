"""The cases of attention over a paged cache. Pages are drawn at random, so some are shared."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import ggpy as gg
from ggpy.rounding import ceil_div
from ggpy_tools.conformance import values
from ggpy_tools.conformance.case import Case, call, graph
from ggpy_tools.conformance.operands import Data, indices
from ggpy_tools.conformance.sizes.axis import PAST_16_BITS, Axis
from ggpy_tools.conformance.sizes.family import Family, family
from ggpy_tools.conformance.sizes.inferred import SPARSE

_WORDS = values.between(-(2**31), 2**31)
_SCALES = values.uniform(0.005, 0.02)


def paged(
    ragged: bool = False,
    dtype: str = "f16",
    options: dict[str, Any] | None = None,
    /,
    *,
    sequences: int = 2,
    kv_heads: int = 2,
    group: int = 2,
    tokens: int = 3,
    keys: int = 70,
    size: int = 64,
    value_size: int = 0,
    page_size: int = 16,
    pool: int = 7,
    block: int = 32,
) -> Case:
    """`dtype` may be "q8". Where `ragged`, the `tokens` are those of all sequences together."""
    shape = (1 if ragged else sequences, tokens)
    drawn = values.consecutive if tokens <= keys else values.below
    given: dict[str, Any] = {"q": Data((*shape, kv_heads * group, size))}
    for name, width in {"k": size, "v": value_size or size}.items():
        rows = (pool, page_size, kv_heads)
        if dtype == "q8":
            given[name] = Data((*rows, width // 4), "i32", _WORDS)
            given[f"{name}_scales"] = Data((*rows, width // block), "f16", _SCALES)
        else:
            given[name] = Data((*rows, width), dtype)
    given["pages"] = indices((sequences, ceil_div(keys, page_size)), values.below(pool))
    given["positions"] = indices(shape, drawn(keys))
    if ragged:
        given["offsets"] = indices((sequences + 1,), values.uneven_offsets(tokens))
    return call(gg.paged_attn, **given | (options or {}))


def latents(
    q: gg.Tensor, k: gg.Tensor, v: int, k_scales: gg.Tensor | None = None, **rest: Any
) -> gg.Tensor:
    """As in MLA, the values are the first `v` of each key."""
    if k_scales is None:
        return gg.paged_attn(q, k, k[..., :v], **rest)
    scales: dict[str, Any] = {"k_scales": k_scales, "v_scales": k_scales[..., : v // 32]}
    return gg.paged_attn(q, k, k[..., : v // 4], **scales, **rest)


def _latent(case: Case, value_size: int) -> Case:
    given = {name: x for name, x in case.arguments.items() if name != "v_scales"}
    return graph(gg.paged_attn, latents, **given | {"v": value_size})


def _with_nan_unseen(case: Case, window: int | None) -> Case:
    """Tokens are at 64 to 68. Page 0 is NaN from row 5 on, and page 1 altogether."""
    given, changes = case.operands, dict[str, Any](window=window)
    for name in ("k_scales", "v_scales") if "k_scales" in given else ("k", "v"):
        changes[name] = replace(given[name], values=values.partly_filled(given[name].values, 5))
    table = values.page_table(7, first=2 if window else 0, last=4)
    changes["pages"] = replace(given["pages"], values=table)
    return case.changed(
        positions=replace(given["positions"], values=values.between(64, 69)), **changes
    )


def cases() -> Iterator[Case]:
    for case in _cases():
        yield from (case, case.exact())


def _cases() -> Iterator[Case]:
    steps = [(False, 2, 1), (False, 2, 37), (True, 9, 90)]
    for ragged, sequences, tokens in steps:
        make = partial(paged, ragged, sequences=sequences, tokens=tokens)
        for dtype in ("f16", "q8"):
            yield from (make(dtype, keys=keys) for keys in (1, 515, 4500))
            yield from (_with_nan_unseen(make(dtype, keys=200), window) for window in (None, 20))
            yield _latent(make(dtype, size=576, kv_heads=1, group=16), 512)
            yield _latent(make(dtype, size=96, kv_heads=1, group=3), 64)
            yield make(dtype, size=128, keys=300)
            yield make(dtype, page_size=48, keys=300)
            yield make(dtype, {"window": 150}, keys=700)
        yield from (make(dtype) for dtype in ("f32", "bf16"))
        yield from (make(page_size=page_size, keys=300) for page_size in (1, 5))
        yield from (make("q8", size=48, block=block) for block in (16, 8, 4))
        yield make("q8", size=160, value_size=320, block=16)
        floats = make().operands
        yield from (make("q8").changed(**{x: floats[x], f"{x}_scales": None}) for x in "kv")
        yield make(size=10, value_size=37)
        yield make("f16", {"window": 1})
        sinks = Data((4,), values=values.normal(mean=4))
        yield make("f16", {"sinks": sinks, "scale": 0.3}, keys=300)
        yield make("f16", {"sinks": sinks, "logit_softcap": 1.5, "window": 40})
        yield replace(make(), threads=8)
    for (sequences, tokens), keys in product([(1, 1), (1, 200), (40, 3), (130, 300)], [40, 2500]):
        yield paged(True, sequences=sequences, tokens=tokens, keys=keys)
    narrow = {"kv_heads": 1, "size": 16}
    yield paged(page_size=1, pool=PAST_16_BITS, **narrow)
    yield paged(False, "f16", {"window": 9}, keys=PAST_16_BITS, **narrow)
    yield paged(tokens=0)


def _sized(ragged: bool, dtype: str, precision: str, **sizes: int) -> Case:
    return replace(paged(ragged, dtype, **sizes), precision=precision)


def families() -> Iterator[Family]:
    """A kernel is compiled for each size of head and of page, and serves all other sizes."""
    corners = [
        {"sequences": 1, "kv_heads": 1, "tokens": 2050, "keys": 2050},
        {"sequences": 1, "kv_heads": 8, "group": 4, "tokens": 1, "keys": 4100},
        {"sequences": 70, "kv_heads": 2, "tokens": 1, "keys": 4100},
        {"sequences": 2, "kv_heads": 1, "tokens": 2, "keys": PAST_16_BITS},
    ]
    variants = [(False, "f16", "fast"), (True, "f16", "fast"), (True, "q8", "exact")]
    for turn, (ragged, dtype, precision) in enumerate(variants):
        yield family(
            partial(_sized, ragged, dtype, precision),
            turn,
            corners * (turn < 2),
            sequences=Axis(2, SPARSE, lean=1),
            kv_heads=Axis(2, SPARSE, lean=1),
            group=Axis(2, SPARSE, models=(16, 32, 128)),
            tokens=Axis((3, 1, 19), 6),
            keys=Axis(37, 6),
            pool=Axis(3, SPARSE),
            size=Axis(32, 0, 32) if dtype == "q8" else Axis(16, 0, 16),
        )
    make, tokens = partial(_sized, True, "f16", "fast"), Axis((1, 19, 70), 0)
    fixed = {
        "kv_heads": Axis(1, 0),
        "keys": Axis(37, 0),
        "pool": Axis(3, 0),
        "page_size": Axis(16, 0),
    }
    yield family(make, 0, tokens=tokens, **fixed, size=Axis(64, SPARSE, models=(80, 96, 128, 256)))
    yield family(make, 1, tokens=tokens, **fixed, size=Axis(16, 0), value_size=Axis(16, SPARSE))
