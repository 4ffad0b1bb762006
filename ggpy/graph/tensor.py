"""The Tensor: an immutable value, and the node of the graph that computes it."""

import math
from collections import ChainMap
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeAlias, Union, cast

import numpy as np

from ggpy.errors import ShapeError
from ggpy.graph import dtypes
from ggpy.graph.dims import Size, upper
from ggpy.graph.layout import MOST_AXES, MOST_VALUES, Layout, Shape, as_axis, as_shape, too_large
from ggpy.graph.op import OPS, AnyOp, Kind, structural

INPUT = structural("INPUT", Kind.LEAF)
VIEW = structural("VIEW", Kind.VIEW)

OPERATORS: ChainMap[str, Any] = ChainMap({}, cast(dict[str, Any], OPS))
"""What a tensor's operators call, by name. The modules that declare ops fill it."""

Operand: TypeAlias = Union["Tensor", float, np.ndarray]
_Operator: TypeAlias = Callable[["Tensor", Operand], "Tensor"]
_VALUES = (int, float, np.generic, np.ndarray, Size)


def _operators(name: str) -> tuple[_Operator, _Operator]:
    """The methods of a binary operator, for a tensor on its left and on its right."""
    return lambda a, b: OPERATORS[name](a, b), lambda b, a: OPERATORS[name](a, b)


class Tensor:
    """A value with a `shape` and a `dtype`: `op` applied to `inputs` with `params`."""

    __slots__ = ("__weakref__", "dtype", "inputs", "kind", "name", "op", "params", "shape", "size")
    __array_ufunc__ = None  # so that `array * tensor` comes to __rmul__

    def __init__(
        self, op: AnyOp, shape: Shape, dtype: str, *inputs: "Tensor", **params: Any
    ) -> None:
        self.op = op
        self.kind = op.kind
        self.shape = shape
        self.dtype = dtype
        self.inputs = inputs
        self.params = params
        self.size = math.prod(shape)
        self.name: str | None = None
        if upper(self.size) > MOST_VALUES or len(shape) > MOST_AXES:
            raise too_large(op.name.lower(), shape)

    def __repr__(self) -> str:
        name = f" {self.name!r}" if self.name else ""
        return f"<{self.op.name}{name} {self.shape} {self.dtype}>"

    def __copy__(self) -> "Tensor":
        return self  # it is immutable

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        values, nbytes = dtypes.BLOCKS[self.dtype]
        return self.size // values * nbytes

    @property
    def held_bytes(self) -> int:
        """The memory that it takes: `nbytes` with every dim at its bound."""
        return upper(self.nbytes)

    @property
    def operands(self) -> dict[str, "Tensor"]:
        """The inputs by name, for an op with optional ones."""
        return dict(zip(self.params["roles"], self.inputs))

    @property
    def literal(self) -> float | None:
        """The number, if this is a Python scalar: kernels hold it, and no buffer does."""
        return None

    def with_inputs(self, inputs: tuple["Tensor", ...]) -> "Tensor":
        if inputs == self.inputs:
            return self
        return Tensor(self.op, self.shape, self.dtype, *inputs, **self.params)

    # A view is a layout over a base that is not a view, so chains of views never form.

    @property
    def base(self) -> "Tensor":
        """The tensor whose memory this one reads."""
        return self.inputs[0] if self.op is VIEW else self

    @property
    def layout(self) -> Layout:
        return self.params["layout"] if self.op is VIEW else Layout.dense(self.shape)

    @property
    def whole(self) -> bool:
        """Whether this is all of its base, in the same order."""
        return self.op is not VIEW or self.params["whole"]

    def viewed(self, layout: Layout) -> "Tensor":
        base = self.base
        whole = layout.size == base.size and layout.offset == 0 and layout.contiguous
        if whole and layout.shape == base.shape:
            return base
        layout = Layout.dense(layout.shape) if whole else layout
        return Tensor(VIEW, layout.shape, base.dtype, base, layout=layout, whole=whole)

    def reshape(self, *shape: Any) -> "Tensor":
        sizes = as_shape("reshape", shape[0] if len(shape) == 1 else shape, smallest=-1)
        known = math.prod(size for size in sizes if size != -1)
        if sizes.count(-1) == 1 and known and self.size % known == 0:
            sizes = tuple(self.size // known if size == -1 else size for size in sizes)
        if -1 in sizes or math.prod(sizes) != self.size:
            raise ShapeError(f"reshape: the {self.size} values of {self.shape} do not fill {sizes}")
        layout = self.layout.reshaped(sizes)
        return self.viewed(layout) if layout else OPERATORS["CONT"](self).reshape(sizes)

    def transpose(self, *axes: Any) -> "Tensor":
        if len(axes) == 1 and (axes[0] is None or np.iterable(axes[0])):
            axes = () if axes[0] is None else tuple(axes[0])
        order = [as_axis("transpose", axis, self.shape) for axis in axes]
        order = order or list(reversed(range(self.ndim)))
        if sorted(order) != list(range(self.ndim)):
            raise ShapeError(f"transpose: {axes} must name each axis of {self.shape} once")
        return self.viewed(self.layout.transposed(order))

    @property
    def T(self) -> "Tensor":
        return self.transpose()

    @property
    def mT(self) -> "Tensor":
        """With the last two axes swapped."""
        return self.transpose(*range(self.ndim - 2), -1, -2)

    def __getitem__(self, index: Any) -> "Tensor":
        return self.viewed(self.layout.indexed(index))

    def __iter__(self) -> Iterator["Tensor"]:
        if not self.shape:
            raise ShapeError("a tensor of shape () has no rows to iterate over")
        return (self[at] for at in range(self.shape[0]))

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ShapeError(f"{self!r} is a node of a graph, not an array; gg.compile computes it")

    def __bool__(self) -> NoReturn:
        raise ShapeError(f"{self!r} has no truth until a plan runs; use gg.where, or `is None`")

    def __eq__(self, other: object) -> bool:
        """By identity, as tensors are keys. Against values, that would be a silent mistake."""
        if not isinstance(other, Tensor) and isinstance(other, _VALUES):
            raise ShapeError(f"{self!r}: its values are compared by gg.equal, not == or !=")
        return self is other

    __hash__ = object.__hash__

    __add__, __radd__ = _operators("ADD")
    __sub__, __rsub__ = _operators("SUB")
    __mul__, __rmul__ = _operators("MUL")
    __truediv__, __rtruediv__ = _operators("DIV")
    __matmul__, __rmatmul__ = _operators("@")

    def __neg__(self) -> "Tensor":
        return OPERATORS["NEG"](self)


def input(name: str, shape: Any, dtype: str = "f32") -> Tensor:
    """A value that the caller passes to the plan under `name`."""
    if not isinstance(name, str) or not name:
        raise ShapeError(f"input: the first argument is its name; got {name!r}")
    who = f"input {name!r}"
    tensor = Tensor(INPUT, as_shape(who, shape), dtypes.check_dtype(who, dtype, dtypes.PLAIN))
    tensor.name = name
    return tensor
