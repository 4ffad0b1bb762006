"""Batched decode: `Model.step` appends one token to each of several sequences."""

import math
from collections.abc import Mapping

import numpy as np

import ggpy as gg
from ggpy.llm.arguments import check_tokens
from ggpy.llm.cache.overflow import CacheOverflowError
from ggpy.llm.engine.runner import Runner
from ggpy.llm.engine.sequence import Sequence
from ggpy.llm.engine.sequence_data import InUse, Pending, Updating
from ggpy.rounding import power_above


def decode_batch(runner: Runner, tokens: Mapping[Sequence, int]) -> dict[Sequence, np.ndarray]:
    """Append one token to each sequence. If one cannot take its token, none changes."""
    if not isinstance(tokens, Mapping):
        raise gg.Error(f"step: expected {{sequence: token}}, got a {type(tokens).__name__}")
    sequences = list(tokens)
    ids = check_tokens(list(tokens.values()), runner.network.vocabulary)
    for sequence in sequences:
        if not isinstance(sequence, Sequence) or sequence._runner is not runner:
            raise gg.Error(f"step: {sequence!r} is not a sequence of this model")
    batch = [sequence._data for sequence in sequences]
    if any(x.pending and x.is_pending(token) for x, token in zip(batch, ids)):
        return _step_again(runner, dict(zip(sequences, ids)))
    with runner.lock, InUse(*batch):
        slots, starts = [x.slot for x in batch], [x.length for x in batch]
        longest = max(starts, default=0)
        runner.check_room(longest, 1)
        runner.reserve_length(longest + 1)
        most = runner.most_sequences
        groups = [slice(at, at + most) for at in range(0, len(ids), most)]
        steps = [runner.step(power_above(len(ids[group])), 1, "last") for group in groups]
        for data in batch:
            if data.takes_snapshots:
                data.history.before_step(runner, data.slot, data.length)
        results = []
        for step, group in zip(steps, groups):
            with Updating(batch[group]):
                results.append(runner.run(step, slots[group], starts[group], ids[group]))
                for data, token in zip(batch[group], ids[group]):
                    data.length += 1
                    if data.takes_snapshots:
                        data.history.tokens.append(token)
    rows: dict[Sequence, np.ndarray] = {}
    for result, group in zip(results, groups):
        logits = runner.wait(result)
        assert logits is not None
        rows.update(zip(sequences[group], logits))  # views: they are copied once, from the device
    if runner.can_overflow and (failed := [x for x in sequences if math.isnan(rows[x].item(-1))]):
        with runner.lock:
            for sequence, data, start, token in zip(sequences, batch, starts, ids):
                if sequence not in failed and not data.can_undo(start, 1):
                    data.length -= 1
                    data.pending = Pending(token, rows[sequence].copy())
                elif data.handle:
                    data.undo(start, 1)
        raise CacheOverflowError(failed)
    return rows


def _step_again(runner: Runner, tokens: dict[Sequence, int]) -> dict[Sequence, np.ndarray]:
    """Repeat a step that overflowed. A sequence whose token is pending needs no forward pass."""
    behind = {x: token for x, token in tokens.items() if not x._data.is_pending(token)}
    rows = decode_batch(runner, behind)
    return {x: rows[x] if x in behind else x._data.take_pending() for x in tokens}
