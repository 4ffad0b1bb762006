"""Recurrences over a matrix of state for each head.

A recurrence is two nodes that always run together: the output, and NEW_STATE, which overwrites
the state. With `slots`, the state is a pool, and only the named slots change. Tokens past a
sequence's length change nothing, and their outputs are zero. With `offsets`, the batch is ragged:
the operands are `[1, tokens, ...]`, and sequence `s` has the tokens from `offsets[s]` to
`offsets[s + 1]`.

Most are special cases of one `Rule`. The kernels and one decomposition implement it.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ggpy.errors import ShapeError
from ggpy.graph import checks
from ggpy.graph.dims import is_fixed
from ggpy.graph.layout import Shape
from ggpy.graph.op import Alternative, AnyOp, Decomposition, Kind, Limit, op, structural
from ggpy.graph.ops import delta_chunks, ragged
from ggpy.graph.ops.elementwise import TRANSCENDENTAL, equal, exp, less, maximum, softplus, where
from ggpy.graph.ops.movement import (
    as_floats,
    broadcast,
    dense,
    joined,
    read_slots,
    repeat,
    write_slots,
    zeros,
)
from ggpy.graph.ops.rows import sum_rows
from ggpy.graph.tensor import Operand, Tensor

NEW_STATE = structural("NEW_STATE", Kind.NEW_STATE)

_VECTORS = "sequences, tokens, heads, size"


class Rule(NamedTuple):
    """For each token, `S = S * w + outer(v, k) + outer(S @ a, b)`, and then `out = S @ r`.

    `vectors` are `r, w, k, v`, and perhaps `a, b`. Each broadcasts to the output's shape.
    """

    vectors: tuple[Tensor, ...]
    key_major: bool = False  # the state is stored as S.T
    lagged: bool = False  # the output reads the state from before the token
    bonus: Tensor | None = None  # added to the output


RULES: dict[AnyOp, Callable[..., Rule]] = {}


def rule_of(node: Tensor) -> Rule:
    """A recurrence's operands as the rule takes them, each in the output's shape."""
    given: dict[str, Any] = node.operands | node.params
    for name in ("state", "slots", "lengths", "offsets", "roles"):
        given.pop(name, None)
    rule = RULES[node.op](**given)
    return rule._replace(vectors=tuple(broadcast(x, node.shape) for x in rule.vectors))


def _rule(declared: AnyOp) -> Callable[[Callable[..., Rule]], Callable[..., Rule]]:
    """Declare how an op's vectors and parameters, by name, map onto the rule."""
    _unrolls(declared)(_rule_unrolled)
    return lambda function: RULES.setdefault(declared, function)


def _unrolls(declared: AnyOp) -> Callable[[Decomposition], Decomposition]:
    """Declare a recurrence's decomposition. A ragged batch first becomes a padded one."""
    return lambda unrolled: declared.decomposition(
        lambda node: _as_a_padded_batch(node) if "offsets" in node.operands else unrolled(node)
    )


def _as_a_padded_batch(node: Tensor) -> tuple[Tensor, Tensor]:
    operands = dict(node.operands)
    offsets = operands.pop("offsets")
    for name, x in operands.items():
        if x.ndim > 2 and name != "state":  # the others have no tokens
            operands[name] = dense(ragged.to_batch(x, offsets))
    operands["lengths"] = offsets[1:] - offsets[:-1]
    shape, params = (ragged.sequences_of(node), *node.shape[1:]), dict(node.params)
    out = Tensor(node.op, shape, "f32", *operands.values(), **params | {"roles": tuple(operands)})
    return dense(ragged.from_batch(out, offsets)), new_state(out)


def _rule_unrolled(node: Tensor) -> tuple[Tensor, Tensor]:
    rule = rule_of(node)

    def advance(stored: Tensor, token: int) -> tuple[Tensor, Tensor]:
        r, w, k, v, *delta = (x[:, token, :, None] for x in rule.vectors)
        old = stored.mT if rule.key_major else stored
        new = old * w + v.mT * k
        if delta:
            new = new + sum_rows(old * delta[0]) * delta[1]
        out = sum_rows((old if rule.lagged else new) * r)[..., 0]
        if rule.bonus is not None:
            out = out + rule.bonus[:, token]
        return out, new.mT if rule.key_major else new

    return _unrolled(node, advance)


def _unrolled(
    node: Tensor, advance: Callable[[Tensor, int], tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    """Apply `advance(state, token) -> (out, state)` to each token, for all sequences at once."""
    pool, slots, lengths = (node.operands.get(name) for name in ("state", "slots", "lengths"))
    assert pool is not None
    state, outputs = read_slots(pool, slots), []
    for token in range(node.shape[1]):
        out, changed = advance(state, token)
        if lengths is not None:
            real = less(token, lengths).reshape(-1, *[1] * (out.ndim - 1))
            out, changed = where(real, out, 0.0), where(real[..., None], changed, state)
        outputs.append(out[:, None])
        state = changed
    return joined(outputs, 1), write_slots(pool, state, slots)


def new_state(out: Tensor) -> Tensor:
    state = out.operands["state"]
    return Tensor(NEW_STATE, state.shape, "f32", state, out)


def _limits(node: Tensor) -> Iterator[Limit]:
    return checks.sequence_limits(node.op.name.lower(), node, node.shape[1])


def _recurrence(flops_per_cell: int) -> Callable[[Callable[..., Any]], AnyOp]:
    def flops(node: Tensor) -> float:
        return flops_per_cell * node.size * node.operands["state"].shape[-1]

    return op(Kind.RECURRENCE, flops=flops, limits=_limits)


def _alike(who: str, **vectors: Operand) -> dict[str, Tensor]:
    first = next(iter(vectors))
    shape = checks.laid_out(who, first, vectors[first], _VECTORS).shape
    return {name: checks.shaped(who, name, x, shape) for name, x in vectors.items()}


def _nodes(
    declared: AnyOp,
    shape: Shape,
    vectors: dict[str, Tensor],
    state: Operand,
    slots: Tensor | None,
    lengths: Tensor | None,
    offsets: Tensor | None,
    *,
    state_width: int | None = None,
    **params: Any,
) -> tuple[Tensor, Tensor]:
    who = declared.name.lower()
    sequences, indices = checks.sequence_operands(who, shape, slots, lengths, offsets)
    heads, size = shape[2:]
    cells = (sequences, heads, size, size if state_width is None else state_width)
    state = dense(checks.pool(who, state, cells, slots), "f32")
    operands = {name: as_floats(x) for name, x in vectors.items()} | {"state": state}
    operands |= indices
    if "offsets" in operands:
        operands["offsets"] = dense(operands["offsets"])
    out = Tensor(declared, shape, "f32", *operands.values(), roles=tuple(operands), **params)
    return (out, new_state(out)) if out.size and state.size else (zeros(shape), state)


@_recurrence(9)
def rwkv_wkv7(
    r: Operand,
    w: Operand,
    k: Operand,
    v: Operand,
    a: Operand,
    b: Operand,
    state: Operand,
    *,
    slots: Tensor | None = None,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """RWKV-7's rule, on a state `S[value][key]`. Returns `(out, new_state)`.

    For each token, `S = S * w + outer(S @ a, b) + outer(v, k)`, and the output is `S @ r`.
    """
    vectors = _alike("rwkv_wkv7", r=r, w=w, k=k, v=v, a=a, b=b)
    return _nodes(rwkv_wkv7, vectors["v"].shape, vectors, state, slots, lengths, offsets)


@_rule(rwkv_wkv7)
def _wkv7_rule(r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor) -> Rule:
    return Rule((r, w, k, v, a, b))


@_recurrence(5)
def rwkv_wkv6(
    k: Operand,
    v: Operand,
    r: Operand,
    tf: Operand,
    td: Operand,
    state: Operand,
    *,
    slots: Tensor | None = None,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """RWKV-6's rule, on a state `S[key][value]`. Returns `(out, new_state)`.

    For each token, the output is `r @ (S + outer(tf * k, v))`, and then
    `S = td[:, None] * S + outer(k, v)`. `tf` is `[heads, size]`.
    """
    vectors = _alike("rwkv_wkv6", k=k, v=v, r=r, td=td)
    shape = vectors["v"].shape
    vectors["tf"] = checks.shaped("rwkv_wkv6", "tf", tf, shape[2:])
    return _nodes(rwkv_wkv6, shape, vectors, state, slots, lengths, offsets)


@_rule(rwkv_wkv6)
def _wkv6_rule(k: Tensor, v: Tensor, r: Tensor, tf: Tensor, td: Tensor) -> Rule:
    return Rule((r, td, k, v), key_major=True, lagged=True, bonus=v * sum_rows(r * tf * k))


@_recurrence(5)
def gated_linear_attn(
    k: Operand,
    v: Operand,
    q: Operand,
    g: Operand,
    state: Operand,
    scale: float = 1.0,
    *,
    slots: Tensor | None = None,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Gated linear attention, on a state `S[key][value]`. Returns `(out, new_state)`.

    For each token, `S = g[:, None] * S + outer(k, v)`, and the output is `scale * q @ S`.
    """
    vectors = _alike("gated_linear_attn", k=k, v=v, q=q, g=g)
    scale = checks.number("gated_linear_attn", "scale", scale)
    shape = vectors["v"].shape
    return _nodes(gated_linear_attn, shape, vectors, state, slots, lengths, offsets, scale=scale)


@_rule(gated_linear_attn)
def _linear_attention_rule(k: Tensor, v: Tensor, q: Tensor, g: Tensor, scale: float) -> Rule:
    return Rule((q * scale, g, k, v), key_major=True)


@_recurrence(9)
def gated_delta_net(
    q: Operand,
    k: Operand,
    v: Operand,
    g: Operand,
    beta: Operand,
    state: Operand,
    *,
    grouped: bool = False,
    slots: Tensor | None = None,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The gated delta rule, on a state `S[value][key]`. Returns `(out, new_state)`.

    For each token, `S = S * exp(g)`, then `S = S + outer(beta * (v - S @ k), k)`, and the output
    is `S @ q / sqrt(size)`. `beta` has size 1, and `g` has size 1 or `size`. `q` and `k` may have
    fewer heads: head `h` reads `h % key_heads`, or `h // (heads / key_heads)` if `grouped`.
    """
    who = "gated_delta_net"
    v, g = checks.laid_out(who, "v", v, _VECTORS), checks.laid_out(who, "g", g, _VECTORS)
    vectors = _alike(who, q=q, k=k) | {"v": v}
    _check_shared_heads(who, "q and k", vectors["q"], v.shape)
    vectors["g"] = checks.shaped(who, "g", g, (*v.shape[:3], 1) if g.shape[3] == 1 else v.shape)
    vectors["beta"] = checks.shaped(who, "beta", beta, (*v.shape[:3], 1))
    grouped = checks.flag("gated_delta_net", "grouped", grouped)
    return _nodes(
        gated_delta_net, v.shape, vectors, state, slots, lengths, offsets, grouped=grouped
    )


@_rule(gated_delta_net)
def _delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, grouped: bool) -> Rule:
    q, k = (_for_each_head(x, v.shape[2], grouped) for x in (q, k))
    decay = exp(g)
    return Rule((q * v.shape[3] ** -0.5, decay, k, v * beta, k * (decay * -beta), k))


def _delta_in_chunks(node: Tensor) -> tuple[Tensor, Tensor] | None:
    if not is_fixed(*node.shape, ragged.sequences_of(node)):
        return None
    if "offsets" in node.operands:
        return _as_a_padded_batch(node)
    return _rule_unrolled(node) if node.shape[1] == 1 else delta_chunks.in_chunks(node)


gated_delta_net.alternative = Alternative(_delta_in_chunks, delta_chunks.work)


def _check_shared_heads(who: str, name: str, x: Tensor, shape: Shape) -> None:
    """`x` must have the shape, but for a number of heads that divides the shape's."""
    own = x.shape[2]
    checks.shaped(who, name, x, (*shape[:2], own, shape[3]))
    if shape[2] % own if own else shape[2]:
        raise ShapeError(f"{who}: the {own} heads of {name} {x.shape} must divide {shape[2]}")


def _for_each_head(x: Tensor, heads: int, grouped: bool) -> Tensor:
    sequences, tokens, own, size = x.shape
    shape = (sequences, tokens, heads, size)
    if own == heads or grouped:
        return broadcast(x[:, :, :, None], (*x.shape[:3], heads // own, size)).reshape(shape)
    return repeat(x, shape)


@_recurrence(TRANSCENDENTAL + 5)
def ssm_scan(
    state: Operand,
    x: Operand,
    dt: Operand,
    A: Operand,
    B: Operand,
    C: Operand,
    ids: Operand | None = None,
    *,
    slots: Tensor | None = None,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Mamba's selective scan, on a state `S[size][width]`. Returns `(out, new_state)`.

    For each token, with `d = softplus(dt)`, `S = S * exp(d * A) + outer(d * x, B)`, and the output
    is `S @ C`. `x` is `[sequences, tokens, heads, size]`, `dt` is `[sequences, tokens, heads]`, `A`
    is `[heads, width or 1]`, and `B` and `C` are `[sequences, tokens, groups, width]`, where head
    `h` reads group `h // (heads / groups)`. With `ids`, as in ggml, sequence `s` starts from
    `state[ids[s]]`, and the new state has a row for each sequence.

    It does not follow the `Rule`, so a backend writes a kernel for it. That finds `x`, `dt`, `A`,
    `B`, `C` and `state` as dense f32 in `node.operands`, `slots`, `lengths` and `offsets` as dense
    i32 if they were given, and never `ids`.
    """
    who = "ssm_scan"
    x, A = checks.laid_out(who, "x", x, _VECTORS), checks.laid_out(who, "A", A, "heads, width or 1")
    vectors = {"x": x, "dt": checks.shaped(who, "dt", dt, x.shape[:3]), "A": A}
    vectors |= _alike(who, B=B, C=C)
    width = vectors["B"].shape[3]
    _check_shared_heads(who, "B and C", vectors["B"], (*x.shape[:3], width))
    checks.shaped(who, "A", A, (x.shape[2], 1 if A.shape[1] == 1 else width))
    sequences, given = checks.sequence_operands(who, x.shape, slots, lengths, offsets)
    if ids is not None:
        if slots is not None:
            raise ShapeError(f"{who}: give ids, to copy states, or slots, to update them; not both")
        pool = checks.laid_out(who, "state", state, "slots, heads, size, width")
        state = read_slots(pool, checks.indices(who, "ids", ids, (sequences,)))
    vectors = {name: dense(vector, "f32") for name, vector in vectors.items()}
    slots, lengths = (dense(given[n]) if n in given else None for n in ("slots", "lengths"))
    return _nodes(ssm_scan, x.shape, vectors, state, slots, lengths, offsets, state_width=width)


@_unrolls(ssm_scan)
def _scan_unrolled(node: Tensor) -> tuple[Tensor, Tensor]:
    x, dt, A, B, C = node.inputs[:5]
    delta = softplus(dt)[..., None, None]
    B, C = (_for_each_head(vector, x.shape[2], grouped=True)[:, :, :, None] for vector in (B, C))

    def advance(state: Tensor, token: int) -> tuple[Tensor, Tensor]:
        written = delta[:, token] * x[:, token, :, :, None] * B[:, token]
        state = state * exp(delta[:, token] * A[:, None]) + written
        return sum_rows(state * C[:, token])[..., 0], state

    return _unrolled(node, advance)


EMPTY_MAXIMUM = -1e30
"""The running maximum of `rwkv_wkv4` before its first token."""


@op(Kind.RECURRENCE, flops=4 * TRANSCENDENTAL + 16, limits=_limits)
def rwkv_wkv4(
    k: Operand,
    v: Operand,
    tf: Operand,
    td: Operand,
    state: Operand,
    *,
    slots: Tensor | None = None,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """RWKV-4's weighted average of each channel's values. Returns `(out, new_state)`.

    For each token, the output is `(A + exp(tf + k) * v) / (B + exp(tf + k))`, and then
    `A = exp(td) * A + exp(k) * v` and `B = exp(td) * B + exp(k)`. `k` and `v` are
    `[sequences, tokens, width]`, and `tf` and `td` are `[width]`. So that nothing overflows, the
    state `[sequences, 3, width]` holds `A / exp(p)`, `B / exp(p)` and `p`, the running maximum of
    the exponents. Where `B` is zero, `p` is ignored: a state of zeros is empty.

    It does not follow the `Rule`. Its kernel finds every operand dense, as that of `ssm_scan` does.
    """
    who = "rwkv_wkv4"
    k = checks.laid_out(who, "k", k, "sequences, tokens, width")
    sequences, indices = checks.sequence_operands(who, k.shape, slots, lengths, offsets)
    width = k.shape[2]
    floats = {
        "k": k,
        "v": checks.shaped(who, "v", v, k.shape),
        "tf": checks.shaped(who, "tf", tf, (width,)),
        "td": checks.shaped(who, "td", td, (width,)),
        "state": checks.pool(who, state, (sequences, 3, width), slots),
    }
    operands = {name: dense(x, "f32") for name, x in floats.items()}
    operands |= {name: dense(x) for name, x in indices.items()}
    out = Tensor(rwkv_wkv4, k.shape, "f32", *operands.values(), roles=tuple(operands))
    return (out, new_state(out)) if out.size else (zeros(k.shape), operands["state"])


@_unrolls(rwkv_wkv4)
def _average_unrolled(node: Tensor) -> tuple[Tensor, Tensor]:
    k, v, tf, td = node.inputs[:4]

    def advance(state: Tensor, token: int) -> tuple[Tensor, Tensor]:
        total, weight = state[:, 0], state[:, 1]
        peak = where(equal(weight, 0.0), EMPTY_MAXIMUM, state[:, 2])

        def merged(old: Tensor, new: Tensor) -> list[Tensor]:
            """The sums at the exponent `old`, with this token's value at `new`."""
            top = maximum(old, new)
            kept, added = exp(old - top), exp(new - top)
            return [kept * total + added * v[:, token], kept * weight + added, top]

        numerator, denominator, _ = merged(peak, tf + k[:, token])
        after = merged(peak + td, k[:, token])
        return numerator / denominator, joined([row[:, None] for row in after], 1)

    return _unrolled(node, advance)
