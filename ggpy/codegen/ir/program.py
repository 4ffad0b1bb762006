"""The span program: what a backend's kernel templates are filled with.

A program is a pure value. It names no tensor, and holds no size but the width of its rows: the
others arrive at run time. Repeated layers, and prompts of any length, therefore share a kernel.

A `RowProgram` is a list of values, computed for every `row` below `sizes[ROWS]` and every `col`
below its width. Each value has a type: "f32", "i32", "bool", or "index" (an integer that is wide
enough for any offset). Its `op` is one of these:

    row, col                      where we are
    size                          `sizes[data]`
    const                         `data`
    scalar                        the f32 or i32 whose bits are in `sizes[data]`
    load                          element `args[0] + data.stride * col` of `data.buffer`, as f32 or
                                  i32 whatever its format
    add sub mul neg               for numbers of one type; i32 wraps
    div                           f32, or indices that are not negative
    mod min max                   indices
    less equal where              `where(condition, a, b)`; both sides are always safe to compute
    abs floor sqrt exp log tanh sin cos
    fmod                          C's, of f32: exact, with the sign of `args[0]`
    to_f32 to_i32 to_index        `to_i32` truncates, saturates, and gives 0 for NaN
    round_f16 round_bf16          to the nearest value of that type, as f32
    sum largest                   of `args[0]` over the row; `largest` skips NaN
    dot                           see `Dot`
    recur                         see `Recur`
"""

import enum
import hashlib
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ggpy.rounding import power_above
from ggpy.system.forks import cached_property

ROWS = 0
"""The number of the size that counts rows."""
PERIOD = 1
"""The number of the size that counts a matmul's rows per weight matrix, or a sequence's tokens."""

LONGEST_SUM = 2048
REDUCTIONS = ("sum", "largest")


class Form(enum.Enum):
    ROWS = "row program"
    MATMUL = "matmul program"
    RECURRENCE = "recurrence program"


class Parameter(NamedTuple):
    """A buffer that the kernel is given."""

    dtype: str
    constant: bool
    written: bool
    settled: bool  # no earlier span writes it, so it may be prefetched


class Access(NamedTuple):
    """How a buffer is addressed from an offset, in elements. With a wide offset, `stride` is 0."""

    buffer: int
    stride: int
    alignment: int  # the offset is a multiple of this: a power of two, 8 at most
    across: int | None = None  # 0 or 1, if the offset grows by that from row to row of a run


class Runs(NamedTuple):
    """Over a transpose, rows come in runs whose values are neighbours in memory."""

    size: int  # the number of the size that has their length
    alike: bool  # whether the rows of a run differ in nothing but their offsets


class Dot(NamedTuple):
    """A matmul's result at (row, col): `sum(weights[args[0] + col * stride + k] * x[k])`.

    In a matmul program, `x` is result `operand[1]` of prologue `operand[0]` in the same row, and
    `args[0]` changes only every `sizes[PERIOD]` rows. In a recurrence program, `x` is the f32
    values from offset `args[1]` of `vector`. With a `panel`, the weights are a whole matrix stored
    as `[columns / panel][k][panel]`, and much of `x` is zero.
    """

    weights: Access
    k: int  # K, the length of the sum
    operand: tuple[int, int] | None = None
    vector: Access | None = None
    panel: int = 0


class Recur(NamedTuple):
    """A recurrence's output. Rows count (sequence, token, head), with `sizes[PERIOD]` tokens.

    `args` are the offset of the head's square state `S` in buffer `state`, the sequence's length
    (neither depends on the token), and the vectors `r, w, k, v`, with `a, b` too if `delta`. Every
    recurrence is this one rule, applied in place to each token in turn:

        S[i][j] = S[i][j] * w[j] + v[i] * k[j] + (S[i] . a) * b[j]     out[i] = S[i] . r

    A token past the length changes nothing, and its output is 0.

    A ragged batch has the i32 buffer `offsets`, for `sizes[sequences]` sequences. Rows then count
    (token, head), with `sizes[PERIOD]` tokens in all, and the length means nothing. The state's
    offset is to be computed with `sequence * heads + head` as the row.
    """

    state: int
    heads: int
    delta: bool = True
    key_major: bool = False  # the buffer holds S[j][i]
    lagged: bool = False  # the output reads the state from before the token
    offsets: int | None = None
    sequences: int | None = None


class Value(NamedTuple):
    op: str
    type: str
    args: tuple[int, ...] = ()  # earlier values, by their place in the list
    data: Any = None
    wide: bool = False  # whether it varies along the row


class Store(NamedTuple):
    """Write a value at `offset + access.stride * col`, or once at `offset` if `per_row`."""

    access: Access
    offset: int
    value: int
    per_row: bool = False


class Stage(NamedTuple):
    """One pass over a row: compute `uniform` once, then `wide` at each column, and accumulate that
    into `reductions`. Later stages keep the uniform values, and recompute wide ones."""

    uniform: list[int]
    wide: list[int]
    reductions: list[int]


@dataclass(frozen=True)
class RowProgram:
    """Only in a row program can the width depend on a dim. `width` is then its bound."""

    width: int
    values: tuple[Value, ...]
    stores: tuple[Store, ...]
    results: tuple[int, ...] = ()  # the f32 values that a prologue hands to its matmuls
    columns: int | None = None  # the size that has the width, if that depends on a dim
    runs: Runs | None = None

    @cached_property
    def key(self) -> str:
        """A digest that is the same in every process."""
        return hashlib.sha256(repr(self).encode()).hexdigest()

    def find(self, *ops: str) -> list[int]:
        return [at for at, value in enumerate(self.values) if value.op in ops]

    @property
    def transposed(self) -> list[int]:
        """The loads that are contiguous across the rows of a run, and not along a row."""
        loads = {at: self.values[at] for at in self.find("load")} if self.runs else {}
        return [at for at, x in loads.items() if x.wide and x.data.across and x.data.stride != 1]

    def is_columnwise(self, targets: Collection[int] | None = None) -> bool:
        """Whether these values, or by default the stores, move only across the rows of a run."""
        needed = self.needed(self.stored if targets is None else targets)
        accesses = [self.values[at].data for at in needed if self.values[at].op == "load"]
        if targets is None and not all(x.per_row and x.access.across for x in self.stores):
            return False
        return bool(self.transposed) and all(x.across is not None for x in accesses)

    @property
    def stored(self) -> list[int]:
        """The values that its stores need."""
        return [at for store in self.stores for at in (store.offset, store.value)]

    def needed(self, targets: Iterable[int], given: Collection[int] = ()) -> list[int]:
        """The targets and all that they are computed from, in order, short of the given values."""
        live = set(targets)
        for at in reversed(range(len(self.values))):
            if at in live and at not in given:
                live.update(self.values[at].args)
        return sorted(live.difference(given))

    def stages(self, targets: Collection[int], given: Collection[int] = ()) -> list[Stage]:
        """The passes that compute the targets. The last one has the targets and no reductions."""
        needed = self.needed(targets, given)
        level = dict.fromkeys(given, 0)
        for at in needed:
            value = self.values[at]
            level[at] = max((level[arg] for arg in value.args), default=0)
            level[at] += value.op in REDUCTIONS
        uniform = [at for at in needed if not self.values[at].wide]
        stages = []
        for number in range(max(level.values(), default=0) + 1):
            reduced = [at for at in uniform if self.values[at].op in REDUCTIONS]
            reductions = [at for at in reduced if level[at] == number + 1]
            wanted = [self.values[at].args[0] for at in reductions] or targets
            ready = [at for at in uniform if level[at] == number and at not in reduced]
            stages.append(Stage(ready, self.needed(wanted, {*given, *uniform}), reductions))
        return stages


@dataclass(frozen=True, eq=False)
class Program:
    """A row program has one part. So has a recurrence program, with one `recur` value in it.

    A matmul program has a part for each group of matmuls whose results meet: its `dot` values, the
    elementwise ops after them, and no reduction. It has a prologue for each width of input, which
    may have stores of its own. Parts are independent of each other, and so are prologues.
    """

    form: Form
    parameters: tuple[Parameter, ...]
    parts: tuple[RowProgram, ...]
    prologues: tuple[RowProgram, ...]
    sizes: int  # how many the kernel is given
    large: bool  # whether 32 bits are too few for some offset

    @cached_property
    def key(self) -> str:
        """A digest that is the same in every process."""
        return hashlib.sha256(repr(self).encode()).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self.key == other.key  # 0.0 is not -0.0 here

    def __hash__(self) -> int:
        return hash(self.key)


def sum_period(iterations: int, terms: int = 1) -> int:
    """How many iterations of `terms` terms go into each partial sum, or 0 for a single sum.

    One f32 total over millions of similar terms would be off by several percent.
    """
    return power_above(math.isqrt(iterations // terms)) if iterations * terms > LONGEST_SUM else 0
