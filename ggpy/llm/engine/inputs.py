"""What one step feeds, and the arrays that `Batch`'s inputs take from it."""

import itertools
from typing import NamedTuple

import numpy as np

from ggpy.llm.cache.pools import PAGE_SIZE, PAGES, WINDOW_PAGES
from ggpy.llm.engine.chunks import MOST_LOGIT_ROWS
from ggpy.llm.layers.batch import CACHE_ROWS
from ggpy.llm.layers.verify import KEPT_ROWS

Arrays = dict[str, np.ndarray]
_PLACES = np.arange(MOST_LOGIT_ROWS, dtype=np.int32)


class StepInputs(NamedTuple):
    tokens: list[int]  # one sequence's after another's
    slots: list[int]
    starts: list[int]  # the position of each sequence's first token
    counts: list[int]
    finished: int  # so many of the first sequences get their last logits
    pages: np.ndarray | None  # each sequence's page table
    rows: list[int] | None = None  # the tokens that get logits instead
    window_pages: np.ndarray | None = None  # the page tables of the caches with a window
    is_long: list[bool] | None = None  # of each sequence, if the network has a `short_context`

    @property
    def logit_rows(self) -> int:
        return self.finished if self.rows is None else len(self.rows)


class OneToken:
    """The arrays of a step with one token. They are made once, as every microsecond counts."""

    def __init__(self) -> None:
        values = np.zeros(5, np.int32)
        self._values = values.data
        tokens, positions, cache_rows, slots, window_rows = values.reshape(5, 1, 1)
        self._arrays = {"tokens": tokens, "positions": positions, "cache_rows": cache_rows}
        self._arrays |= {"slots": slots[0], "window_rows": window_rows, "logit_places": _PLACES[:1]}

    def __call__(self, step: StepInputs) -> Arrays:
        values, position = self._values, step.starts[0]
        values[0], values[1], values[3] = step.tokens[0], position, step.slots[0]
        if step.pages is not None:
            values[2] = step.pages.item(position // PAGE_SIZE) * PAGE_SIZE + position % PAGE_SIZE
            self._arrays["pages"] = step.pages
        if (pages := step.window_pages) is not None:
            values[4] = pages.item(position // PAGE_SIZE) * PAGE_SIZE + position % PAGE_SIZE
            self._arrays["window_pages"] = pages
        return self._arrays


def decode_arrays(step: StepInputs) -> Arrays:
    tokens, positions, slots = np.array([step.tokens, step.starts, step.slots], np.int32)
    arrays = {"tokens": tokens[:, None], "positions": positions[:, None], "slots": slots}
    arrays["logit_places"] = _PLACES[: len(slots)]
    return arrays | _cache_arrays(step, np.arange(len(slots))[:, None], arrays["positions"])


def ragged_arrays(step: StepInputs) -> Arrays:
    slots, starts, counts = np.array([step.slots, step.starts, step.counts], np.int32)
    offsets = np.cumsum([0, *step.counts], dtype=np.int32)
    rows = np.arange(offsets[-1], dtype=np.int32)[None]
    owners = np.repeat(np.arange(len(slots)), counts)[None]
    places, last_rows = rows - offsets[owners], offsets[1:] - 1
    arrays = {
        "tokens": np.array([step.tokens], np.int32),
        "positions": starts[owners] + places,
        "slots": slots,
        "offsets": offsets,
        "last_rows": last_rows,
        "logit_rows": last_rows[: step.finished] if step.rows is None else rows[0, step.rows],
        "logit_places": _PLACES[: step.logit_rows],
        "token_slots": slots[owners],
        "previous_rows": np.maximum(rows - 1, 0),
        "is_first": (places == 0).astype(np.float32)[..., None],
    }
    return arrays | _cache_arrays(step, owners, arrays["positions"])


def verify_arrays(step: StepInputs) -> Arrays:
    places = {"token_rows": _PLACES[: len(step.tokens)]}
    return ragged_arrays(step) | places | {"sequence_places": _PLACES[: len(step.slots)]}


def commit_arrays(slots: list[int], counts: list[int], kept: list[int]) -> Arrays:
    """For the first `kept` of each sequence's tokens, of which a verify step had `counts`."""
    starts = itertools.accumulate(counts, initial=0)
    rows = [row for start, count in zip(starts, kept) for row in range(start, start + count)]
    offsets = np.array([0, *itertools.accumulate(kept)], np.int32)
    return {
        **dict.fromkeys(KEPT_ROWS, np.array(rows, np.int32)),
        "slots": np.array(slots, np.int32),
        "offsets": offsets,
        "last_rows": offsets[1:] - 1,
    }


def _cache_arrays(step: StepInputs, sequences: np.ndarray, positions: np.ndarray) -> Arrays:
    arrays = {}
    for unit, pages in ((PAGES, step.pages), (WINDOW_PAGES, step.window_pages)):
        if pages is not None:
            rows = pages[sequences, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
            arrays[unit], arrays[CACHE_ROWS[unit]] = pages, rows
    return arrays
