"""`Sequence`, the public handle on one stream of tokens through a model."""

import itertools
import math
import os
from collections.abc import Callable, Iterable
from typing import Any, Literal, Self, overload

import numpy as np

import ggpy as gg
from ggpy.llm.arguments import check_integer, check_tokens
from ggpy.llm.cache.overflow import CacheOverflowError
from ggpy.llm.checkpoint.identity import Identity
from ggpy.llm.engine import saving
from ggpy.llm.engine.history import History
from ggpy.llm.engine.runner import Runner
from ggpy.llm.engine.sequence_data import InUse, SequenceData
from ggpy.llm.engine.step import Logits
from ggpy.system.interrupts import Uninterrupted


class Sequence:
    """Holds a slot of the model's pools until it is closed or collected."""

    def __init__(self, runner: Runner, identity: Callable[[], Identity], history: int) -> None:
        self._runner = runner
        self._identity = identity
        self._data = SequenceData(runner, history)

    def __len__(self) -> int:
        return self._data.length

    def __bool__(self) -> bool:
        return True  # even before its first token

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __copy__(self) -> "Sequence":
        return self.fork()  # the default would put two sequences in one slot

    def close(self) -> None:
        # It takes no lock: the collector closes a generator's sequence in any thread, at any time.
        self._data.handle, self._data.history = None, History(0)

    @property
    def state(self) -> np.ndarray:
        """A copy of the recurrent states, layer by layer, as one flat array.

        After it is set, the earlier tokens cannot be rolled back.
        """
        with self._runner.lock, InUse(self._data):
            return self._runner.pools.read_recurrent(self._data.slot)

    @state.setter
    def state(self, flat: np.ndarray) -> None:
        try:
            flat = np.asarray(flat, np.float32)
        except (TypeError, ValueError) as error:
            raise gg.ShapeError(f"state: expected an array of numbers: {error}") from None
        data = self._data
        with self._runner.lock, InUse(data), Uninterrupted():
            self._runner.pools.write_recurrent(data.slot, flat)
            data.history = History(data.history.limit, floor=data.length)
            data.began_at_zero = False

    @overload
    def feed(self, tokens: Iterable[int], logits: Literal[True, "all"] = True) -> np.ndarray: ...
    @overload
    def feed(self, tokens: Iterable[int], logits: Literal[False]) -> None: ...
    def feed(self, tokens: Iterable[int], logits: bool | str = True) -> np.ndarray | None:
        """Append tokens. Returns the logits after the last, after each ("all"), or nothing."""
        if logits not in (True, False, "all"):
            raise gg.Error(f'feed: logits must be True, False or "all", got {logits!r}')
        runner, data = self._runner, self._data
        ids = check_tokens(tokens, runner.network.vocabulary)
        if not ids:
            raise gg.Error("feed: expected at least one token, got none")
        if data.pending and len(ids) == 1 and data.is_pending(ids[0]):
            row = data.take_pending()
            return row[None] if logits == "all" else row if logits else None
        with runner.lock, InUse(data):
            wanted: Logits = "all" if logits == "all" else "last"
            if not logits:
                wanted = "probe" if runner.can_overflow else "none"
            start, joined = data.length, None
            if len(ids) == 1 and wanted != "all":  # decode, where every microsecond counts
                runner.check_room(data.length, 1)
                runner.reserve_length(data.length + 1)
                results = [data.advance(runner.step(1, 1, wanted), ids)]
            else:
                chunks = runner.prefill_chunks(data.length, ids, wanted)
                if wanted == "all" and chunks[0].step.shape[1] != len(ids):
                    # Allocated before any step, so that running out of memory changes nothing.
                    joined = np.empty((len(ids), runner.network.vocabulary), np.float32)
                if data.takes_snapshots and len(chunks) > 1:
                    data.history.before_steps(runner, len(chunks))
                results = [data.advance(*chunk) for chunk in chunks]
        if joined is not None:
            rows = self._join(joined, results, [len(chunk.tokens) for chunk in chunks])
        elif (padded := runner.wait(results[-1])) is not None:
            rows = padded[0]
        else:
            return None
        if runner.can_overflow and math.isnan(rows.item(-1)):
            data.undo(start, len(ids))
            raise CacheOverflowError([self])
        return rows if logits else None

    def fork(self) -> "Sequence":
        """An independent copy, with the same history."""
        data = self._data
        with self._runner.lock, InUse(data) as (history,):
            twin = Sequence(self._runner, self._identity, history.limit)
            self._runner.slot_ops.fork(data.slot, twin._data.slot, data.length)
            twin._data.length, twin._data.history = data.length, history.copy()
            twin._data.began_at_zero = data.began_at_zero
            return twin

    def rollback(self, count: int) -> None:
        """Take back the last `count` tokens, which must lie within the history."""
        self._data.rollback(check_integer("rollback", count, least=0))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the sequence and its history to a file, for `Model.restore`."""
        saved = saving.capture(self._data)
        saving.write(path, self._identity(), saved)

    def _join(self, joined: np.ndarray, results: list[Any], sizes: list[int]) -> np.ndarray:
        """Each result is dropped as it is copied, so that the logits are never held twice."""
        for size, end in zip(sizes, itertools.accumulate(sizes)):
            padded = self._runner.wait(results.pop(0))
            assert padded is not None
            joined[end - size : end] = padded[0, :size]
        return joined
