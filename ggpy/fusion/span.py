"""The span: a set of nodes that runs as one kernel. It is all that a kernel is told."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ggpy.graph.dims import Sizes
from ggpy.graph.op import Kind
from ggpy.graph.specialise import alone, own_sizes, with_sizes
from ggpy.graph.tensor import Tensor
from ggpy.system.forks import cached_property


@dataclass(frozen=True)
class Options:
    """The arguments of `compile` that concern kernels."""

    precision: str = "fast"
    threads: int | None = None
    form: str | None = None


@dataclass(frozen=True)
class Binding:
    """What a template's parameters matched: `function(*operands.values(), **keywords)`."""

    function: Callable[..., Any]
    operands: dict[str, Tensor]
    keywords: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Span:
    """`nodes` are in running order, and hold no views; a kernel writes those in `outputs`.

    An output that overwrites (SET_ROWS, a recurrence's new state) finds the old values in its own
    buffer. No other output shares memory with an input.
    """

    nodes: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    options: Options = field(default_factory=Options)
    binding: Binding | None = None  # set for a kernel that was written for one template

    @staticmethod
    def unfused(nodes: Sequence[Tensor], options: Options) -> "Span":
        """One op: its node, and its new state if it is a recurrence."""
        return Span(tuple(nodes), tuple(nodes), options)

    @property
    def node(self) -> Tensor:
        """The op of an unfused span."""
        return self.nodes[0]

    @property
    def ops(self) -> list[str]:
        return [node.op.name for node in self.nodes if node.kind is not Kind.NEW_STATE]

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        """The tensors whose buffers it reads. Its nodes see them through views."""
        inside = set(self.nodes)
        bases = (source.base for node in self.nodes for source in node.inputs)
        return tuple(dict.fromkeys(base for base in bases if base not in inside))

    @property
    def arguments(self) -> tuple[Tensor, ...]:
        """A template's operands, or an unfused op's, in the order written; else the inputs."""
        if self.binding:
            return tuple(self.binding.operands.values())
        return self.node.inputs if len(self.ops) == 1 else self.inputs

    def nodes_of(self, *kinds: Kind) -> list[Tensor]:
        return [node for node in self.nodes if node.kind in kinds]

    @cached_property
    def has_dims(self) -> bool:
        views = (source for node in self.nodes for source in node.inputs)
        return any(own_sizes((*self.nodes, *self.inputs, *views)))

    def at(self, sizes: Sizes) -> "Span":
        """The span with fixed shapes. Its inputs and outputs stand in for these, in order."""
        if not self.has_dims:
            return self
        done = {x: alone(x, sizes) for x in self.inputs}

        def viewed(x: Tensor) -> Tensor:
            if x not in done:  # a view is one object, as an operand and as a node's input
                done[x] = with_sizes(x, [done[x.base]], sizes)
            return done[x]

        for node in self.nodes:
            done[node] = with_sizes(node, list(map(viewed, node.inputs)), sizes)
        binding = self.binding and replace(
            self.binding, operands={name: viewed(x) for name, x in self.binding.operands.items()}
        )
        nodes, outputs = (tuple(map(done.__getitem__, x)) for x in (self.nodes, self.outputs))
        return Span(nodes, outputs, self.options, binding)

    @cached_property
    def signature(self) -> Hashable:
        """Equal for spans that differ only in which tensors they touch, as repeated layers do."""
        number = {tensor: at for at, tensor in enumerate(self.inputs + self.nodes)}

        def reference(x: Tensor) -> Hashable:
            return number[x] if x.base is x else (number[x.base], x.layout)

        inputs = [
            (x.shape, x.dtype, x.op.name == "CONST", x.kind is Kind.LEAF, repr(x.literal))
            for x in self.inputs
        ]
        nodes = [
            (node.op, node.shape, node.dtype, repr(node.params), *map(reference, node.inputs))
            for node in self.nodes
        ]
        return (*inputs, *nodes, *(number[output] for output in self.outputs))


def extent(node: Tensor) -> int:
    """How many elements a node works through: a reduction's input, or the rows scattered."""
    if node.kind is Kind.SCATTER:
        return node.inputs[1].size
    return math.prod(node.op.rows(node)) if node.kind is Kind.ROW else node.size
