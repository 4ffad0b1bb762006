"""Finding a valid input on which a mutant is wrong. Without one, it is not counted."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

import ggpy as gg
from ggpy.graph import dtypes
from ggpy.graph.op import AnyOp
from ggpy.graph.ops.integers import exact_form
from ggpy.graph.walk import topological
from ggpy_numpy import evaluate
from ggpy_tools.conformance.mutants.mutant import Hint, Launch, Mutant, operands_of
from ggpy_tools.conformance.mutants.specimen import Specimen, specimen_of
from ggpy_tools.conformance.values import random_blocks

DEFAULT_SIZE = 4
MATERIAL = 1e-4
"""An element must be off by this share of itself: hundreds of times the rounding of f32."""

Draw = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]


def _late_outlier(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    values = rng.normal(size=shape)
    values[..., -1] += 200
    return values


_SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 0.5, -0.5, 2.5, 1.0, 0.49999997]
VALUES: dict[str, Draw] = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "late outlier": _late_outlier,
    "tied": lambda rng, shape: rng.integers(-1, 2, shape),
    "wide": lambda rng, shape: rng.normal(size=shape) * 100,
    "offset": lambda rng, shape: rng.normal(size=shape) + 3000,
    "negative": lambda rng, shape: -1 - rng.random(shape),
    "tiny": lambda rng, shape: rng.normal(size=shape) * 1e-6,
    "large": lambda rng, shape: rng.normal(size=shape) * 1e5,
    "huge": lambda rng, shape: rng.normal(size=shape) * 1e10,
    "special": lambda rng, shape: rng.choice(_SPECIAL, shape),
}


class Maker:
    """Makes a specimen's operands as the hint asks, and remembers how to draw their values."""

    def __init__(self, hint: Hint, values: str = "normal") -> None:
        self._hint, self._values = hint, values
        self._draws: dict[str, tuple[gg.Tensor, Draw]] = {}

    def __call__(self, name: str, *shape: int, draw: Draw | None = None) -> gg.Tensor:
        dtype = self._hint.types.get(name, "f32")
        if dtype in dtypes.QUANTISED:
            rng = np.random.default_rng(0)
            return gg.const(lambda: random_blocks(rng, shape, dtype), dtype, shape)
        if dtype == "i32":
            draw = lambda rng, shape: 2**26 + rng.integers(-3, 4, shape)  # noqa: E731
        return self._input(name, shape, dtype, draw or VALUES[self._values])

    def small(self, name: str, *shape: int, log: bool = False) -> gg.Tensor:
        """Vectors of about unit length, with which a recurrence stays finite."""
        return self(name, *shape, draw=lambda rng, s: rng.uniform(-0.5, 0.5, s) / s[-1] ** 0.5)

    def decay(self, name: str, *shape: int, log: bool = False) -> gg.Tensor:
        low, high = (1e-5, 1e-3) if self._values == "tiny" else (0.7, 0.9)
        scaled: Any = np.log if log else np.asarray
        return self(name, *shape, draw=lambda rng, s: scaled(rng.uniform(low, high, s)))

    def mask(self, name: str, *shape: int) -> gg.Tensor:
        return self(name, *shape, draw=lambda rng, s: rng.choice([0.0, -1.0, -np.inf, -np.inf], s))

    def triangle(self, name: str, batch: int, size: int) -> gg.Tensor:
        def draw(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
            return rng.normal(size=shape) / size + 2 * np.eye(size)

        return self(name, batch, size, size, draw=draw)

    def ids(self, name: str, stop: int, *shape: int, distinct: bool = False) -> gg.Tensor:
        """Integers below `stop`, of which the last is the largest."""

        def draw(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
            if distinct:
                return np.append(rng.permutation(stop - 1)[: shape[0] - 1], stop - 1)
            values = rng.integers(0, stop, shape)
            values[..., -1] = stop - 1
            return values

        return self._input(name, shape, "i32", draw)

    def _input(self, name: str, shape: tuple[int, ...], dtype: str, draw: Draw) -> gg.Tensor:
        view = self._hint.views.get(name)
        if view == "transposed" and len(shape) > 1:
            x = gg.input(name, (*shape[:-2], shape[-1], shape[-2]), dtype).mT
        elif view and len(shape) == 1:
            x = gg.input(name, 2 * shape[0], dtype)[1::2]
        elif view:
            x = gg.input(name, (*shape[:-1], shape[-1] + 4), dtype)[..., 1:-3]
        else:
            x = gg.input(name, shape, dtype)
        self._draws[name] = x, draw
        return x

    def inputs(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        inputs = {}
        for name, (x, draw) in self._draws.items():
            inputs[name] = np.zeros(x.base.shape, dtypes.numpy_type(x.dtype))
            x.layout.of(inputs[name])[...] = draw(rng, x.shape)
        return inputs


def node_of(
    op: AnyOp, specimen: Specimen, variant: Mapping[str, Any], make: Maker, hint: Hint
) -> gg.Tensor | None:
    """The node that the op's kernel would get, if the call is valid and leads to one."""
    default = DEFAULT_SIZE if max(hint.sizes.values(), default=0) < 1024 else 2
    sizes = {name: hint.sizes.get(name, default) for name in specimen.ladders}
    try:
        results = specimen.build(make, **sizes, **variant)
    except gg.ShapeError:
        return None
    roots = results if isinstance(results, tuple) else [results]
    nodes = [x for x in topological(roots) if x.op.name == op.name and x.size]
    return nodes[0] if nodes and exact_form(nodes[0]) is None else None


def nodes_of(op: AnyOp, specimen: Specimen, hint: Hint) -> Iterator[gg.Tensor]:
    """The node of each variant."""
    for variant in specimen.variants:
        if (node := node_of(op, specimen, variant, Maker(hint), hint)) is not None:
            yield node


def witness(op: AnyOp, mutant: Mutant) -> str | None:
    """A description of a call on which the mutant is wrong."""
    hint, specimen = mutant.hint, specimen_of(op)
    assert specimen
    for values in VALUES:
        for variant in specimen.variants:
            make = Maker(hint, values)
            node = node_of(op, specimen, variant, make, hint)
            if node is not None and mutant.applies(node) and _is_wrong(mutant, node, make):
                return _described(node, values)
    return None


@np.errstate(all="ignore")
def _is_wrong(mutant: Mutant, node: gg.Tensor, make: Maker) -> bool:
    if mutant.stray:
        return True
    rng, launch = np.random.default_rng(0), None
    for _ in range(2):
        bases = evaluate([x.base for x in node.inputs], make.inputs(rng))
        typed = [
            values.astype(np.float32) if values.dtype == np.float64 else values for values in bases
        ]
        launch = Launch(node, typed, previous=launch)
        for wrong, right in zip(launch.stored(mutant.run(launch)), launch.stored(launch.right())):
            share = 0 if right.dtype.kind == "i" else MATERIAL
            if not np.allclose(wrong.astype(float), right.astype(float), share, 1e-30, True):
                return True
    return False


def _described(node: gg.Tensor, values: str) -> str:
    operands = [
        f"{name}={x.dtype}{list(x.shape)}{'' if x.layout.contiguous else ':strided'}"
        for name, x in operands_of(node).items()
    ]
    params = [f"{name}={value}" for name, value in node.params.items() if name != "roles"]
    return f"{','.join(operands + params).replace(' ', '')} with {values} values"
