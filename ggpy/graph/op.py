"""What an op declares: everything that the scheduler and the backends know about it."""

import enum
import functools
import importlib
import math
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

from ggpy.errors import Error

Node = Any
"""A `Tensor`. Tensors are built from ops, so this module comes before theirs."""

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Kind(enum.Enum):
    LEAF = "leaf"
    VIEW = "view"
    ELEMENTWISE = "elementwise"
    ROW = "row"  # each row of the result needs the whole row of the input
    GATHER = "gather"  # each element of the result needs a few elements, from anywhere
    SCATTER = "scatter"
    MATMUL = "matmul"
    RECURRENCE = "recurrence"
    NEW_STATE = "new state"  # a recurrence's second result; always runs with it
    OTHER = "other"


class Limit(NamedTuple):
    """Values that must be integers from `start` to below `stop`, or the call is refused.

    Most are indices, which kernels also clamp, to stay in bounds.
    """

    what: str
    values: Node
    stop: int
    distinct: bool = False  # along the last `axes` axes
    axes: int = 1
    start: int = 0
    fault: str | None = None  # the message if they are not indices, with {} for the value
    rising: bool = False  # they go from `start` to `stop - 1`, and never fall
    assumed: bool = False  # by a fast form: a call that fails it runs again, with exact precision


def _last_axis(node: Node) -> tuple[int, int]:
    shape = node.inputs[0].shape
    return math.prod(shape[:-1]), shape[-1]


Decomposition = Callable[[Node], Node | tuple[Node, Node] | None]


Declared = TypeVar("Declared", bound=Decomposition)


class Work(NamedTuple):
    """The total cost of several spans."""

    launches: int
    nbytes: float
    flops: float
    matmul_flops: float


class Alternative(NamedTuple):
    """A decomposition that may be quicker than a kernel. `work` prices it without building it."""

    build: Decomposition
    work: Callable[[Node], Work]


@dataclass(eq=False, repr=False)
class Op(Generic[Arguments, Result]):
    """Calling an op calls the decorated function, which checks shapes and builds the node."""

    build: Callable[Arguments, Result]
    kind: Kind
    _: KW_ONLY
    name: str = ""  # by default the function's, in capitals
    expression: Callable[..., Any] | None = None
    """An elementwise op's formula, `(m, *values, **params)`, where `m` is NumPy or a tracer."""
    commutative: bool = False
    flops: float | Callable[[Node], float] = 1  # for one element, or a function of the whole node
    limits: Callable[[Node], Iterable[Limit]] = lambda node: ()
    rows: Callable[[Node], tuple[int, int]] = _last_axis  # the count and width of a ROW op's rows
    bound: Callable[[Node], int | None] = lambda node: None
    """For an op that gives indices: they are all from 0 to below it."""
    places: Callable[[Node], Iterable[int]] = lambda node: ()
    """How often its windows fit along each axis. A call that leaves one no place is refused."""
    rereads: bool = False
    """Whether it reads each value of its operands many times, so that no span computes them too."""

    def __post_init__(self) -> None:
        functools.update_wrapper(self, self.build)
        self.name = self.name or self.build.__name__.upper()
        self.overwrites = self.kind in (Kind.SCATTER, Kind.NEW_STATE)
        """Whether kernels change their result in place, finding the first input's values in it."""
        self.decompose: Decomposition = lambda node: None
        self.alternative: Alternative | None = None
        if type(self) is Op:
            _BY_NAME.setdefault(self.name, []).append(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """By reference, as ops are compared by identity."""
        return _declared, (self.__module__, self.name, _BY_NAME[self.name].index(self))

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return self.build(*args, **kwargs)

    def __repr__(self) -> str:
        return self.name

    def decomposition(self, function: Declared) -> Declared:
        """Declare the same result in simpler ops. A recurrence returns (out, new_state)."""
        self.decompose = function
        return function


AnyOp = Op[..., Any]

OPS: dict[str, AnyOp] = {}
"""Every op that a backend can declare, by name."""
_BY_NAME: dict[str, list[AnyOp]] = {}  # ggpy's own ops, in the order in which they were made


def is_built_in(name: str) -> bool:
    return name in _BY_NAME


def _declared(module: str, name: str, place: int) -> AnyOp:
    importlib.import_module(module)
    return _BY_NAME[name][place]


def op(kind: Kind, **traits: Any) -> Callable[[Callable[Arguments, Result]], Op[Arguments, Result]]:
    """Declare an op, named after the function. The traits are `Op`'s keywords."""

    def declare(build: Callable[Arguments, Result]) -> Op[Arguments, Result]:
        declared = Op(build, kind, **traits)
        OPS[declared.name] = declared
        return declared

    return declare


def structural(name: str, kind: Kind) -> AnyOp:
    """An op that is part of a graph's structure, and has no kernel."""
    return Op(lambda: None, kind, name=name)


def ops_of(*kinds: Kind | str) -> list[AnyOp]:
    """The ops of these kinds, such as "elementwise", for a backend to declare together."""
    try:
        wanted = [Kind(kind) for kind in kinds]
    except ValueError as error:
        known = ", ".join(dict.fromkeys(declared.kind.value for declared in OPS.values()))
        raise Error(f"ops_of: {error}; the kinds are {known}") from None
    return [declared for declared in OPS.values() if declared.kind in wanted]
