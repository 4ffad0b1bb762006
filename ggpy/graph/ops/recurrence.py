"""Recurrences over a matrix of state for each head.

A recurrence is two nodes that always run together: the output, and NEW_STATE, which overwrites
the state. With `slots`, the state is a pool, and only the named slots change. Tokens past a
sequence's length change nothing, and their outputs are zero.
"""

from collections.abc import Iterator

from ggpy.graph import checks
from ggpy.graph.op import AnyOp, Kind, Limit, op, structural
from ggpy.graph.ops.movement import dense, zeros
from ggpy.graph.tensor import Operand, Tensor

NEW_STATE = structural("NEW_STATE", Kind.NEW_STATE)


def new_state(out: Tensor) -> Tensor:
    state = out.operands["state"]
    return Tensor(NEW_STATE, state.shape, "f32", state, out)


def _limits(node: Tensor) -> Iterator[Limit]:
    who, operands = node.op.name.lower(), node.operands
    if "slots" in operands:
        yield Limit(f"{who}: slots", operands["slots"], operands["state"].shape[0], distinct=True)
    if "lengths" in operands:
        yield Limit(f"{who}: lengths", operands["lengths"], node.shape[1] + 1)


def _recurrence(
    declared: AnyOp,
    vectors: dict[str, Operand],
    state: Operand,
    slots: Tensor | None,
    lengths: Tensor | None,
) -> tuple[Tensor, Tensor]:
    who = declared.name.lower()
    first = next(iter(vectors))
    shape = checks.laid_out(who, first, vectors[first], "sequences, tokens, heads, size").shape
    sequences, _, heads, size = shape
    operands = {name: checks.shaped(who, name, x, shape) for name, x in vectors.items()}
    state = checks.laid_out(who, "state", state, "sequences or slots, heads, size, size")
    pool = sequences if slots is None else max(state.shape[0], sequences)
    state = operands["state"] = dense(
        checks.shaped(who, "state", state, (pool, heads, size, size)), "f32"
    )
    operands |= checks.per_sequence(who, sequences, slots=slots, lengths=lengths)
    out = Tensor(declared, shape, "f32", *operands.values(), roles=tuple(operands))
    return (out, new_state(out)) if out.size else (zeros(shape), state)


@op(Kind.RECURRENCE, flops=lambda node: 9 * node.size * node.shape[-1], limits=_limits)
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
) -> tuple[Tensor, Tensor]:
    """RWKV-7's rule, on a state `S[value][key]`. Returns `(out, new_state)`.

    For each token, `S = S * w + outer(S @ a, b) + outer(v, k)`, and the output is `S @ r`.
    """
    vectors = {"r": r, "w": w, "k": k, "v": v, "a": a, "b": b}
    return _recurrence(rwkv_wkv7, vectors, state, slots, lengths)
