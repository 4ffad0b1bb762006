"""Times a model's prefill and decode, as llama-bench does."""

import contextlib
import random
import time
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ggpy import llm


class Case(NamedTuple):
    """For each of some sequences, a prefill of `n_prompt` tokens or `n_gen` decode steps."""

    n_prompt: int
    n_gen: int
    sequences: int
    n_depth: int  # tokens that each sequence holds beforehand

    @property
    def name(self) -> str:
        test = f"pp{self.n_prompt}" if self.n_prompt else f"tg{self.n_gen}"
        return f"{test} @ d{self.n_depth}" if self.n_depth else test


def tokens_per_second(model: "llm.Model", case: Case) -> float:
    """Time one run on new sequences, with the logits on the host after every step."""
    dice, length = random.Random(0), case.n_prompt + case.n_gen
    # Different tokens for each, or they would all read the same rows.
    tokens = [dice.choices(range(model.vocabulary), k=length) for _ in range(case.sequences)]
    with contextlib.ExitStack() as stack:
        sequences = [stack.enter_context(model.sequence()) for _ in range(case.sequences)]
        earlier = random.Random(1).choices(range(model.vocabulary), k=case.n_depth)
        # Forks would share their pages, and so read less. The logits wait for the device.
        for sequence in sequences if earlier else ():
            sequence.feed(earlier)
        start = time.perf_counter()
        if case.sequences > 1:
            for each in [tokens] if case.n_prompt else zip(*tokens):
                model.step(dict(zip(sequences, each)))
        elif case.n_prompt:
            sequences[0].feed(tokens[0])
        else:
            for token in tokens[0]:
                sequences[0].feed([token])
        return length * case.sequences / (time.perf_counter() - start)
