#!/usr/bin/env python3
"""Time a Vulkan matmul at every number of rows, and find where one more row costs most.

    vulkan_rows.py --types q4_k f16
    vulkan_rows.py --without matrices

One plan with a dim runs a chain of matmuls, of 14,336 by 4,096 and back, in turns.
"""

import argparse
import dataclasses
import functools
import itertools
import sys
import time
import timeit
from collections.abc import Callable, Collection

import contest
import gguf
import numpy as np
import random_gguf
from model_shapes import matrix

import ggpy as gg
from ggpy.runtime import discovery

PAIRS = 4
"""Together they outgrow the L2 cache in every type."""
EVERY_ROW = 128
SHOWN = [1, 2, 4, 8, 9, 16, 32, 33, 64, 65, 128, 512, 2048]
MOST_GROWTH = 1.3
CALLS = 5
WARM_SECONDS = 0.2


Calls = dict[int, Callable[[], np.ndarray]]


def chain(dtype: str, width: int, k: int, backend: gg.Backend, counts: Collection[int]) -> Calls:
    """A call for each count of rows, whose last row has been checked."""
    rng, type = np.random.default_rng(0), gguf.GGMLQuantizationType[dtype.upper()]
    shapes = [(width, k), (k, width)]
    blocks = [random_gguf.random_data(matrix("w", *x, type), rng).reshape(x[0], -1) for x in shapes]
    ids, start = gg.input("ids", (gg.dim("rows", max(counts)),), "i32"), rng.standard_normal((2, k))
    x, expected = gg.get_rows(gg.const(start), ids), start.astype(np.float32)
    values = [gguf.dequantize(own, type) for own in blocks]
    for own, shape, w in list(zip(blocks, shapes, values)) * PAIRS:
        stored = own.view(np.float16) if dtype == "f16" else own
        x = gg.mul_mat(gg.const(stored, dtype=dtype, shape=shape), gg.rms_norm(x, 1e-5))
        expected = expected / np.sqrt(np.square(expected).mean(-1, keepdims=True)) @ w.T
    plan, calls = gg.compile(x[-1], backend, fallback=False), Calls()
    for rows in sorted(counts, reverse=True):
        calls[rows] = functools.partial(plan, ids=np.arange(rows, dtype=np.int32) % 2)
        if not (error := contest.nmse(calls[rows](), expected[(rows - 1) % 2])) < 1e-2:
            sys.exit(f"{dtype} with {rows} rows: the NMSE is {error:.1e}")
    return calls


def timed(calls: Calls) -> dict[int, float]:
    """The seconds of one matmul, by its rows."""
    warm = time.perf_counter() + WARM_SECONDS
    while time.perf_counter() < warm:
        calls[max(calls)]()
    best = {rows: min(timeit.repeat(x, number=1, repeat=CALLS)) for rows, x in calls.items()}
    return {rows: seconds / (2 * PAIRS) for rows, seconds in best.items()}


def largest_step(times: dict[int, float]) -> tuple[float, int]:
    """The most that one more row costs beyond its share of the work, and that row."""
    steps = itertools.pairwise(range(1, EVERY_ROW + 1))
    return max((times[b] / times[a] / (b / a), b) for a, b in steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-b", "--backend", default="vulkan")
    parser.add_argument("--types", nargs="+", default=["f16", "q8_0", "q6_k", "q4_k"])
    parser.add_argument("--shape", nargs=2, type=int, default=[14336, 4096])
    features = ["mma", "matrices", "integer_dot"]
    parser.add_argument("--without", nargs="+", default=[], choices=features, help="as on others")
    args = parser.parse_args()
    backend = discovery.backend(args.backend)
    backend.gpu = dataclasses.replace(backend.gpu, **dict.fromkeys(args.without, False))

    print(f"| Microseconds | {' | '.join(f'{x:,}' for x in SHOWN)} | Largest step |")
    print(f"|---|{'--:|' * len(SHOWN)}---|")
    smooth = True
    for dtype in args.types:
        times = timed(chain(dtype, *args.shape, backend, {*range(1, EVERY_ROW + 1), *SHOWN}))
        growth, rows = largest_step(times)
        smooth &= growth <= MOST_GROWTH
        cells = " | ".join(f"{1e6 * times[x]:,.0f}" for x in SHOWN)
        print(f"| {dtype.upper()} | {cells} | {growth - 1:.0%} at {rows} |", flush=True)
    sys.exit(not smooth)


if __name__ == "__main__":
    main()
