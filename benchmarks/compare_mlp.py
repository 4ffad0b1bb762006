#!/usr/bin/env python3
"""Time the gated MLP of examples/ beside CuPy op by op and torch.compile.

    compare_mlp.py --tokens 1 32 512

Inputs, F16 weights and outputs stay on the device. Calls are queued one after another, so the
time is the device's, or the host's where that is slower. Needs torch, and CuPy for cuda.
"""

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import Any

import contest
import numpy as np
from contest import Entrant

import ggpy as gg

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from gated_mlp import EPS, Weights, gated_mlp, random_weights


def op_by_op(xp: Any, x: Any, w: Weights) -> Any:
    """For NumPy or CuPy. The matmuls run in the type of the weights."""
    normed = (x / xp.sqrt((x * x).mean(-1, keepdims=True) + EPS) * w.norm).astype(w.up.dtype)
    gate = normed @ w.gate.T
    return x + (gate / (1 + xp.exp(-gate)) * (normed @ w.up.T)) @ w.down.T


def with_ggpy(x: np.ndarray, w: Weights, backend: str, fuse: bool) -> Entrant:
    return contest.in_place([gated_mlp(gg.state(x), w)], backend, fuse=fuse)


def with_cupy(x: np.ndarray, w: Weights) -> Entrant:
    import cupy

    call = partial(op_by_op, cupy, cupy.asarray(x), Weights(*map(cupy.asarray, w)))
    return Entrant(call, cupy.cuda.Device().synchronize, lambda: [call().get()])


def with_torch(x: np.ndarray, w: Weights, device: str, mode: str) -> Entrant:
    import torch
    from torch.nn import functional

    given, norm, gate, up, down = (torch.from_numpy(array).to(device) for array in (x, *w))
    for weight in (norm, gate, up, down):
        torch._dynamo.mark_static_address(weight)  # or a CUDA graph copies it on each call

    def block(x: torch.Tensor) -> torch.Tensor:
        normed = functional.rms_norm(x, norm.shape, norm, EPS).to(up.dtype)
        return x + (functional.silu(normed @ gate.T) * (normed @ up.T)) @ down.T

    call = partial(torch.compile(block, mode=mode, dynamic=False), given)
    wait = getattr(torch, device).synchronize
    return Entrant(call, wait, lambda: [call().cpu().numpy()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-b", "--backend", default="cuda")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 32, 512])
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--hidden", type=int, default=11008)
    args = parser.parse_args()
    weights = random_weights(args.width, args.hidden)
    consts = Weights(*map(gg.const, weights))
    precise = Weights(*(w.astype(np.float32) for w in weights))
    device, passed = "cpu" if args.backend == "cpu" else "cuda", True
    for tokens in args.tokens:
        x = np.random.default_rng(1).standard_normal((tokens, args.width), np.float32)
        makers = {
            "ggpy": partial(with_ggpy, x, consts, args.backend, True),
            "ggpy, unfused": partial(with_ggpy, x, consts, args.backend, False),
            "torch.compile, reduce-overhead": partial(
                with_torch, x, weights, device, "reduce-overhead"
            ),
        }
        if device == "cuda":
            makers["CuPy, op by op"] = partial(with_cupy, x, weights)
        passed &= contest.run(f"{tokens} tokens", makers, [op_by_op(np, x, precise)])
    sys.exit(not passed)


if __name__ == "__main__":
    main()
