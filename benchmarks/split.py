#!/usr/bin/env python3
"""Run a model on a device and the CPU together, with a device budget of a share of its size.

    split.py model.gguf [-b cuda] [--share 0.5]

Prints the placement, the peak of device memory, the speed, and the agreement with the device
alone. The peak is the driver's own figure, so nothing else may be using the device. It leaves out
only what the driver holds before the model loads. Exits with 1 if a check fails.
"""

import argparse
import gc
import os
import random
import sys
import time

import numpy as np

import ggpy as gg
from ggpy import llm
from ggpy.runtime import discovery

MOST_ERROR = 1e-2  # normalised squared error; at "fast" each backend rounds in its own way


class Peak:
    """Asks the driver after every allocation."""

    def __init__(self, backend: gg.Backend) -> None:
        gg.compile(-gg.input("x", 1), backend)(x=[1])  # the driver sets itself up
        self._backend, self._allocate = backend, backend.allocate
        self._before, self.bytes = backend.free_memory(), 0
        backend.allocate = self._watched

    def _watched(self, nbytes: int) -> gg.Buffer:
        buffer = self._allocate(nbytes)
        self.look()
        return buffer

    def look(self) -> None:
        self.bytes = max(self.bytes, self._before - self._backend.free_memory())


def exercise(model: llm.Model, prompt: list[int], more: list[int], peak: Peak) -> np.ndarray:
    """Logits from a prompt, decoding, a fork and a rollback."""
    with model.sequence(history=4) as sequence:
        rows = [sequence.feed(prompt), *(sequence.feed([token]) for token in more[:4])]
        peak.look()
        with sequence.fork() as twin:
            sequence.rollback(3)
            rows += model.step({sequence: more[-1], twin: more[-1]}).values()
            peak.look()
    return np.array(rows, np.float64)


def speeds(model: llm.Model, prompt: list[int], more: list[int]) -> str:
    for _ in range(2):  # the first pass builds the plans
        with model.sequence() as sequence:
            start = time.perf_counter()
            sequence.feed(prompt)
            middle = time.perf_counter()
            for token in more:
                sequence.feed([token])
            end = time.perf_counter()
    prompting, decoding = len(prompt) / (middle - start), len(more) / (end - middle)
    return f"pp{len(prompt)} {prompting:.1f} t/s, tg{len(more)} {decoding:.1f} t/s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("-b", "--backend", default="cuda")
    parser.add_argument("--share", type=float, default=0.5)
    parser.add_argument("-p", type=int, default=512, help="tokens of prompt")
    parser.add_argument("-n", type=int, default=32, help="tokens to decode")
    args = parser.parse_args()
    budget = int(args.share * os.path.getsize(args.model))
    peak = Peak(discovery.backend(args.backend))

    budgets = {args.backend: budget}
    model = llm.load(args.model, [args.backend, "cpu"], budgets=budgets, sequences=2)
    tokens = random.Random(0).choices(range(model.vocabulary), k=args.p + args.n)
    prompt, more = tokens[: args.p], tokens[args.p :]
    split = exercise(model, prompt, more, peak)
    print(*(line for line in model.plan().explain().splitlines() if " holds " in line), sep="\n")
    print(f"split: {speeds(model, prompt, more)}")
    peak.look()
    most = peak.bytes
    print(
        f"peak on {args.backend}: {most:,} bytes, {most / budget:.1%} of the budget of {budget:,}"
    )

    del model
    gc.collect()
    model = llm.load(args.model, args.backend)
    alone = exercise(model, prompt, more, peak)
    print(f"{args.backend} alone: {speeds(model, prompt, more)}")
    error = (((split - alone) ** 2).sum(1) / (alone**2).sum(1)).max()
    same = (split.argmax(1) == alone.argmax(1)).sum()
    print(f"agreement: worst error {error:.1e}, the same best token in {same} of {len(alone)}")
    sys.exit(not (most <= budget and error < MOST_ERROR))


if __name__ == "__main__":
    main()
