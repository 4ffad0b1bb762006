#!/usr/bin/env python3
"""Time prompts of sizes beside powers of two, and measure the KV memory of unequal sequences.

sizes.py model.gguf -b cuda
"""

import argparse
import gc
import random
import statistics
import sys
import time

from ggpy import llm
from ggpy.runtime import discovery

PAIRS = [(32, 33), (64, 65), (128, 129)]
SLOWEST = 1.25
"""The most that one more token may multiply a prompt's time by."""
MOST_MEMORY = 1.1
SHORT = 63


def feed_seconds(model: llm.Model, count: int) -> float:
    tokens = random.Random(count).choices(range(model.vocabulary), k=count)
    with model.sequence() as sequence:
        start = time.perf_counter()
        sequence.feed(tokens)
        return time.perf_counter() - start


def time_prompts(model: llm.Model, repetitions: int) -> bool:
    end = time.perf_counter() + feed_seconds(model, 200) + 0.5  # it builds the plan
    while time.perf_counter() < end:  # a GPU raises its clocks
        feed_seconds(model, 200)
    counts = [count for pair in PAIRS for count in pair]
    first = {count: feed_seconds(model, count) for count in counts}
    rounds = [[feed_seconds(model, count) for count in counts] for _ in range(repetitions)]
    again = dict(zip(counts, map(statistics.median, zip(*rounds))))
    ratios = {larger: again[larger] / again[count] for count, larger in PAIRS}
    print("| Tokens | First, ms | Repeated, ms | Against one token fewer |\n|--:|--:|--:|--:|")
    for count in counts:
        ratio = f"{ratios[count]:.2f}" if count in ratios else ""
        print(f"| {count} | {1e3 * first[count]:.2f} | {1e3 * again[count]:.2f} | {ratio} |")
    return max(ratios.values()) <= SLOWEST


def measure_memory(model: llm.Model, backend: str, longest: int, shorter: int) -> bool:
    """What the driver loses while the sequences grow, and what the caches held before."""
    device, dice = discovery.backend(backend), random.Random(0)
    sequences = [model.sequence() for _ in range(SHORT + 1)]  # with any recurrent states
    feed_seconds(model, 2)
    caches = [x for pool, own in model._runner.states.items() if pool.per_token for x in own]
    if not caches:
        print("\nThe model has no KV cache.")
        return True
    unit = device.growth_bytes or 1
    at_first = sum(-(-x.held_bytes // unit) * unit for x in caches)
    lengths = [longest, *(dice.randint(1, shorter) for _ in range(SHORT))]
    gc.collect()
    before = device.free_memory() or 0
    for sequence, length in zip(sequences, lengths):
        sequence.feed(dice.choices(range(model.vocabulary), k=length))
    gc.collect()
    held = sum(x.held_bytes for x in caches)
    taken = held if device.host else at_first + before - (device.free_memory() or 0)
    needed = sum(lengths) * sum(x.held_bytes // (x.rows * x.shape[1]) for x in caches)
    print(
        f"\n{len(lengths)} sequences, one of {longest:,} tokens and {sum(lengths):,} in all: their "
        f"keys and values are {needed / 2**20:,.1f} MiB, the pools hold {held / 2**20:,.1f}, and "
        f"the device has given {taken / 2**20:,.1f}, which is {taken / needed:.3f} times as much"
    )
    return taken <= MOST_MEMORY * needed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("model")
    add("-b", "--backend", default="cuda")
    add("-ctk", "--cache-type-k", dest="kv_dtype")
    add("-t", "--threads", type=int)
    add("-r", "--repetitions", type=int, default=9)
    add("--longest", type=int, default=8192, help="tokens in the long sequence; 0 skips the memory")
    add("--shorter", type=int, default=512, help="the most tokens in each of the others")
    args = parser.parse_args()
    model = llm.load(args.model, args.backend, kv_dtype=args.kv_dtype, threads=args.threads)
    passed = time_prompts(model, args.repetitions)
    if args.longest:
        passed &= measure_memory(model, args.backend, args.longest, args.shorter)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
