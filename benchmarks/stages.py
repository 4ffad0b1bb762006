#!/usr/bin/env python3
"""Measure what a stage boundary costs, and how far sequences overlap.

    stages.py model.gguf [--stages 1,2] [--ray HOST:PORT] [-b cpu] [-t 1]

Each row gives the median and the least time of a decoded token, and of a step of 64 tokens, for one
sequence. Then come the tokens a second of a thread for each stage, each with a sequence of its own.
"""

import argparse
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from ggpy import llm
from ggpy.llm.distributed import cluster


def milliseconds(model: llm.Model, tokens: int, repeats: int) -> str:
    times = []
    with model.sequence() as sequence:
        for _ in range(repeats + 1):
            start = time.perf_counter()
            sequence.feed([1] * tokens)
            times.append(time.perf_counter() - start)
    return f"{1e3 * statistics.median(times[1:]):.2f} ({1e3 * min(times):.2f})"


def overlapped(model: llm.Model, count: int, repeats: int) -> float:
    def decode(sequence: llm.Sequence) -> None:
        for _ in range(repeats):
            sequence.feed([1])

    sequences = [model.sequence() for _ in range(count)]
    sequences[0].feed([1])
    start = time.perf_counter()
    with ThreadPoolExecutor(count) as threads:
        list(threads.map(decode, sequences))
    return count * repeats / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--stages", default="1,2")
    parser.add_argument("--ray")
    parser.add_argument("-b", "--backend", default="cpu")
    parser.add_argument("-t", "--threads", type=int)
    parser.add_argument("-n", type=int, default=200, help="tokens to decode")
    args = parser.parse_args()
    counts = [*map(int, args.stages.split(","))]
    if not args.ray:  # so that more stages than cores can be timed, one sequence at a time
        cluster.connect(num_cpus=max(*counts, os.cpu_count() or 1))
    print("| Stages | A token, ms | 64 tokens, ms | Overlapped, t/s |\n|---|--:|--:|--:|")
    for stages in [None, *counts]:
        where = {"stages": stages, "cluster": stages and args.ray}
        model = llm.load(args.model, args.backend, threads=args.threads, **where)
        token, step = milliseconds(model, 1, args.n), milliseconds(model, 64, max(args.n // 10, 3))
        speed = overlapped(model, stages or 1, args.n)
        print(f"| {stages or 'In process'} | {token} | {step} | {speed:.1f} |", flush=True)
        del model


if __name__ == "__main__":
    main()
