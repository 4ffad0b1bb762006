"""Rope, attention, convolution and recurrences."""

import math

import ggpy as gg
from ggpy.graph.layout import Layout
from ggpy.graph.ops.attention import EXTENDED
from ggpy_ggml.ops.table import translates
from ggpy_ggml.program import PREC_F32, Program, Strides, Value, folded, ne, refuse, type_number

_MODES = {"normal": 0, "neox": 2, "mrope": 8, "vision": 24, "imrope": 40}
_SCALING = ("freq_base", "freq_scale", "ext_factor", "attn_factor", "beta_fast", "beta_slow")


def _without(node: gg.Tensor, *names: str) -> None:
    if given := [name for name in names if name in node.operands]:
        refuse(f"ggml's op takes no {given[0]}")


@translates(gg.rope)
def rope(ggml: Program, node: gg.Tensor) -> Value:
    x, positions = node.inputs[:2]
    params, streams = node.params, (4,) if node.params["sections"] else ()
    if x.shape[-1] % 2:
        refuse("ggml rotates only rows of an even size")
    tokens = positions.size // math.prod(streams)  # of all sequences that have their own
    shape = (x.size // tokens // math.prod(x.shape[-2:]), tokens, *x.shape[-2:])
    tensors = (
        ggml.operand(x, shape, Strides.ROWS),
        ggml.operand(positions, (positions.size,), dtype="i32"),
        ggml.operand(node.operands["factors"]) if "factors" in node.operands else None,
    )
    rest = (
        _MODES[params["mode"]],
        int(params["n_ctx_orig"]),
        *(float(params[name]) for name in _SCALING),
    )
    if not streams:
        return ggml.rope_ext(*tensors, params["n_dims"], *rest)
    return ggml.rope_multi(*tensors, params["n_dims"], list(params["sections"]), *rest)


@translates(gg.flash_attn_ext, EXTENDED)
def attention(ggml: Program, node: gg.Tensor) -> Value:
    _without(node, "slots", "lengths", "positions")
    q, k, v = node.inputs[:3]
    operands, mask = node.operands, None
    if ggml.exact and {k.dtype, v.dtype} != {"f32"}:
        refuse("ggml rounds to the type of the keys and values, so it cannot be exact")
    if "mask" in operands:
        if ggml.exact and operands["mask"].dtype != "f16":
            refuse("ggml rounds a mask to f16, so it cannot be exact")
        mask = ggml.operand(operands["mask"], dtype="f16", broadcast=(-4, -3))
    tensors = [ggml.operand(x, None, Strides.ROWS, "f32" if x is q else x.dtype) for x in (q, k, v)]
    softcap = node.params.get("softcap", 0.0)
    out = ggml.flash_attn_ext(*tensors, mask, float(node.params["scale"]), 0.0, softcap)
    ggml.flash_attn_ext_set_prec(out, PREC_F32)
    if "sinks" in operands:
        ggml.flash_attn_ext_add_sinks(out, ggml.operand(operands["sinks"]))
    return out


def _states(ggml: Program, node: gg.Tensor) -> Value:
    """Each sequence's state as a row. As in llama.cpp, `ggml_get_rows` picks them from a pool."""
    _without(node, "lengths")
    state, slots = node.operands["state"], node.operands.get("slots")
    rows = ggml.operand(state, (state.shape[0], math.prod(state.shape[1:])))
    return rows if slots is None else ggml.get_rows(rows, ggml.operand(slots, dtype="i32"))


def _unpack(ggml: Program, node: gg.Tensor, packed: Value) -> None:
    """ggml returns one tensor: the outputs, and then the new state of each sequence."""
    out, pool = ggml.span.outputs
    cells = math.prod(pool.shape[1:])
    ggml.copy(ggml.view(packed, Layout.dense((out.size,))), out)
    states = ggml.view(packed, Layout.dense((out.shape[0], cells))._replace(offset=out.size))
    if (slots := node.operands.get("slots")) is None:
        return ggml.copy(states, pool)
    rows = ggml.stored(pool, (pool.shape[0], cells))
    ggml.keep(ggml.set_rows(rows, states, ggml.operand(slots, dtype="i32")))


@translates(gg.ssm_conv)
def ssm_conv(ggml: Program, node: gg.Tensor) -> Value:
    _without(node, "lengths")
    sx, state = ggml.operand(node.operands["sx"]), node.operands.get("state")
    if state is not None and state.size:
        earlier = ggml.reshape_4d(_states(ggml, node), *ne((node.shape[0], *state.shape[1:])))
        sx = ggml.concat(earlier, sx, 0)
    return ggml.ssm_conv(sx, ggml.operand(node.operands["c"]))


@translates(gg.rwkv_wkv6, gg.rwkv_wkv7, gg.gated_linear_attn)
def linear_attention(ggml: Program, node: gg.Tensor) -> None:
    """ggml takes the tokens of all sequences along one axis."""
    order = {gg.rwkv_wkv6: "k v r tf td", gg.rwkv_wkv7: "r w k v a b"}.get(node.op, "k v q g")
    given = [node.operands[name] for name in order.split()]
    vectors = [ggml.operand(x, folded(x.shape, 3)) for x in given]
    scale = [node.params["scale"]] if "scale" in node.params else []
    packed = getattr(ggml, node.op.name.lower())(*vectors, _states(ggml, node), *scale)
    _unpack(ggml, node, packed)


@translates(gg.gated_delta_net)
def gated_delta_net(ggml: Program, node: gg.Tensor) -> None:
    q, k, v, g, beta = node.inputs[:5]
    if node.params["grouped"] and 1 < q.shape[2] < v.shape[2]:
        refuse("ggml tiles the key heads, and does not group them")
    vectors = [ggml.operand(x, strides=Strides.ROWS) for x in (q, k, v)]
    shape = (node.shape[0], 1, math.prod(node.operands["state"].shape[1:]))
    states = ggml.reshape_4d(_states(ggml, node), *ne(shape))
    _unpack(ggml, node, ggml.gated_delta_net(*vectors, *map(ggml.operand, (g, beta)), states))


@translates(gg.ssm_scan)
def ssm_scan(ggml: Program, node: gg.Tensor) -> None:
    _without(node, "lengths")
    if "slots" in node.operands:
        ids = ggml.operand(node.operands["slots"], dtype="i32")
    else:
        ids = ggml.cast(ggml.arange(0.0, float(node.shape[0]), 1.0), type_number("i32"))
    tensors = [ggml.operand(node.operands[name]) for name in ("state", "x", "dt", "A", "B", "C")]
    _unpack(ggml, node, ggml.ssm_scan(*tensors, ids))
