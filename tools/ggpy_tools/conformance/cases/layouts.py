"""Every operand of an op as a view and in each type, from the op's other cases.

All operands change at once, so that few kernels are compiled for it. Weights and states become
inputs, which can be any view, and change from call to call.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import ggpy as gg
from ggpy.graph import dtypes
from ggpy_numpy import evaluate
from ggpy_tools.conformance import values
from ggpy_tools.conformance.case import Case
from ggpy_tools.conformance.operands import VIEWS, Data

SMALL = 50_000
"""The most values in an operand of a case that others are made from."""


def in_every_layout(cases: Sequence[Case], has_views: bool = False) -> Iterator[Case]:
    """With `has_views`, the cases already hold the views and the float types."""
    for seed in _covering(cases):
        free = {k: replace(x, role="input") for k, x in seed.operands.items() if x.shape}
        floats = [name for name, x in free.items() if x.dtype != "i32"]
        integers = {k: replace(free[k], dtype="i32", values=values.PAST_F32) for k in floats}
        yield from filter(_gives_integers, _if_taken(seed, integers))
        alone = {k: replace(x, shape=(1, *x.shape[-2:])) for k, x in free.items() if x.shape[1:]}
        yield from _if_taken(seed, alone)  # a batch of one
        if has_views:
            continue
        for views in (["stepped"], ["misaligned"], ["permuted", "transposed", "reversed"]):
            yield from _if_taken(seed, {k: _viewed(x, views) for k, x in free.items()})
        for types in (["f16", "bf16"], ["bf16", "f16"]):
            retyped = {k: replace(free[k], dtype=types[at % 2]) for at, k in enumerate(floats)}
            yield from _if_taken(seed, free | retyped)


def _covering(cases: Sequence[Case]) -> Iterator[Case]:
    """A few cases that together have every operand, with as few axes of 1 as can be."""

    def merit(case: Case) -> tuple[int, int, bool]:
        shapes = [x.shape for x in case.operands.values()]
        return len(shapes), sum(size > 1 for shape in shapes for size in shape), not case.fast

    def is_plain(x: Data) -> bool:
        usual = x.dtype in dtypes.PLAIN and (x.dtype != "i32" or x.values is not values.INTEGERS)
        return usual and not x.values.uneven and 0 < x.size <= SMALL

    plain = (case for case in cases if all(map(is_plain, case.operands.values())))
    seen: set[str] = set()
    for case in sorted(plain, key=merit, reverse=True):
        if not seen >= case.operands.keys():
            seen |= case.operands.keys()
            yield case


def _viewed(x: Data, views: list[str]) -> Data:
    return replace(x, view=next(view for view in views if VIEWS[view].least_axes <= len(x.shape)))


def _if_taken(seed: Case, operands: dict[str, Data]) -> Iterator[Case]:
    with contextlib.suppress(gg.Error):
        (case := seed.changed(**operands)).build()
        yield case


def _gives_integers(case: Case) -> bool:
    """Whether its results are i32, and overflow nothing on the way."""
    rng = case.generator(0)
    results = case.build(rng).results
    if any(x.dtype != "i32" for x in results):
        return False
    try:
        evaluate(results, {k: x.draw(rng) for k, x in case.operands.items() if x.role == "input"})
    except gg.Error:
        return False
    return True
