"""A specimen of each op: how to call it, with a name and a ladder of limits for each size.

A ladder lists the sizes past which a real kernel could go wrong on that axis. It ends where real
models do, so a head's size has a short one, and a row's width has the whole.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ggpy.graph.op import AnyOp, Kind

Build = Callable[..., Any]
Ladder = tuple[int, ...]

ANY: Ladder = (32, 64, 256, 1024, 4096, 65535)
"""A warp, a tile, a thread block, the largest block, shared memory, and a grid's limit."""
K: Ladder = (32, 256, 1024, 4096, 16384)
TOKENS: Ladder = (16, 32, 64, 256, 1024, 4096)
SEQUENCES: Ladder = (8, 32, 64, 256)
HEADS: Ladder = (8, 32, 64, 128)
HEAD_SIZE: Ladder = (32, 64, 128, 256)
STATE_SIZE: Ladder = (16, 32, 64, 128)
SQUARE: Ladder = (16, 32, 64, 256)
FEW: Ladder = (4, 8)
UNTILED: Ladder = ()
"""For an axis that no kernel walks along, such as the rows of a table."""


class Specimen(NamedTuple):
    """`build(make, **sizes, **variant)` calls the op. The first variant is the usual one."""

    build: Build
    ladders: Mapping[str, Ladder]
    variants: Sequence[Mapping[str, Any]] = ({},)
    weight: str | None = None  # the operand that has a kernel for each type
    blocked: str | None = None  # the size that a quantised weight's blocks must divide
    tiled: Sequence[tuple[str, str]] = ()  # pairs of sizes that one tile covers


_SPECIMENS: dict[AnyOp, Specimen] = {}


def specimen(
    *ops: AnyOp, variants: Sequence[Mapping[str, Any]] = ({},), **traits: Any
) -> Callable[[Build], Build]:
    """The function takes the op, a maker of operands, and sizes whose defaults are ladders."""

    def declare(build: Build) -> Build:
        for op in ops:
            _SPECIMENS[op] = _specimen(op, build, variants, **traits)
        return build

    return declare


def _specimen(op: AnyOp, build: Build, variants: Any, **traits: Any) -> Specimen:
    defaults = {x.name: x.default for x in inspect.signature(build).parameters.values()}
    ladders = {name: x for name, x in defaults.items() if isinstance(x, tuple)}
    return Specimen(lambda make, **rest: build(op, make, **rest), ladders, variants, **traits)


def specimen_of(op: AnyOp) -> Specimen | None:
    """An elementwise op needs no entry, unless it has parameters."""
    if op not in _SPECIMENS and op.kind is Kind.ELEMENTWISE:
        return _specimen(op, elementwise, ({}, {"spread": True}))
    return _SPECIMENS.get(op)


def elementwise(
    op: AnyOp, make: Any, batch: Any = ANY, rows: Any = ANY, width: Any = ANY, **params: Any
) -> Any:
    spread = params.pop("spread", False)
    arguments = inspect.signature(op.build).parameters.values()
    names = [x.name for x in arguments if "Tensor" in str(x.annotation)]
    widths = [1 if spread and at else width for at in range(len(names))]
    return op(*(make(name, batch, rows, each) for name, each in zip(names, widths)), **params)
