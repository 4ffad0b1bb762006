"""`Model.step`, which appends tokens to each of several sequences in one batch."""

import itertools
import math
from collections.abc import Iterable, Mapping

import numpy as np

import ggpy as gg
from ggpy.llm.arguments import check_count, check_tokens
from ggpy.llm.cache.overflow import CacheOverflowError
from ggpy.llm.engine import feeding
from ggpy.llm.engine.runner import Runner
from ggpy.llm.engine.sequence import Sequence
from ggpy.llm.engine.sequence_data import InUse, Pending

Logits = dict[Sequence, np.ndarray]


def step_batch(runner: Runner, tokens: Mapping[Sequence, int | Iterable[int]]) -> Logits:
    """If one sequence cannot take its tokens, none changes."""
    if not isinstance(tokens, Mapping):
        raise gg.Error(f"step: expected {{sequence: tokens}}, got a {type(tokens).__name__}")
    sequences = list(tokens)
    ids, counts = _flattened(list(tokens.values()), runner.network.vocabulary)
    for sequence in sequences:
        if not isinstance(sequence, Sequence) or sequence._runner is not runner:
            raise gg.Error(f"step: {sequence!r} is not a sequence of this model")
    batch = [sequence._data for sequence in sequences]
    if not batch:
        return {}
    if any(data.pending for data in batch):
        own = dict(zip(sequences, _split(ids, counts)))
        behind = {x: own[x] for x in sequences if not x._data.is_pending(own[x])}
        if len(behind) < len(own):  # the others need no forward pass
            rows = step_batch(runner, behind)
            return {x: rows[x] if x in behind else x._data.take_pending() for x in sequences}
    with runner.lock:
        if runner.short_context:
            feeding.refeed_if_crossing(batch, counts)
        with InUse(*batch):
            starts = [data.length for data in batch]
            steps = feeding.prepare(runner, batch, counts, "last")
            results = feeding.run(runner, batch, steps, ids)
    rows = {}
    for result, (_, chunk) in zip(results, steps):
        if chunk.finished and (logits := runner.wait(result)) is not None:
            rows.update(zip(sequences[chunk.sequences], logits))  # views, copied once
    if runner.can_overflow and (failed := [x for x in sequences if math.isnan(rows[x].item(-1))]):
        with runner.lock:
            for sequence, data, start, fed in zip(sequences, batch, starts, _split(ids, counts)):
                if sequence not in failed and not data.can_undo(start, len(fed)):
                    data.length -= len(fed)
                    data.pending = Pending(fed, rows[sequence].copy())
                elif data.handle:
                    data.undo(start, len(fed))
        raise CacheOverflowError(failed)
    return rows


def _flattened(given: list, vocabulary: int) -> tuple[list[int], list[int]]:
    """All the tokens, and how many each sequence has."""
    if not any(map(_is_list, given)):
        return check_tokens(given, vocabulary), [1] * len(given)
    ids, counts = [], []
    for each in given:
        if not (own := check_tokens(each if _is_list(each) else [each], vocabulary)):
            raise gg.Error("step: expected at least one token for each sequence, got none")
        ids += own
        counts.append(len(own))
        check_count(len(ids))
    return ids, counts


def _is_list(tokens: object) -> bool:
    """An array without axes is one token."""
    return (
        type(tokens) is not int and isinstance(tokens, Iterable) and getattr(tokens, "ndim", 1) > 0
    )


def _split(ids: list[int], counts: list[int]) -> list[list[int]]:
    return [ids[end - count : end] for count, end in zip(counts, itertools.accumulate(counts))]
