"""The cases of any `@gg.pattern`, from its function: graphs that it must fuse, and near misses."""

import contextlib
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import ggpy as gg
from ggpy import Tensor
from ggpy.fusion.template import Template
from ggpy.graph.graph import rebuilt, rewrite
from ggpy.graph.op import AnyOp, Kind
from ggpy.graph.walk import topological
from ggpy_tools.conformance import values
from ggpy_tools.conformance.case import Case
from ggpy_tools.conformance.cases.shapes import every_shape
from ggpy_tools.conformance.operands import Data
from ggpy_tools.conformance.sizes.family import Family
from ggpy_tools.conformance.sizes.inferred import inferred, with_indices

ROWS = [1, 2, 7, 33]
WIDTHS = [37, 1024]
KEYWORDS = [0.1, 2.5]
STRANGERS: dict[int, list[AnyOp]] = {
    1: [gg.neg, gg.relu, gg.sqr, gg.tanh],
    2: [gg.sub, gg.add, gg.mul, gg.maximum, gg.div],
}
"""By their number of operands: ops that a near miss brings in, if the template lacks them."""

Function = Callable[..., Any]


def _as_written(template: Template) -> Iterator[Case]:
    keywords = {
        name: default if isinstance(default, int | float) else KEYWORDS[0]
        for name, default in template.keywords.items()
    }
    for function, example in product(template.functions, template.examples):
        shapes = {name: Data(x.shape, x.dtype) for name, x in example.items()}
        form = function.__name__ if len(template.functions) > 1 else ""
        yield _with_indices(Case(template, function, shapes | keywords, form))


def cases_of(template: Template) -> Iterator[Case]:
    for written in _as_written(template):
        for case in (written, *_resized(written), *_retyped(written), *_rearranged(written)):
            with contextlib.suppress(gg.Error):  # its ops may take only some shapes and types
                yield _with_indices(case)
        yield from _near_misses(written)


def families_of(template: Template) -> Iterator[Family]:
    turn = zlib.crc32(template.name.encode())
    for at, written in enumerate(_as_written(template)):
        yield inferred(written, 8, turn + at)


def shapes_of(template: Template) -> Iterator[Case]:
    for written in _as_written(template):
        yield from every_shape(written)


def _with_indices(case: Case) -> Case:
    """An i32 operand that indexes nothing, such as a position, is small too."""
    whole = {name: x for name, x in case.operands.items() if x.dtype == "i32"}
    small = {name: replace(x, values=values.below(64)) for name, x in whole.items()}
    return with_indices(case.changed(**small))


def _resized(case: Case) -> Iterator[Case]:
    largest = max((x.shape for x in case.operands.values()), key=len)
    if not largest:
        return
    for count, width in product([largest[0], *ROWS], [largest[-1], *WIDTHS]):
        operands = {}
        for name, x in case.operands.items():
            shape = [width if size == largest[-1] else size for size in x.shape]
            if len(shape) == len(largest) > 1 and x.shape[0] == largest[0]:
                shape[0] = count
            operands[name] = replace(x, shape=tuple(shape))
        yield case.changed(**operands)


def _retyped(case: Case) -> Iterator[Case]:
    floats = {name: x for name, x in case.operands.items() if x.dtype == "f32" and x.shape}
    if not floats:
        return
    first, *_ = floats
    *_, last = floats
    yield case.changed(**{last: replace(floats[last], dtype="f16", role="const")})
    for view in ("padded", "stepped"):
        yield case.changed(**{first: replace(floats[first], view=view)})
    names = case.arguments.keys() - case.operands.keys()
    tiny = {first: replace(floats[first], values=values.TINY)}
    yield case.changed(**tiny)
    for name, number in product(sorted(names), KEYWORDS):
        yield case.changed(**{name: number})
        yield case.changed(**tiny, **{name: number})


def _computed(root: Tensor) -> list[Tensor]:
    return [x for x in topological([root]) if x.kind not in (Kind.LEAF, Kind.VIEW)]


def _variant(case: Case, name: str, function: Function, near_miss: bool = False) -> Case:
    graph = f"{case.graph}+{name}" if case.graph else name
    return replace(case, function=function, graph=graph, near_miss=near_miss)


def _rearranged(case: Case) -> Iterator[Case]:
    """The same dataflow, written otherwise."""
    (root,) = case.build().outputs
    nodes = _computed(root)

    def commuted(**arguments: Any) -> Tensor:
        result = case.function(**arguments)
        return rewrite([result], lambda x: _swapped(x) if x.op.commutative else x)[result]

    def shared(**arguments: Any) -> list[Tensor]:
        result = case.function(**arguments)
        return [result, _computed(result)[0]]

    def repeated(**arguments: Any) -> Tensor:
        tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
        tiled = {
            name: gg.repeat(x, root.shape) for name, x in tensors.items() if x.size < root.size
        }
        return case.function(**arguments | tiled)

    if any(node.op.commutative for node in nodes):
        yield _variant(case, "commuted", commuted)
    if len(nodes) > 1:
        yield _variant(case, "inner_value_returned", shared)
    smaller = any(x.shape != root.shape for x in case.operands.values())
    if smaller and all(node.kind in (Kind.ELEMENTWISE, Kind.ROW) for node in nodes):
        yield _variant(case, "repeated", repeated)


def _swapped(node: Tensor) -> Tensor:
    return node.with_inputs(node.inputs[::-1])


def _near_misses(case: Case) -> Iterator[Case]:
    """The template with one thing changed."""
    assert isinstance(case.subject, Template)
    forms = (replace(case, function=function) for function in case.subject.functions)
    own = {x.op for form in forms for x in topological(form.build().results)}
    strangers = {count: [x for x in ops if x not in own] for count, ops in STRANGERS.items()}
    nodes = _computed(case.build().outputs[0])
    uses = Counter(x.base for node in nodes for x in node.inputs)
    for at, node in enumerate(nodes):
        for name, change in _changes(node, uses, strangers):
            function = partial(_mutated, case.function, at, change)
            yield _variant(case, f"{node.op.name}{at}_{name}", function, near_miss=True)


def _changes(
    node: Tensor, uses: Counter[Tensor], strangers: dict[int, list[AnyOp]]
) -> Iterator[tuple[str, Callable[[Tensor], Tensor]]]:
    if node.kind is Kind.ELEMENTWISE and node.dtype == "f32":
        for op in strangers.get(len(node.inputs), [])[:1]:
            yield f"is_{op.name}", partial(_replaced, op)
        # Where both operands are used alike, to swap them may only rename them.
        if len({uses[x.base] for x in node.inputs}) == len(node.inputs) == 2:
            yield from [] if node.op.commutative else [("swapped", _swapped)]
    for place, x in enumerate(node.inputs):
        if x.base.inputs and x.dtype == "f32":
            for op in strangers[1][:1]:
                yield f"reads_{op.name}_at_{place}", partial(_through, op, place)
        elif uses[x.base] > 1 and x.shape[-1:] > (1,) and node.kind is Kind.ELEMENTWISE:
            yield f"reads_backwards_at_{place}", partial(_through, lambda x: x[..., ::-1], place)


def _replaced(op: AnyOp, node: Tensor) -> Tensor:
    return op(*node.inputs)


def _through(function: Function, place: int, node: Tensor) -> Tensor:
    inputs = list(node.inputs)
    inputs[place] = function(inputs[place])
    return node.with_inputs(tuple(inputs))


def _mutated(function: Function, at: int, change: Function, /, **arguments: Any) -> Tensor:
    root = function(**arguments)
    target = _computed(root)[at]
    done: dict[Tensor, Tensor] = {}
    for tensor in topological([root]):
        new = rebuilt(tensor, [done[x] for x in tensor.inputs])
        done[tensor] = change(new) if tensor is target else new
    return done[root]
