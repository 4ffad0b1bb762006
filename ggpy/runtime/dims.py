"""Finding a call's dims from the shapes of its inputs and states, and checking them."""

from collections.abc import Iterable, Mapping, Sequence

from ggpy.errors import ShapeError
from ggpy.graph.dims import Dim, Size, Sizes, dims_in, lower, sizes_in, slope
from ggpy.graph.layout import Shape
from ggpy.graph.ops.movement import concat
from ggpy.graph.ops.positional import pad
from ggpy.graph.specialise import own_sizes
from ggpy.graph.state import State
from ggpy.graph.tensor import INPUT, VIEW, Tensor


class Dims:
    """The dims of a graph's tensors. `inputs` and `states` are the leaves that give them."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        sized = [x for x in tensors if any(own_sizes([x]))]
        self._sizes = list(dict.fromkeys(own_sizes(sized)))
        self.by_name = _by_name(dims_in(self._sizes))
        self.inputs = list({x.name: x for x in sized if x.op is INPUT}.values())
        self.states = [x for x in sized if isinstance(x, State)]
        self._sources = self._solving_order()
        places = ((size, x) for x in (tensors if sized else ()) for size in x.op.places(x))
        self._may_not_fit = [(size, x) for size, x in places if lower(size) < 1]
        axes = ((size, x) for x in sized for size in sizes_in(x.shape))
        self._may_be_negative = {size: x for size, x in axes if lower(size) < 0}
        self._may_be_empty = {
            (x.size, source.size)
            for x in (tensors if sized else ())
            for source in x.inputs
            if type(source.size) is Size and lower(source.size) <= 0
            if x.op not in (concat, pad, VIEW)
        }

    def _solving_order(self) -> dict[Dim, tuple[Tensor, int]]:
        """For each dim, an axis that gives it once the earlier ones are known."""
        axes = [(x, axis) for x in (*self.inputs, *self.states) for axis in range(x.ndim)]
        sources: dict[Dim, tuple[Tensor, int]] = {}
        for _ in self.by_name:
            for x, axis in axes:
                unknown = dims_in([x.shape[axis]]) - sources.keys()
                if len(unknown) == 1 and slope(x.shape[axis], dim := unknown.pop()):
                    sources[dim] = x, axis
        for dim in self.by_name.values() - sources.keys():
            raise ShapeError(f"compile: no axis of the graph's inputs gives the dim {dim.name!r}")
        return sources

    def of_call(self, shapes: Mapping[Tensor, Shape]) -> Sizes:
        """The sizes, if `inputs` and `states` have these shapes."""
        for x, shape in shapes.items():
            if len(shape) != x.ndim:
                raise _mismatch(x, shape)
        found: dict[str, int] = {}
        for dim, (x, axis) in self._sources.items():
            start = Sizes(found | {dim.name: 0})(x.shape[axis])
            number, rest = divmod(shapes[x][axis] - start, slope(x.shape[axis], dim) or 1)
            if rest:
                raise _mismatch(x, shapes[x])
            _check_bounds(f"{_named(x)} of shape {shapes[x]}", dim, number)
            found[dim.name] = number
        sizes = Sizes(found)
        for x, shape in shapes.items():
            if sizes.within(x.shape) != shape:
                raise self._disagreement(x, shapes, sizes)
        return self._checked(sizes)

    def named(self, given: Mapping[str, int]) -> Sizes:
        """These sizes. Other dims have their states' rows, or else their bounds."""
        for name, number in given.items():
            if name not in self.by_name:
                known = ", ".join(self.by_name) or "none"
                raise ShapeError(f"plan: it has no dim {name!r}; its dims are {known}")
            _check_bounds("plan", self.by_name[name], number)
        usual = {name: dim.high for name, dim in self.by_name.items()}
        usual |= {repr(x.shape[0]): x.rows for x in self.states}
        return self._checked(Sizes(usual | dict(given)))

    def is_degenerate(self, sizes: Sizes) -> bool:
        """Whether the kernels, which serve all other sizes, do not serve these."""
        if any(sizes.dims[name] < dim.low for name, dim in self.by_name.items()):
            return True
        return any(sizes(own) and not sizes(source) for own, source in self._may_be_empty)

    def _checked(self, sizes: Sizes) -> Sizes:
        try:
            for size in self._sizes:
                sizes(size)
            for places, x in self._may_not_fit:
                if sizes(places) < 1:
                    shape = sizes.within(x.inputs[0].shape)
                    raise ShapeError(
                        f"{x.op.name.lower()}: the input {shape} is too small for its window"
                    )
            for size, x in self._may_be_negative.items():
                if sizes(size) < 0:
                    raise ShapeError(f"{x!r} would have an axis of {sizes(size)}")
        except ShapeError as error:
            raise too_small(sizes, error) from None
        return sizes

    def _disagreement(self, x: Tensor, shapes: Mapping[Tensor, Shape], sizes: Sizes) -> ShapeError:
        wrong = [size for size, given in zip(x.shape, shapes[x]) if sizes(size) != given]
        for dim in sorted(dims_in(wrong)):
            first, _ = self._sources[dim]
            return ShapeError(
                f"{_named(x)} and {_named(first)} disagree on the dim {dim.name!r}: {shapes[x]} "
                f"must fit {x.shape}, and {shapes[first]} gave {dim.name} = {sizes.dims[dim.name]}"
            )
        return _mismatch(x, shapes[x])


def too_small(sizes: Sizes, cause: ShapeError) -> ShapeError:
    listed = ", ".join(f"{name} = {number}" for name, number in sizes.dims.items())
    return ShapeError(f"plan: with {listed}, {cause}")


def _by_name(dims: Iterable[Dim]) -> dict[str, Dim]:
    named: dict[str, Dim] = {}
    for dim in sorted(dims):
        if (other := named.setdefault(dim.name, dim)) != dim:
            raise ShapeError(
                f"compile: two dims are named {dim.name!r}: one from {other.low} to {other.high}, "
                f"and one from {dim.low} to {dim.high}"
            )
    return named


def _check_bounds(who: str, dim: Dim, number: int) -> None:
    if not isinstance(number, int) or number > dim.high:
        raise ShapeError(f"{who}: the dim {dim.name!r} is {number!r}, past its bound of {dim.high}")
    if number < (dim.low if dim.low > 1 else 0):
        raise ShapeError(f"{who}: the dim {dim.name!r} is {number}, below its least of {dim.low}")


def _named(x: Tensor) -> str:
    kind = "input" if x.op is INPUT else "state"
    return f"{kind} {x.name!r}" if x.name else "a state"


def _mismatch(x: Tensor, shape: Shape) -> ShapeError:
    return ShapeError(f"{_named(x)}: expected the shape {x.shape}, got {shape}")
