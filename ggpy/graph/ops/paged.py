"""`paged_attn`, and its decomposition into a gather of the pages and `flash_attn_ext`."""

import math
from collections.abc import Iterator

from ggpy.errors import ShapeError
from ggpy.graph import checks
from ggpy.graph.const import as_tensor
from ggpy.graph.op import Kind, Limit, op
from ggpy.graph.ops.attention import along_rows, flash_attn_ext
from ggpy.graph.ops.elementwise import less, where
from ggpy.graph.ops.movement import cast, cont, dense, get_rows, zeros
from ggpy.graph.ops.positional import places
from ggpy.graph.ops.q8 import block_of, dequantize_q8
from ggpy.graph.ops.rows import sum_rows
from ggpy.graph.tensor import Operand, Tensor

_WHO = "paged_attn"
_POOL = "pool_pages, page_size, kv_heads, size"


def _limits(node: Tensor) -> Iterator[Limit]:
    operands = node.operands
    pages, (pool, page_size, _, _) = operands["pages"], operands["k"].shape
    yield Limit(f"{_WHO}: pages", pages, pool)
    yield Limit(f"{_WHO}: positions", operands["positions"], pages.shape[1] * page_size)
    if "offsets" in operands:
        yield Limit(f"{_WHO}: offsets", operands["offsets"], node.shape[1] + 1, rising=True)


def _flops(node: Tensor) -> float:
    q, k, _, pages = node.inputs[:4]
    return 2 * (q.size + node.size) * pages.shape[1] * k.shape[1]


@op(Kind.OTHER, flops=_flops, limits=_limits)
def paged_attn(
    q: Operand,
    k: Operand,
    v: Operand,
    pages: Operand,
    positions: Operand,
    *,
    offsets: Operand | None = None,
    scale: float | None = None,
    window: int | None = None,
    logit_softcap: float = 0.0,
    sinks: Operand | None = None,
    k_scales: Operand | None = None,
    v_scales: Operand | None = None,
) -> Tensor:
    """Causal attention over paged keys. `q` and the result are `[sequences, tokens, heads, size]`.

    `k` and `v` are pools of `[pool_pages, page_size, kv_heads, size]`. Key `i` of sequence `s` is
    row `i % page_size` of page `pages[s, i // page_size]`. A token sees the keys up to its entry in
    `positions`, or the last `window` of those. What it does not see may hold anything.
    With `offsets`, `q` is `[1, tokens, heads, size]`, and sequence `s` has the tokens from
    `offsets[s]` to `offsets[s + 1]`. With `k_scales` or `v_scales`, that pool holds the results
    of `quantize_q8`. The other options are those of `flash_attn_ext`.
    """
    q = checks.laid_out(_WHO, "q", q, "sequences, tokens, heads, size")
    k, v = checks.laid_out(_WHO, "k", k, _POOL), checks.laid_out(_WHO, "v", v, _POOL)
    pages = checks.indices(_WHO, "pages", pages)
    checks.laid_out(_WHO, "pages", pages, "sequences, table_width")
    (batch, tokens, heads, size), (sequences, width) = q.shape, pages.shape
    keys, key_size = _pool("k", k, k_scales)
    values, value_size = _pool("v", v, v_scales)
    if key_size != size:
        raise ShapeError(f"{_WHO}: q has heads of {size} values, and k {k.shape} of {key_size}")
    checks.shaped(_WHO, "v", v, (*k.shape[:3], v.shape[3]))
    if not size or not k.shape[2] or heads % k.shape[2]:
        raise ShapeError(f"{_WHO}: the heads of k {k.shape} must divide those of q {q.shape}")
    positions = checks.indices(_WHO, "positions", positions, (batch, tokens))
    operands = {"q": along_rows(q), "k": keys["k"], "v": values["v"]}
    operands |= {"pages": pages, "positions": positions} | keys | values
    if offsets is None:
        checks.shaped(_WHO, "pages", pages, (batch, width))
    else:
        checks.shaped(_WHO, "with offsets, q", q, (1, tokens, heads, size))
        operands["offsets"] = checks.indices(_WHO, "offsets", offsets, (sequences + 1,))
    if sinks is not None:
        operands["sinks"] = checks.shaped(_WHO, "sinks", sinks, (heads,))
    params = {
        "scale": size**-0.5 if scale is None else checks.number(_WHO, "scale", scale),
        "softcap": checks.number(_WHO, "logit_softcap", logit_softcap),
        "window": 0 if window is None else checks.integer(_WHO, "window", window, 1, 2**30),
    }
    shape = (batch, tokens, heads, value_size)
    if not math.prod(shape):
        return zeros(shape)
    if not pages.size or not k.size:
        raise ShapeError(f"{_WHO}: pages {pages.shape} and k {k.shape} leave no key for a token")
    return Tensor(paged_attn, shape, "f32", *operands.values(), **params, roles=tuple(operands))


def _pool(name: str, x: Tensor, scales: Operand | None) -> tuple[dict[str, Tensor], int]:
    """Its operands, with contiguous rows, and the size of its heads."""
    if scales is None:
        if x.dtype == "i32":
            raise ShapeError(f"{_WHO}: {name} is i32, so it needs the {name}_scales of quantize_q8")
        return {name: along_rows(x)}, x.shape[-1]
    given = {name: x, f"{name}_scales": as_tensor(_WHO, scales)}
    block_of(_WHO, (name, f"{name}_scales"), *given.values())
    operands = {
        role: y if y.layout.strides[-1] == 1 or y.shape[-1] == 1 else cont(y)
        for role, y in given.items()
    }
    return operands, 4 * x.shape[-1]


@paged_attn.decomposition
def _over_gathered_pages(node: Tensor) -> Tensor:
    operands, params = node.operands, node.params
    q, positions, slots = operands["q"], operands["positions"], None
    k, v = (_gathered(operands, name) for name in "kv")
    if "offsets" in operands:  # each token is a sequence, whose slot is that of its real one
        passed = less(operands["offsets"][1:], places(q.shape[1])[:, None] + 1)
        q, positions, slots = q.transpose(1, 0, 2, 3), positions.mT, sum_rows(passed)[:, 0]
    mask = None
    if params["window"]:
        last_hidden = positions[:, None, :, None] - params["window"]
        mask = where(less(last_hidden, places(k.shape[2])), 0.0, -math.inf)
    out = flash_attn_ext(
        *(q.transpose(0, 2, 1, 3), k, v, mask, params["scale"]),
        logit_softcap=params["softcap"],
        sinks=operands.get("sinks"),
        slots=slots,
        positions=positions,
    )
    return dense(out.reshape(node.shape))


def _gathered(operands: dict[str, Tensor], name: str) -> Tensor:
    """A pool's rows as `[sequences, kv_heads, keys, size]`."""
    pages, (pool, page_size, kv_heads, _) = operands["pages"], operands[name].shape
    rows = (pages[..., None] * page_size + places(page_size)).reshape(pages.size * page_size)

    def rows_of(x: Tensor) -> Tensor:
        tables = x.reshape(pool * page_size, kv_heads, x.shape[-1]).transpose(1, 0, 2)
        shape = (kv_heads, pages.shape[0], pages.shape[1] * page_size, x.shape[-1])
        return get_rows(tables, rows).reshape(shape)

    values = rows_of(operands[name])
    if (scales := operands.get(f"{name}_scales")) is not None:
        values = dequantize_q8(values, cast(rows_of(scales), "f16"))
    return values.transpose(1, 0, 2, 3)
