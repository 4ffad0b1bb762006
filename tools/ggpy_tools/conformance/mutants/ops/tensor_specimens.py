"""Specimens of the ops on plain tensors: elementwise ops, rows, windows and matmuls."""

from typing import Any

import ggpy as gg
from ggpy.graph.op import AnyOp
from ggpy_tools.conformance.mutants.specimen import (
    ANY,
    FEW,
    HEADS,
    SEQUENCES,
    SQUARE,
    TOKENS,
    UNTILED,
    K,
    elementwise,
    specimen,
)

_XIELU = ("alpha_n", "alpha_p", "beta", "eps")
_PARAMETERS: dict[AnyOp, list[dict[str, Any]]] = {
    gg.cast: [{"dtype": x} for x in ("f32", "f16", "bf16", "i32")],
    gg.scale: [{"s": 0.5}, {"s": 3.0, "b": 1.0}],
    gg.clamp: [{"low": -1.0, "high": 1.0}, {"low": -0.5, "high": 0.25}],
    gg.leaky_relu: [{"slope": 0.1}, {"slope": 2.0}],
    gg.xielu: [dict(zip(_XIELU, x)) for x in [(0.8, 0.8, 0.5, -1e-6), (0.1, 2.0, 0.2, -0.5)]],
    gg.swiglu_oai: [{}, {"alpha": 1.0, "limit": 0.5}, {"spread": True}],
    gg.swiglu_clamp: [{}, {"limit": 0.5}, {"spread": True}],
}
for _op, _variants in _PARAMETERS.items():
    specimen(_op, variants=_variants)(elementwise)


@specimen(gg.sum_rows, gg.max_rows, gg.sum, gg.mean, gg.argmax, gg.cumsum)
def _rows(
    op: AnyOp, make: Any, batch: Any = ANY, rows: Any = ANY, width: Any = ANY, **params: Any
) -> Any:
    return op(make("x", batch, rows, width), **params)


specimen(gg.norm, gg.rms_norm, gg.l2_norm, variants=[{"eps": 1e-5}, {"eps": 4.0}])(_rows)
specimen(gg.argsort, variants=[{"order": "asc"}, {"order": "desc"}])(_rows)
specimen(gg.fill, variants=[{"value": 1.5}, {"value": 0.1}])(_rows)
specimen(gg.tri, variants=[{"part": x} for x in ("lower_diag", "upper_diag", "upper")])(_rows)


@specimen(gg.top_k)
def _top_k(op: AnyOp, make: Any, rows: Any = ANY, width: Any = ANY, k: Any = TOKENS[:5]) -> Any:
    return op(make("x", rows, max(width, k)), k)


@specimen(gg.soft_max, variants=[{}, {"masked": True, "scale": 0.3, "max_bias": 8.0}])
def _soft_max(
    op: AnyOp, make: Any, heads: Any = HEADS, rows: Any = ANY, width: Any = ANY, **params: Any
) -> Any:
    if params.pop("masked", False):
        params |= {"mask": make.mask("mask", rows, width), "sinks": make("sinks", heads)}
    return op(make("x", heads, rows, width), **params)


@specimen(gg.group_norm, variants=[{"n_groups": 2, "eps": 1e-5}, {"n_groups": 1, "eps": 4.0}])
def _images(
    op: AnyOp,
    make: Any,
    batch: Any = SEQUENCES,
    channels: Any = TOKENS[:5],
    height: Any = TOKENS[:5],
    width: Any = TOKENS,
    **params: Any,
) -> Any:
    return op(make("x", batch, channels, height, width), **params)


_POOLING = {"k0": 3, "k1": 3, "s0": 1, "s1": 1, "p0": 1, "p1": 1}
_SKEWED = {"k0": 9, "k1": 2, "s0": 1, "s1": 2, "p0": 4, "p1": 0}
specimen(gg.pool_2d, variants=[_POOLING | {"mode": "max"}, _POOLING | {"mode": "avg"},
                               _SKEWED | {"mode": "avg"}])(_images)  # fmt: skip


@specimen(gg.im2col, variants=[{"p0": 1, "p1": 1}, {"p0": 2, "p1": 1, "d0": 2, "s1": 2}])
def _im2col(
    op: AnyOp,
    make: Any,
    batch: Any = SEQUENCES,
    channels: Any = TOKENS,
    height: Any = TOKENS[:5],
    width: Any = ANY,
    **params: Any,
) -> Any:
    return op(
        make("kernel", 1, channels, 3, 3), make("x", batch, channels, height, width), **params
    )


@specimen(gg.repeat)
def _repeat(op: AnyOp, make: Any, batch: Any = ANY, rows: Any = ANY, width: Any = ANY) -> Any:
    shape = (batch, rows, width)
    return op(make("x", *(size if size % 2 else size // 2 for size in shape)), shape)


@specimen(gg.concat, variants=[{"axis": 0}, {"axis": -1}])
def _concat(
    op: AnyOp, make: Any, batch: Any = ANY, rows: Any = ANY, width: Any = ANY, axis: int = 0
) -> Any:
    a, b = [batch, rows, width], [batch, rows, width]
    a[axis], b[axis] = a[axis] - 1, 1
    return op(make("a", *a), make("b", *b), axis)


@specimen(gg.pad, variants=[{}, {"value": 2.0}, {"circular": True}])
def _pad(
    op: AnyOp, make: Any, batch: Any = ANY, rows: Any = ANY, width: Any = ANY, **params: Any
) -> Any:
    margins = [(1, 0) if width > 1 else (0, 0)]
    return op(make("x", batch, rows, width - sum(margins[0])), margins, **params)


@specimen(gg.set, variants=[{"step": 1}, {"step": 2}, {"step": -1}])
def _set(
    op: AnyOp, make: Any, batch: Any = ANY, rows: Any = ANY, width: Any = ANY, step: int = 1
) -> Any:
    part = slice(1, None, step)
    patch = make("b", batch, rows, len(range(width)[part]))
    return op(make("a", batch, rows, width), patch, (..., part))


@specimen(gg.arange)
def _arange(op: AnyOp, make: Any, width: Any = ANY) -> Any:
    return op(0.1, 0.1 + 0.3 * (width - 0.5), 0.3)


@specimen(gg.diag)
def _diag(op: AnyOp, make: Any, batch: Any = ANY, width: Any = (*SQUARE, 1024)) -> Any:
    return op(make("x", batch, 1, width))


@specimen(gg.get_rows, weight="table", blocked="width")
def _get_rows(op: AnyOp, make: Any, table: Any = UNTILED, rows: Any = ANY, width: Any = ANY) -> Any:
    return op(make("table", table, width), make.ids("ids", table, rows))


@specimen(gg.set_rows, weight="table")
def _set_rows(op: AnyOp, make: Any, table: Any = UNTILED, rows: Any = ANY, width: Any = ANY) -> Any:
    table = max(table, rows + 1)
    ids = make.ids("ids", table, rows, distinct=True)
    return op(make("table", table, width), make("rows", rows, width), ids)


@specimen(gg.add_id)
def _add_id(
    op: AnyOp, make: Any, table: Any = UNTILED, rows: Any = ANY, chosen: Any = FEW, width: Any = ANY
) -> Any:
    ids = make.ids("ids", table, rows, chosen)
    return op(make("x", rows, chosen, width), make("table", table, width), ids)


_TILES = [("rows", "outputs"), ("rows", "k"), ("outputs", "k")]


@specimen(gg.mul_mat, variants=[{}, {"shared": 2}], weight="w", blocked="k", tiled=_TILES)
def _mul_mat(
    op: AnyOp,
    make: Any,
    batch: Any = ANY,
    rows: Any = ANY,
    outputs: Any = ANY,
    k: Any = K,
    shared: int = 1,
) -> Any:
    return op(make("w", batch, outputs, k), make("x", batch * shared, rows, k))


@specimen(gg.out_prod, variants=[{}, {"shared": 2}], tiled=_TILES)
def _out_prod(
    op: AnyOp,
    make: Any,
    batch: Any = ANY,
    rows: Any = ANY,
    outputs: Any = ANY,
    k: Any = K,
    shared: int = 1,
) -> Any:
    return op(make("a", batch, k, outputs), make("b", batch * shared, k, rows))


@specimen(gg.mul_mat_id, weight="experts", blocked="k", tiled=_TILES)
def _mul_mat_id(
    op: AnyOp,
    make: Any,
    table: Any = UNTILED,
    rows: Any = TOKENS,
    chosen: Any = FEW,
    outputs: Any = K,
    k: Any = K,
) -> Any:
    ids = make.ids("ids", table, rows, chosen)
    return op(make("experts", table, outputs, k), make("x", rows, chosen, k), ids)


@specimen(gg.solve_tri, tiled=[("rows", "width")])
def _solve_tri(
    op: AnyOp, make: Any, batch: Any = ANY, rows: Any = SQUARE, width: Any = TOKENS[:5]
) -> Any:
    return op(make.triangle("a", batch, rows), make("b", batch, rows, width))
