"""The Tensor: an immutable value, and the node of the graph that computes it."""

import math
import operator
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeAlias, TypeVar, Union, cast

import numpy as np

from ggpy.errors import ShapeError
from ggpy.graph import dtypes
from ggpy.graph.dims import upper
from ggpy.graph.layout import MOST_AXES, MOST_VALUES, Layout, Shape, as_axis, as_shape, too_large
from ggpy.graph.op import OPS, AnyOp, Kind, structural

INPUT = structural("INPUT", Kind.LEAF)
VIEW = structural("VIEW", Kind.VIEW)
BOOLEAN = structural("BOOLEAN", Kind.VIEW)

OPERATORS: ChainMap[str, Any] = ChainMap({}, cast(dict[str, Any], OPS))
"""What a tensor's operators and methods call, by name: the ops, and each function `for_methods`."""

Operand: TypeAlias = Union["Tensor", float, np.ndarray]
_Operator: TypeAlias = Callable[["Tensor", Operand], "Tensor"]
Axes: TypeAlias = int | tuple[int, ...] | None
"""One axis, several, or None for all."""
_Function = TypeVar("_Function", bound=Callable[..., Any])
_BASIC_INDICES = {int, slice, type(None), type(...)}


def for_methods(function: _Function) -> _Function:
    OPERATORS[function.__name__] = function
    return function


def _unary(name: str) -> Callable[["Tensor"], "Tensor"]:
    return lambda x: OPERATORS[name](x)


def _reduction(name: str) -> Callable[..., "Tensor"]:
    def method(self: "Tensor", axis: Axes = None, *, keepdims: bool = False) -> "Tensor":
        return OPERATORS[name](self, axis, keepdims=keepdims)

    method.__qualname__ = f"Tensor.{name.lower().removesuffix('_or_nan')}"
    return method


def _operators(name: str) -> tuple[_Operator, _Operator]:
    """The methods of a binary operator, for a tensor on its left and on its right."""
    return lambda a, b: OPERATORS[name](a, b), lambda b, a: OPERATORS[name](a, b)


class Tensor:
    """A value with a `shape` and a `dtype`: `op` applied to `inputs` with `params`."""

    __slots__ = ("__weakref__", "dtype", "inputs", "kind", "name", "op", "params", "shape", "size")
    __array_ufunc__ = None  # so that `array * tensor` comes to __rmul__

    def __init__(
        self, op: AnyOp, shape: Shape, dtype: str, /, *inputs: "Tensor", **params: Any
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
        dtype = dtypes.BOOL if self.op is INPUT and self.boolean else self.dtype
        return f"<{self.op.name}{name} {self.shape} {dtype}>"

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

    @property
    def boolean(self) -> bool:
        """Whether this is a leaf that holds booleans as ones and zeros."""
        return self.op is INPUT and "boolean" in self.params

    def with_inputs(self, inputs: tuple["Tensor", ...]) -> "Tensor":
        if are_same(inputs, self.inputs):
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
        if _BASIC_INDICES.issuperset(map(type, index if type(index) is tuple else (index,))):
            return self.viewed(self.layout.indexed(index))
        return OPERATORS["indexed"](self, index)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise ShapeError(f"{self!r} is immutable; gg.set, gg.set_rows and gg.where give a new one")

    def __len__(self) -> int:
        if not self.shape:
            raise ShapeError("a tensor of shape () has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        if not self.shape:
            raise ShapeError("a tensor of shape () has no rows to iterate over")
        return (self[at] for at in range(self.shape[0]))

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ShapeError(f"{self!r} is a node of a graph, not an array; gg.compile computes it")

    def __bool__(self) -> NoReturn:
        raise ShapeError(
            f"{self!r} has no truth value until a plan runs. Choose values with gg.where, and "
            "combine conditions with & | ~. To tell tensors apart use `is`, a set or a dict: "
            "==, and so `in` on a list, compares their values"
        )

    def __eq__(self, other: Any) -> "Tensor":  # type: ignore[override]
        return OPERATORS["is_equal"](self, other)

    def __ne__(self, other: Any) -> "Tensor":  # type: ignore[override]
        return OPERATORS["is_unequal"](self, other)

    __hash__ = object.__hash__  # no two live tensors share one, so sets and dicts never call ==

    __lt__, __gt__ = _operators("is_less")
    __le__, __ge__ = _operators("is_at_most")
    __add__, __radd__ = _operators("ADD")
    __sub__, __rsub__ = _operators("SUB")
    __mul__, __rmul__ = _operators("MUL")
    __truediv__, __rtruediv__ = _operators("DIV")
    __floordiv__, __rfloordiv__ = _operators("floor_divide")
    __mod__, __rmod__ = _operators("remainder")
    __divmod__, __rdivmod__ = _operators("quotient_and_remainder")
    __pow__, __rpow__ = _operators("POW")
    __matmul__, __rmatmul__ = _operators("@")
    __and__, __rand__ = _operators("bitwise_and")
    __or__, __ror__ = _operators("bitwise_or")
    __xor__, __rxor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__ = _operators("left_shift")
    __rshift__, __rrshift__ = _operators("right_shift")
    __neg__, __abs__, __invert__ = _unary("NEG"), _unary("ABS"), _unary("invert")

    def __pos__(self) -> "Tensor":
        return self

    # NumPy's methods, with NumPy's defaults.

    sum, mean, prod = _reduction("SUM"), _reduction("MEAN"), _reduction("prod")
    max, min = _reduction("max"), _reduction("min")
    any, all = _reduction("any"), _reduction("all")
    argmax, argmin = _reduction("argmax_or_nan"), _reduction("argmin")

    def round(self, decimals: int = 0) -> "Tensor":
        return OPERATORS["rounded"](self, decimals)

    def var(self, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> "Tensor":
        return OPERATORS["var"](self, axis, ddof=ddof, keepdims=keepdims)

    def std(self, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> "Tensor":
        return OPERATORS["std"](self, axis, ddof=ddof, keepdims=keepdims)

    def cumsum(self, axis: int | None = None) -> "Tensor":
        return OPERATORS["CUMSUM"](self, axis)

    def cumprod(self, axis: int | None = None) -> "Tensor":
        return OPERATORS["cumprod"](self, axis)

    def argsort(self, axis: int | None = -1) -> "Tensor":
        return OPERATORS["ARGSORT"](self, axis=axis)

    def take(self, ids: Any, axis: int | None = None) -> "Tensor":
        return OPERATORS["take"](self, ids, axis)

    def clip(self, min: Operand | None = None, max: Operand | None = None) -> "Tensor":
        return OPERATORS["clip"](self, min, max)

    def astype(self, dtype: Any) -> "Tensor":
        return self if dtypes.name_of(dtype) == self.dtype else OPERATORS["CPY"](self, dtype)

    def repeat(self, repeats: Any, axis: int | None = None) -> "Tensor":
        return OPERATORS["repeated"](self, repeats, axis)

    def trace(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> "Tensor":
        return self.diagonal(offset, axis1, axis2).sum(-1)

    def flatten(self) -> "Tensor":
        return self.reshape(self.size)

    ravel = flatten

    def squeeze(self, axis: Axes = None) -> "Tensor":
        return OPERATORS["squeeze"](self, axis)

    def swapaxes(self, axis1: int, axis2: int) -> "Tensor":
        order = list(range(self.ndim))
        first, second = (as_axis("swapaxes", axis, self.shape) for axis in (axis1, axis2))
        order[first], order[second] = second, first
        return self.viewed(self.layout.transposed(order))

    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> "Tensor":
        return OPERATORS["diagonal"](self, offset, axis1, axis2)


class Boolean(Tensor):
    """A tensor of bool. It stands for `flags`, which are ones and zeros in f32 or i32.

    Ops and `compile` take the flags out, so no pass and no backend meets this type.
    """

    __slots__ = ("flags",)

    def __init__(self, flags: Tensor) -> None:
        super().__init__(BOOLEAN, flags.shape, dtypes.BOOL, flags)
        self.flags, self.name = flags, flags.name

    def __reduce__(self) -> tuple[Any, ...]:
        return Boolean, (self.flags,)

    @property
    def nbytes(self) -> int:
        return self.size

    @property
    def layout(self) -> Layout:
        return self.flags.layout

    def viewed(self, layout: Layout) -> Tensor:
        return Boolean(self.flags.viewed(layout))


def are_same(a: Sequence[Tensor], b: Sequence[Tensor]) -> bool:
    """Whether these are the same nodes in the same order. `==` would compare their values."""
    return len(a) == len(b) and all(map(operator.is_, a, b))


def stored(x: Tensor) -> Tensor:
    """The tensor as a plan computes it."""
    return x.flags if isinstance(x, Boolean) else x


def input(name: str, shape: Any, dtype: Any = "f32") -> Tensor:
    """A value that the caller passes to the plan under `name`."""
    if not isinstance(name, str) or not name:
        raise ShapeError(f"input: the first argument is its name; got {name!r}")
    who = f"input {name!r}"
    sizes, dtype = as_shape(who, shape), dtypes.name_of(dtype, widened=True)
    if dtype == dtypes.BOOL:
        tensor = Tensor(INPUT, sizes, "i32", boolean=True)
    else:
        tensor = Tensor(INPUT, sizes, dtypes.check_dtype(who, dtype, dtypes.PLAIN))
    tensor.name = name
    return Boolean(tensor) if tensor.boolean else tensor
