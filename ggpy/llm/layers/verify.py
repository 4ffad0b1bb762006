"""`VerifyBatch`: a step that verifies drafts, and the graph that commits the accepted ones.

The step leaves the recurrent pools as they are, and saves what each token would feed them. The
commit runs the recurrences again on the accepted tokens, with no matmul.
"""

from collections.abc import Callable, Sequence

import numpy as np

import ggpy as gg
from ggpy import Tensor
from ggpy.graph.const import Const
from ggpy.graph.dims import is_fixed
from ggpy.graph.op import Kind
from ggpy.graph.walk import topological
from ggpy.llm.cache.pools import Pool, States
from ggpy.llm.layers.batch import Batch, BatchShape

KEPT_ROWS = ("kept_rows", "stored_rows")


class SavedInputs(list[gg.State]):
    """States with a row for each token of a step, in the order of their use."""

    def __init__(self, rows: int) -> None:
        self.rows = rows


class VerifyBatch(Batch):
    """A ragged step with logits for all its tokens.

    `commit` is a batch of the accepted tokens. Its inputs `KEPT_ROWS` have their rows in this one.
    """

    def __init__(self, states: States, shape: BatchShape, saved: SavedInputs) -> None:
        super().__init__(states, shape)
        self.commit = Batch(states, shape)
        if shape.sequences == 1:  # its kernels are simpler
            self._offsets = self.commit._offsets = None
        self._count = self.tokens.shape[1]
        self._rows = self._input("token_rows", self._count)
        self._places = self._input("sequence_places", shape.sequences)
        self._kept_rows = {x: gg.input(x, (self._count,), "i32") for x in KEPT_ROWS}
        self._saved = saved
        self._saved_in: dict[Tensor, gg.State] = {}
        self._replayed: dict[Tensor, Tensor] = {}  # the commit's copies, since the last recurrence
        self._seen: set[Tensor] = set()

    def logit_rows(self, x: Tensor) -> Tensor:
        return x.reshape(-1, x.shape[-1])

    def previous(self, pool: Pool, x: Tensor) -> Tensor:
        self.commit.previous(pool, self._kept(pool, x))
        return self._without_update(pool, super().previous(pool, x))

    def convolve(self, pool: Pool, x: Tensor, taps: Tensor) -> Tensor:
        out = self._without_update(pool, super().convolve(pool, x, taps))
        again = self.commit.convolve(pool, self._kept(pool, x), taps)
        if not is_fixed(self._count):  # or else the graph may differ with its size
            self._replayed[out] = again
        # The new state gathers its own rows, as a gather with two readers would not be fused.
        del self.commit.updates[self.states[pool][0]]
        self.commit.convolve(pool, self._kept(pool, x, "stored_rows"), taps)
        return out

    def recur(
        self, pool: Pool, op: Callable[..., tuple[Tensor, Tensor]], *inputs: Tensor
    ) -> Tensor:
        if self._replayed:
            self._replay(pool, [x for x in inputs if isinstance(x, Tensor)])
        self.commit.recur(pool, op, *(self._kept(pool, x) for x in inputs))
        self._replayed.clear()
        state = self.states[pool][0]
        own = gg.get_rows(state.reshape(state.shape[0], -1), self._slots).reshape(-1, *pool.shape)
        return op(*inputs, own, slots=self._places, offsets=self._offsets)[0]

    def _without_update(self, pool: Pool, out: Tensor) -> Tensor:
        del self.updates[self.states[pool][0]]
        return out

    def _replay(self, pool: Pool, inputs: Sequence[Tensor]) -> None:
        """Copy the ops between the convolutions and a recurrence to the commit.

        Those are fused into the recurrence's kernel, and saving their results would undo that.
        """
        nodes = topological(inputs, self._seen)
        self._seen.update(nodes)
        for node in nodes:
            is_cheap = node.kind in (Kind.ELEMENTWISE, Kind.ROW)
            if not is_cheap or not any(x.base in self._replayed for x in node.inputs):
                continue
            if all(isinstance(x.base, Const) or self._by_token(x.base) for x in node.inputs):
                kept = (
                    x if isinstance(x.base, Const) else self._kept(pool, x) for x in node.inputs
                )
                self._replayed[node] = node.with_inputs(tuple(kept))

    def _by_token(self, x: Tensor) -> bool:
        return x.shape[:2] == (1, self._count) or x.shape[:1] == (self._count,)

    def _kept(self, pool: Pool, x: Tensor, rows: str = "kept_rows") -> Tensor:
        """`x` in the commit. Several views of one tensor share its saved rows."""
        if not isinstance(x, Tensor):
            return x
        if x.base in self._replayed:
            return self._replayed[x.base].viewed(x.layout)
        if not is_fixed(self._count) and self._by_token(x.base):
            return self._loaded(pool, x.base, rows).viewed(x.layout)
        has_tokens = x.ndim > 2 and x.shape[:2] == self.tokens.shape
        return self._loaded(pool, x, rows) if has_tokens else x

    def _loaded(self, pool: Pool, x: Tensor, rows: str) -> Tensor:
        if x not in self._saved_in:
            values, place = x.reshape(self._count, -1), len(self._saved_in)
            if place == len(self._saved):  # it has the pool's name, so that a pin holds both
                zeros = np.broadcast_to(np.float32(0), (self._saved.rows, values.shape[1]))
                self._saved.append(gg.state(zeros, name=pool.name))
            state = self._saved_in[x] = self._saved[place]
            self.updates[state] = gg.set_rows(state, values, self._rows)
        return gg.get_rows(self._saved_in[x], self._kept_rows[rows]).reshape(x.shape)
