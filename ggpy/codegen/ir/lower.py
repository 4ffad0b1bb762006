"""Lowers a span to its program: a row program, a matmul program or a recurrence program."""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import NamedTuple

from ggpy.codegen.ir.builder import MAX_ALIGNMENT, Builder, Frame
from ggpy.codegen.ir.index import Index, coordinates, through, weighted
from ggpy.codegen.ir.program import (
    PERIOD,
    REDUCTIONS,
    ROWS,
    Access,
    Dot,
    Form,
    Program,
    Recur,
    RowProgram,
)
from ggpy.codegen.ir.scalars import Math, Scalar, Unsupported
from ggpy.fusion.span import Span, extent
from ggpy.graph.op import Kind
from ggpy.graph.ops import recurrence
from ggpy.graph.ops.matmul import mul_mat_id
from ggpy.graph.tensor import Tensor
from ggpy.system.forks import pause_for_forks

MIN_WIDTH = 32
"""Rows without reductions are joined until they are this wide, to fill a vector or a warp."""
MAX_REDUCTIONS = 16
MAX_BUFFERS = 64
REMEMBERED = 4096


class Lowered(NamedTuple):
    """A program, and what to call it with: a tensor for each parameter, and the sizes."""

    program: Program
    tensors: tuple[Tensor, ...]
    sizes: tuple[int, ...]


class _Recipe(NamedTuple):
    program: Program
    picks: tuple[int, ...]
    sizes: tuple[int, ...]


_recipes: OrderedDict[Hashable, _Recipe | str] = OrderedDict()
_recipes_lock = threading.Lock()
pause_for_forks(_recipes_lock)


def lower(span: Span) -> Lowered:
    """The span's program. Raises `Unsupported` for a span that `lowers_to` refuses."""
    recipe = _recipe(span)
    if isinstance(recipe, str):
        raise Unsupported(recipe)
    tensors = span.inputs + span.outputs
    return Lowered(recipe.program, tuple(tensors[at] for at in recipe.picks), recipe.sizes)


def lowers_to(form: Form) -> Callable[[Span], str | None]:
    """The condition that a span is a program of this form."""

    def condition(span: Span) -> str | None:
        if form_of(span) is not form:
            return f"it is not a {form.value}"
        if _buffers(span) > MAX_BUFFERS:
            return f"it has more than {MAX_BUFFERS} buffers"
        recipe = _recipe(span)
        return recipe if isinstance(recipe, str) else None

    return condition


def _buffers(span: Span) -> int:
    """The most buffers that its program takes. An overwritten input shares its output's buffer."""
    read = {x.base for node in span.nodes for x in node.inputs[node.op.overwrites :]}
    return len(span.outputs) + sum(x in read and x.literal is None for x in span.inputs)


def form_of(span: Span) -> Form:
    if span.nodes_of(Kind.RECURRENCE):
        return Form.RECURRENCE
    return Form.MATMUL if span.nodes_of(Kind.MATMUL) else Form.ROWS


def _recipe(span: Span) -> _Recipe | str:
    """Repeated layers are lowered once."""
    with _recipes_lock:
        recipe = _recipes.get(span.signature)
        if recipe is None:
            try:
                recipe = _lowered(span)
            except Unsupported as reason:
                recipe = str(reason)
            _recipes[span.signature] = recipe
            if len(_recipes) > REMEMBERED:
                _recipes.popitem(last=False)
        return recipe


def _lowered(span: Span) -> _Recipe:
    frame, form = Frame(span), form_of(span)
    prologues: list[RowProgram] = []
    if form is Form.MATMUL:
        parts, prologues = _matmuls(frame)
    else:
        parts = [_rows(frame) if form is Form.ROWS else _recurrence(frame)]
    if any(len(part.find(*REDUCTIONS)) > MAX_REDUCTIONS for part in parts + prologues):
        raise Unsupported(f"it has more than {MAX_REDUCTIONS} reductions")
    touched = span.inputs + span.nodes
    large = max(max(extent(x), x.size, x.nbytes) for x in touched) >= 2**31 - 2**20
    parameters, sizes = tuple(map(frame.parameter, frame.tensors)), tuple(frame.sizes)
    program = Program(form, parameters, tuple(parts), tuple(prologues), len(sizes), large)
    tensors = span.inputs + span.outputs
    return _Recipe(program, tuple(map(tensors.index, frame.tensors)), sizes)


def _rows(frame: Frame) -> RowProgram:
    outputs = frame.span.outputs
    size = max(map(extent, (*outputs, *frame.reductions)))
    width = frame.reductions[0].inputs[0].shape[-1] if frame.reductions else _free_width(outputs)
    if size % width:
        raise Unsupported(f"its outputs do not divide into rows of {width}")
    builder = Builder(frame, size // width, width)
    for output in outputs:
        builder.store(output)
    frame.sizes[ROWS] = frame.sizes[PERIOD] = builder.count
    return builder.finish()


def _free_width(outputs: tuple[Tensor, ...]) -> int:
    largest, smallest = max(outputs, key=extent), min(outputs, key=extent)
    if extent(smallest) < extent(largest):
        return extent(largest) // extent(smallest)
    shape = largest.inputs[1].shape if largest.kind is Kind.SCATTER else largest.shape
    # Narrow rows are joined, a few at a time, so that the width does not follow their number.
    size, width = math.prod(shape), shape[-1] if shape else 1
    for factor in (2, 3, 5, 7):
        while width < MIN_WIDTH and size % (width * factor) == 0:
            width *= factor
    return width if width * 4 >= MIN_WIDTH else size


def _weights(builder: Builder, matmul: Tensor, start: Index) -> tuple[Access, Scalar]:
    w = matmul.inputs[0]
    if w.base not in builder.frame.outside or w.base.literal is not None:
        raise Unsupported("a matmul's weights must be in memory")
    start += w.layout.offset
    stride = w.layout.strides[-2] if w.shape[-2] > 1 else w.shape[-1]
    access = Access(builder.frame.buffer(w.base), stride, start.multiple_of(MAX_ALIGNMENT))
    return access, builder.index(start)


def _matmuls(frame: Frame) -> tuple[list[RowProgram], list[RowProgram]]:
    matmuls = frame.span.nodes_of(Kind.MATMUL)
    counts = {(node.size // node.shape[-1], _period(node)) for node in matmuls}
    if len(counts) > 1:
        raise Unsupported("its matmuls have different numbers of rows")
    count, _ = frame.sizes[ROWS], frame.sizes[PERIOD] = counts.pop()
    k_sizes = list(dict.fromkeys(node.inputs[0].shape[-1] for node in matmuls))
    prologues = [Builder(frame, count, k) for k in k_sizes]
    results: list[dict[int, int]] = [{} for _ in k_sizes]

    def dot(builder: Builder, node: Tensor) -> Scalar:
        w, x = node.inputs[:2]
        which = k_sizes.index(w.shape[-1])
        row = prologues[which].value(x, prologues[which].here).to("f32")
        result = results[which].setdefault(row.at, len(results[which]))
        access, start = _weights(builder, node, weighted(_matrix(builder, node), w.layout.strides))
        data = Dot(access, w.shape[-1], operand=(which, result))
        return builder.values.add("dot", "f32", start, data=data, wide=True)

    groups, others = _groups(frame.span)
    parts = []
    for outputs in groups:
        parts.append(Builder(frame, count, max(extent(outputs[0]) // count, 1), dot))
        for output in outputs:
            parts[-1].store(output)
    for output in others:
        fitting = (b for b in prologues + parts if extent(output) == count * b.width)
        next(fitting, prologues[0]).store(output)
    finished = [part.finish() for part in parts]
    if not all(results) or any(part.find(*REDUCTIONS) for part in finished):
        raise Unsupported("a reduction cannot follow its matmul")
    return finished, [b.finish(tuple(rows)) for b, rows in zip(prologues, results)]


def _matrix(builder: Builder, matmul: Tensor) -> list[Index]:
    """The index of the weight matrix that this row is multiplied by, along each batch axis."""
    w, x, *ids = matmul.inputs
    if matmul.op is mul_mat_id:
        return [builder.lookup(ids[0], builder.row, w.shape[0])]
    batch = coordinates(builder.row // _period(matmul), x.shape[:-2]) if w.ndim > 2 else []
    return [place // (many // few) for place, many, few in zip(batch, x.shape, w.shape)]


def _period(matmul: Tensor) -> int:
    if matmul.op is mul_mat_id:
        return 1
    w, x = matmul.inputs
    return x.shape[-2] if w.ndim > 2 else x.size // x.shape[-1]


def _groups(span: Span) -> tuple[list[list[Tensor]], list[Tensor]]:
    """The outputs, grouped where they share a matmul; and the outputs that follow none."""
    follows: dict[Tensor, frozenset[Tensor]] = {}
    for node in span.nodes:
        inherited = (follows.get(x.base, ()) for x in node.inputs)
        follows[node] = frozenset([node] if node.kind is Kind.MATMUL else ()).union(*inherited)
    groups: dict[frozenset[Tensor], list[Tensor]] = {}
    for output in filter(follows.__getitem__, span.outputs):
        touching = [key for key in groups if key & follows[output]]
        members = [member for key in touching for member in groups.pop(key)]
        groups[follows[output].union(*touching)] = [*members, output]
    return list(groups.values()), [output for output in span.outputs if not follows[output]]


def _recurrence(frame: Frame) -> RowProgram:
    recurrences, states = frame.span.nodes_of(Kind.RECURRENCE), frame.span.nodes_of(Kind.NEW_STATE)
    if len(recurrences) > 1:
        raise Unsupported("it has more than one recurrence")
    (node,), (state,) = recurrences, states
    if node.op not in recurrence.RULES:
        raise Unsupported(f"{node.op.name} does not follow the rule of a recurrence program")
    operands, rule = node.operands, recurrence.rule_of(node)
    frame.decompose(rule.vectors if rule.bonus is None else (*rule.vectors, rule.bonus))
    if operands["state"].base not in frame.outside:
        raise Unsupported("it computes the state that it overwrites")
    sequences, tokens, heads, size = node.shape
    frame.sizes[ROWS], frame.sizes[PERIOD] = sequences * tokens * heads, tokens

    def special(builder: Builder, wanted: Tensor) -> Scalar:
        if wanted is not node:
            return _small_matmul(builder, wanted)
        token, head = divmod(builder.row, heads)
        slot = sequence = token // tokens
        length = Index(tokens)
        if "slots" in operands:
            slot = builder.lookup(operands["slots"], sequence, state.shape[0])
        if "lengths" in operands:
            length = builder.lookup(operands["lengths"], sequence, tokens + 1)
        start = builder.index((slot * heads + head) * (size * size))
        vectors = [builder.value(x, builder.here).to("f32") for x in rule.vectors]
        data = Recur(frame.buffer(state), heads, len(vectors) > 4, rule.key_major, rule.lagged)
        arguments = (start, builder.index(length), *vectors)
        out = builder.values.add("recur", "f32", *arguments, data=data, wide=True)
        if rule.bonus is None:
            return out
        bonus = builder.value(rule.bonus, builder.here)
        if "lengths" in operands:
            bonus = Math.where(builder.index(token % tokens) < builder.index(length), bonus, 0.0)
        return out + bonus

    builder = Builder(frame, frame.sizes[ROWS], size, special)
    builder.value(node, builder.here)
    for output in frame.span.outputs:
        if output is not state:
            builder.store(output)
    return builder.finish()


def _small_matmul(builder: Builder, node: Tensor) -> Scalar:
    w, x = node.inputs[:2]
    plain = x.dtype == "f32" and x.layout.strides[-1] == 1 and x.base.literal is None
    if not plain or x.base not in builder.frame.outside:
        raise Unsupported("a matmul before a recurrence needs its input in memory, as f32")
    if w.ndim > 2 or w.shape[0] % builder.width:
        raise Unsupported("a matmul before a recurrence must give whole heads")
    token, first = divmod(builder.row * builder.width, w.shape[0])
    access, start = _weights(builder, node, first * w.layout.strides[0])
    place = through(x.layout, token * w.shape[1])
    vector = Access(builder.frame.buffer(x.base), 1, place.multiple_of(MAX_ALIGNMENT))
    data = Dot(access, w.shape[1], vector=vector)
    return builder.values.add("dot", "f32", start, builder.index(place), data=data, wide=True)
