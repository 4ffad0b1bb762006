"""Every shape of a pattern's operands that the matcher accepts.

The matcher looks at ops and edges alone. Any operand may therefore be broadcast along any axis, be
a view, have another type, or be the same tensor as another, and a kernel must cope or refuse.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations, product
from typing import Any

import ggpy as gg
from ggpy.graph.layout import Shape
from ggpy_tools.conformance.case import Case
from ggpy_tools.conformance.operands import views_of
from ggpy_tools.conformance.sizes.inferred import with_indices
from ggpy_tools.conformance.standins import matches

BATCH = 2


def every_shape(seed: Case) -> Iterator[Case]:
    for case in (*_reshaped(seed), *_relaid(seed), *_aliased(seed)):
        with contextlib.suppress(gg.Error):  # its ops may take only some shapes and types
            if matches(case := with_indices(case)):
                yield case


def _broadcasts(shape: Shape) -> list[Shape]:
    """The shape with a batch, with any axes reduced to 1, and without its leading axes."""
    reduced = product(*([size, 1] for size in shape))
    batched = [(BATCH, *shape), (BATCH, *[1] * (len(shape) - 1), *shape[-1:])]
    return list(dict.fromkeys([*reduced, *(shape[at:] for at in range(len(shape) + 1)), *batched]))


def _reshaped(seed: Case) -> Iterator[Case]:
    """Each operand alone in each shape; and each as the only one that is not broadcast."""
    operands, results = seed.operands, seed.build().results
    largest = max((x.shape for x in operands.values()), key=len)
    wholes = dict.fromkeys([largest, results[0].shape])
    for name, x in operands.items():
        for shape in dict.fromkeys(y for whole in (x.shape, *wholes) for y in _broadcasts(whole)):
            yield seed.changed(**{name: replace(x, shape=shape)})
    for whole in wholes:
        for shape in (whole, (BATCH, *whole), whole[-1:]):
            yield seed.changed(**{name: replace(x, shape=shape) for name, x in operands.items()})
        for full, rest in product(operands, [whole[-1:], (*whole[:-1], 1)]):
            shapes = {name: whole if name == full else rest for name in operands}
            yield seed.changed(**{k: replace(x, shape=shapes[k]) for k, x in operands.items()})


def _relaid(seed: Case) -> Iterator[Case]:
    """Each operand as a view and in another type. The views and the types take turns."""
    for at, (name, x) in enumerate(seed.operands.items()):
        views = views_of(x.shape)
        for view in views[at % 2 :: 2]:
            yield seed.changed(**{name: replace(x, view=view)})
        if x.dtype == "f32":
            yield seed.changed(**{name: replace(x, dtype=("f16", "bf16")[at % 2])})
            yield _bound(seed, f"{name}_is_a_number", name, None)


def _aliased(seed: Case) -> Iterator[Case]:
    for (first, a), (second, b) in combinations(seed.operands.items(), 2):
        if (a.shape, a.dtype) == (b.shape, b.dtype):
            yield _bound(seed, f"{second}_is_{first}", second, first)


def _bound(seed: Case, label: str, name: str, source: str | None) -> Case:
    arguments = {key: x for key, x in seed.arguments.items() if key != name}
    function = partial(_filled_in, seed.function, name, source)
    graph = f"{seed.graph}+{label}" if seed.graph else label
    return replace(seed, function=function, arguments=arguments, graph=graph)


def _filled_in(function: Callable[..., Any], name: str, source: str | None, /, **given: Any) -> Any:
    return function(**given, **{name: given[source] if source else gg.const(0.75)})
