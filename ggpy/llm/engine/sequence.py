"""`Sequence`, the public handle on one stream of tokens through a model."""

import math
import os
from collections.abc import Callable, Iterable
from typing import Literal, Self, overload

import numpy as np

import ggpy as gg
from ggpy.llm.arguments import check_integer, check_tokens
from ggpy.llm.cache.overflow import CacheOverflowError
from ggpy.llm.checkpoint.identity import Identity
from ggpy.llm.engine import feeding, saving
from ggpy.llm.engine.history import History
from ggpy.llm.engine.sequence_data import InUse, SequenceData
from ggpy.llm.engine.step import Logits
from ggpy.system.interrupts import Uninterrupted


class Sequence:
    """Holds a slot and pages of the model's pools until it is closed or collected."""

    def __init__(self, data: SequenceData, identity: Callable[[], Identity]) -> None:
        self._runner = data.runner
        self._identity = identity
        self._data = data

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
            return self._runner.cache.read_states(self._data.slot)

    @state.setter
    def state(self, flat: np.ndarray) -> None:
        try:
            flat = np.asarray(flat, np.float32)
        except (TypeError, ValueError) as error:
            raise gg.ShapeError(f"state: expected an array of numbers: {error}") from None
        data = self._data
        with self._runner.lock, InUse(data), Uninterrupted():
            self._runner.cache.write_states(data.slot, flat)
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
        if data.pending and data.is_pending(ids) and (logits != "all" or len(ids) == 1):
            row = data.take_pending()
            return row[None] if logits == "all" else row if logits else None
        wanted: Logits = "all" if logits == "all" else "last"
        if not logits:
            wanted = "probe" if runner.can_overflow else "none"
        start, rows = feeding.feed(data, ids, wanted)
        if rows is None:
            return None
        if runner.can_overflow and math.isnan(rows.item(-1)):
            data.undo(start, len(ids))
            raise CacheOverflowError([self])
        return rows if logits == "all" else rows[0] if logits else None

    def fork(self) -> "Sequence":
        """An independent copy, with the same history."""
        return Sequence(self._data.fork(), self._identity)

    def rollback(self, count: int) -> None:
        """Take back the last `count` tokens, which must lie within the history."""
        self._data.rollback(check_integer("rollback", count, least=0))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the sequence and its history to a file, for `Model.restore`."""
        saved = saving.capture(self._data)
        saving.write(path, self._identity(), saved)
