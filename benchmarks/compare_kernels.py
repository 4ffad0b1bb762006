#!/usr/bin/env python3
"""Time single CUDA kernels beside torch's F16 ones: matmuls over 1 to 2,048 rows, attention, sums.

    compare_kernels.py --svg matmul.svg
    compare_kernels.py --types q4_k --rows 1 8 64 --heads --mma-sync
    compare_kernels.py --types --heads

Everything stays on the device. Needs torch.
"""

import argparse
import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import contest
import gguf
import gpu_report
import numpy as np
import random_gguf
import torch
from contest import Entrant
from model_shapes import matrix

import ggpy as gg
from ggpy.runtime import discovery
from ggpy.system.files import write_text

WIDTH, K = 14336, 4096
MATRICES = 4
"""Together they outgrow the L2 cache in every type."""
CHECKED = 64
TYPES = ["f16", "q8_0", "q6_k", "q4_k", "iq4_xs", "mxfp4"]
ROWS = [1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 48, 49, 64, 65, 96, 97, 128, 256, 512, 1024, 2048]
ATTENTION = {"Prefill of 8,192 tokens": (8192, 8192), "Decode at 32,768 keys": (1, 32768)}
PAGE = 16
SIDE = 8192
OF_A_SQUARE: dict[str, Callable[[Any], Any]] = {
    "x.sum()": lambda x: x.sum(),
    "x.sum(0)": lambda x: x.sum(0),
    "x + x.T": lambda x: x + x.T,
}


def in_torch(function: Callable[..., Any], *arrays: torch.Tensor) -> Entrant:
    return Entrant(lambda: function(*arrays), torch.cuda.synchronize, list)


def torch_matmuls(rows: list[int]) -> Iterator[Entrant]:
    weights = torch.randn(MATRICES, WIDTH, K, device="cuda", dtype=torch.float16).unbind()
    inputs = (torch.randn(count, K, device="cuda", dtype=torch.float16) for count in rows)
    return (in_torch(lambda x: [x @ w.T for w in weights], x) for x in inputs)


def matmuls(dtype: str, rows: list[int]) -> Iterator[Entrant]:
    """Each is checked on its first columns."""
    rng = np.random.default_rng(0)
    tensor = matrix("w", WIDTH, K, gguf.GGMLQuantizationType[dtype.upper()])
    blocks = random_gguf.random_data(tensor, rng).reshape(WIDTH, -1)
    stored = blocks.view(np.float16) if dtype == "f16" else blocks
    weights = [gg.const(stored, dtype=dtype, shape=(WIDTH, K)) for _ in range(MATRICES)]
    values = gguf.dequantize(blocks[:CHECKED], tensor.type).astype(np.float64)
    for count in rows:
        x = rng.standard_normal((count, K), np.float32)
        on_device = gg.state(x)
        entrant = contest.in_place([gg.mul_mat(w, on_device) for w in weights], "cuda", fuse=False)
        entrant.call()
        check(f"{dtype} with {count} rows", entrant.results()[0][:, :CHECKED], x @ values.T)
        yield entrant


def attention(size: int, tokens: int, keys: int) -> list[float]:
    """The times of `flash_attn_ext`, `paged_attn` over shuffled pages in F16 and Q8, and torch.

    It is causal, with four heads for each of the cache's.
    """
    rng, heads = np.random.default_rng(0), K // size
    q = rng.standard_normal((1, tokens, heads, size), np.float32)
    k, v = rng.standard_normal((2, 1, keys, heads // 4, size), np.float32).astype(np.float16)
    queries, positions = gg.state(q), gg.const(np.arange(keys - tokens, keys)[None])
    by_head = (x.transpose(0, 2, 1, 3) for x in (queries, gg.state(k), gg.state(v)))
    outputs = [gg.flash_attn_ext(*by_head, positions=positions)]

    pages = rng.permutation(keys // PAGE)
    pools = [x.reshape(-1, PAGE, *x.shape[2:])[pages.argsort()] for x in (k, v)]
    offsets = gg.const([0, tokens]) if tokens > 1 else None
    paged = functools.partial(
        gg.paged_attn, queries, pages=gg.const(pages[None]), positions=positions, offsets=offsets
    )
    outputs += [paged(*map(gg.state, pools))]
    quantise = gg.compile(gg.quantize_q8(gg.input("x", pools[0].shape, "f16")), "cuda")
    (k_quants, k_scales), (v_quants, v_scales) = (map(gg.state, quantise(x=x)) for x in pools)
    outputs += [paged(k_quants, v_quants, k_scales=k_scales, v_scales=v_scales)]

    def sdpa(*arrays: torch.Tensor) -> torch.Tensor:
        function = torch.nn.functional.scaled_dot_product_attention
        return function(*arrays, is_causal=tokens > 1, enable_gqa=True)

    arrays = [torch.from_numpy(x).cuda().half().transpose(1, 2).contiguous() for x in (q, k, v)]
    expected = sdpa(*arrays).transpose(1, 2)[0, -CHECKED:].cpu().numpy()
    ours = [contest.in_place([out], "cuda") for out in outputs]
    times = contest.median_seconds([*ours, in_torch(sdpa, *arrays)])
    for out, own in zip(outputs, ours):
        check(f"{out.op.name} with heads of {size}", own.results()[0][0, -CHECKED:], expected)
    return times


def of_a_square(name: str) -> list[float]:
    """Our time and torch's, both in F32."""
    function, x = OF_A_SQUARE[name], np.random.default_rng(0).random((SIDE, SIDE), np.float32)
    ours, theirs = contest.in_place([function(gg.state(x))], "cuda"), torch.from_numpy(x).cuda()
    times = contest.median_seconds([ours, in_torch(function, theirs)])
    check(name, ours.results()[0], function(theirs.double()).cpu().numpy(), limit=1e-10)
    return times


def check(name: str, actual: np.ndarray, expected: np.ndarray, limit: float = 1e-3) -> None:
    if not (error := contest.nmse(actual, expected)) < limit:
        sys.exit(f"{name}: the NMSE is {error:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--types", nargs="*", default=TYPES, choices=TYPES)
    parser.add_argument("--rows", nargs="+", type=int, default=ROWS)
    parser.add_argument("--heads", nargs="*", type=int, default=[64, 128, 256], help="their sizes")
    parser.add_argument("--mma-sync", action="store_true", help="as on a GPU without wgmma and TMA")
    parser.add_argument("--svg", type=Path)
    args = parser.parse_args()
    device = discovery.backend("cuda")
    if args.mma_sync:
        device.gpu = dataclasses.replace(device.gpu, wgmma=False)

    entrants = torch_matmuls(args.rows), *(matmuls(dtype, args.rows) for dtype in args.types)
    by_rows = np.array([contest.median_seconds(own) for own in zip(*entrants)]) / MATRICES
    times = dict(zip(["torch f16", *args.types], by_rows.T.tolist()))
    print(f"| Rows | {' | '.join(times)} |\n|{'--:|' * (1 + len(times))}")
    for count, *own in zip(args.rows, *times.values()):
        print(f"| {count:,} | {' | '.join(f'{1e6 * x:.1f}' for x in own)} |")
    if args.svg:
        title = f"Microseconds for a matmul of {WIDTH:,} by {K:,}, on {device.description}"
        micros = {name: [1e6 * x for x in own] for name, own in times.items()}
        write_text(args.svg, gpu_report.line_chart(title, "rows", args.rows, micros))

    print("\n| Attention | flash_attn_ext | paged_attn | In Q8 | torch |\n|---|--:|--:|--:|--:|")
    for (name, counts), size in itertools.product(ATTENTION.items(), args.heads):
        cells = " | ".join(f"{1e6 * x:,.0f}" for x in attention(size, *counts))
        print(f"| {name}, heads of {size} | {cells} |")

    print(f"\n| {SIDE:,} by {SIDE:,} in F32 | ggpy | torch |\n|---|--:|--:|")
    for name in OF_A_SQUARE:
        print(f"| `{name}` | {' | '.join(f'{1e6 * x:,.0f}' for x in of_a_square(name))} |")


if __name__ == "__main__":
    main()
