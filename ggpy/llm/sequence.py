"""One stream of tokens through a model."""

import weakref
from collections.abc import Iterable, Mapping
from typing import Literal, Self, overload

import numpy as np

import ggpy as gg
from ggpy.llm.arguments import check_tokens
from ggpy.llm.runner import LARGEST_STEP, Runner
from ggpy.llm.step import Logits, Row


class Sequence:
    """Holds a slot of the model's pools until it is closed or collected."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._length = 0
        with runner.lock:
            self._slot = runner.take_slot()
        self._release = weakref.finalize(self, runner.pools.taken.discard, self._slot)

    def __len__(self) -> int:
        return self._length

    def __bool__(self) -> bool:
        return True  # even before its first token

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        with self._runner.lock:
            self._release()

    @property
    def state(self) -> np.ndarray:
        """A copy of the recurrent states, layer by layer, as one flat array."""
        with self._runner.lock:
            self._check_open()
            return self._runner.pools.read_recurrent(self._slot)

    @state.setter
    def state(self, flat: np.ndarray) -> None:
        with self._runner.lock:
            self._check_open()
            self._runner.pools.write_recurrent(self._slot, np.asarray(flat, np.float32))

    @overload
    def feed(self, tokens: Iterable[int], logits: Literal[True, "all"] = True) -> np.ndarray: ...
    @overload
    def feed(self, tokens: Iterable[int], logits: Literal[False]) -> None: ...
    def feed(self, tokens: Iterable[int], logits: bool | str = True) -> np.ndarray | None:
        """Append tokens. Returns the logits after the last, after each ("all"), or nothing."""
        if logits not in (True, False, "all"):
            raise gg.Error(f'feed: logits must be True, False or "all", got {logits!r}')
        runner = self._runner
        ids = check_tokens(tokens, runner.network.vocabulary)
        if not ids:
            raise gg.Error("feed: expected at least one token, got none")
        with runner.lock:
            self._check_open()
            runner.make_room(self._length, len(ids))
            if logits == "all":
                return self._feed_for_all_logits(ids)
            *early, final = self._split(ids)
            for piece in early:
                self._advance(piece, "none")
            return self._advance(final, "last" if logits else "none")

    def _feed_for_all_logits(self, ids: list[int]) -> np.ndarray:
        result = np.empty((len(ids), self._runner.network.vocabulary), np.float32)
        done = 0
        for piece in self._split(ids):
            padded = self._advance(piece, "all")
            assert padded is not None
            result[done : done + len(piece)] = padded[: len(piece)]
            done += len(piece)
        return result

    def _split(self, ids: list[int]) -> list[list[int]]:
        pieces, done = [], 0
        for size in self._runner.pieces(self._length, len(ids)):
            pieces.append(ids[done : done + size])
            done += size
        return pieces

    def _advance(self, piece: list[int], logits: Logits) -> np.ndarray | None:
        result = self._runner.run([Row(self._slot, self._length, piece)], logits)
        self._length += len(piece)
        return None if result is None else result[0]

    def _check_open(self) -> None:
        if not self._release.alive:
            raise gg.Error("the sequence is closed")


def step_together(runner: Runner, tokens: Mapping[Sequence, int]) -> dict[Sequence, np.ndarray]:
    """Append one token to each sequence. Nothing moves unless all of them can."""
    if not isinstance(tokens, Mapping):
        raise gg.Error(f"step: expected {{sequence: token}}, got a {type(tokens).__name__}")
    sequences = list(tokens)
    ids = check_tokens(list(tokens.values()), runner.network.vocabulary)
    result: dict[Sequence, np.ndarray] = {}
    with runner.lock:
        for sequence in sequences:
            if not isinstance(sequence, Sequence) or sequence._runner is not runner:
                raise gg.Error(f"step: {sequence!r} is not a sequence of this model")
            sequence._check_open()
            runner.check_room(sequence._length, 1)
        for start in range(0, len(ids), LARGEST_STEP):
            group = sequences[start : start + LARGEST_STEP]
            rows = [
                Row(each._slot, each._length, [token]) for each, token in zip(group, ids[start:])
            ]
            logits = runner.run(rows, "last")
            assert logits is not None
            for sequence in group:
                sequence._length += 1
            result.update(zip(group, logits))
    return result
