"""The named arguments of the GPU kernels that are not generated from a span program."""

from ggpy.fusion.span import Span
from ggpy.graph.tensor import Tensor
from ggpy.rounding import power_above

Arguments = dict[str, Tensor | int]


def attention_arguments(node: Tensor) -> Arguments:
    """Operands other than q, k and v end in `_at`; each has a `_stride0` and so on."""
    _, tokens, heads, _ = node.shape
    slots, kv_heads, keys, _ = node.operands["k"].shape
    numbers = {"tokens": tokens, "heads": heads, "group": heads // kv_heads}
    numbers |= {"slots": slots, "keys": keys}
    tensors = {"out": node}
    for name, tensor in node.operands.items():
        tensors[name if len(name) == 1 else f"{name}_at"] = tensor
        numbers |= {f"{name}_stride{axis}": x for axis, x in enumerate(tensor.layout.strides)}
    return {**tensors, **numbers}


def attention_options(node: Tensor, read: str) -> dict[str, str]:
    """The expression of each optional operand. `read` has the fields dtype, buffer and at."""

    def given(name: str, default: str, *places: str) -> str:
        if name not in node.operands:
            return default
        at = " + ".join(f"{place} * {name}_stride{axis}" for axis, place in enumerate(places))
        return read.format(dtype=node.operands[name].dtype, buffer=f"{name}_at", at=at)

    return {
        "slot": given("slots", "sequence", "sequence"),
        "length": given("lengths", "keys", "sequence"),
        "position": given("positions", "keys", "sequence", "token"),
        "mask": given("mask", "0", "sequence", "head", "token", "key"),
        "sink": given("sinks", "0", "head"),
    }


def vectorised(x: Tensor, vec: int) -> bool:
    """Whether every row starts and ends at a multiple of `vec`, as vector loads need."""
    strides = [stride for size, stride in zip(x.shape[:-1], x.layout.strides) if size > 1]
    return not any(number % vec for number in (x.layout.offset, x.shape[-1], *strides))


def slot_and_length(span: Span, read: str) -> dict[str, str]:
    """The expressions of a scan's state slot and length. `read` formats the load of an i32."""
    operands = span.node.operands
    return {
        "slot": read.format("slots") if "slots" in operands else "sequence",
        "length": read.format("lengths") if "lengths" in operands else "tokens",
    }


def sort(node: Tensor) -> Arguments:
    """For ARGSORT, or for TOP_K as the start of a descending order."""
    (x,) = node.inputs
    numbers = {"width": x.shape[-1], "padded": power_above(x.shape[-1]), "kept": node.shape[-1]}
    return {"out": node, "x": x, **numbers, "descending": int(node.params.get("descending", True))}


def solve_tri(node: Tensor) -> Arguments:
    a, b = node.inputs
    size, columns = b.shape[-2:]
    matrices = b.size // (size * columns)
    return {"out": node, "a": a, "b": b, "size": size, "columns": columns, "matrices": matrices}


def ssm_scan(span: Span) -> Arguments:
    (out, state), operands = span.outputs, span.node.operands
    numbers = dict(zip(("sequences", "tokens", "heads", "size"), out.shape), pool=state.shape[0])
    numbers |= {"groups": operands["B"].shape[2], "decays": operands["A"].shape[1]}
    return {**operands, "state": state, "out": out, **numbers}


def wkv4(span: Span) -> Arguments:
    out, state = span.outputs
    numbers = dict(zip(("sequences", "tokens", "width"), out.shape), pool=state.shape[0])
    return {**span.node.operands, "state": state, "out": out, **numbers}
