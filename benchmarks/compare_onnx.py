#!/usr/bin/env python3
"""Time ONNX models at batch 1: beside onnxruntime on the CPU, and torch.compile on a GPU.

    compare_onnx.py -b cpu --threads 1
    compare_onnx.py -b cuda minilm vit

Each call takes its inputs from the host and returns its output there. Needs the peers extra.
"""

import argparse
import os
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import contest
import numpy as np
import onnx_models
from contest import Entrant

from ggpy import onnx

Inputs = dict[str, np.ndarray]


def entrant(call: Any) -> Entrant:
    return Entrant(call, lambda: None, lambda: [call()])


def with_ggpy(model: onnx.Model, inputs: Inputs) -> Entrant:
    return entrant(lambda: model.run(inputs)[model.outputs[0]])


def with_onnxruntime(session: Any, inputs: Inputs) -> Entrant:
    return entrant(lambda: session.run(None, inputs)[0])


def with_torch(module: Any, inputs: Inputs, device: str, precision: str) -> Entrant:
    """With "high", matmuls and convolutions round to TF32, which keeps 11 bits."""
    import torch

    def flags() -> None:
        torch.set_float32_matmul_precision(precision)
        torch.backends.cudnn.allow_tf32 = precision != "highest"

    torch._dynamo.config.recompile_limit = 64  # past it, a call would not be compiled
    compiled = torch.compile(module.to(device), mode="reduce-overhead", dynamic=False)

    @torch.no_grad()
    def call() -> np.ndarray:
        return (
            compiled({name: torch.from_numpy(x).to(device) for name, x in inputs.items()})
            .cpu()
            .numpy()
        )

    return Entrant(call, flags, lambda: [call()])  # `wait` runs before each sample


def session_of(path: Path, threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help=", ".join(onnx_models.CHECKPOINTS))
    parser.add_argument("-b", "--backend", default="cpu")
    parser.add_argument("-t", "--threads", type=int, default=os.cpu_count())
    parser.add_argument("--precision", choices=["fast", "exact"], default="fast")
    parser.add_argument("--folder", type=Path, default=Path("build/onnx"), help="for the exports")
    parser.add_argument("--random", action="store_true", help="random weights, and no download")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    args = parser.parse_args()
    contest.clock = time.process_time if args.cpu_time else time.perf_counter
    passed, rest = True, 0.3 * (args.backend == "cpu" and args.threads > 1)
    for name in args.models or onnx_models.CHECKPOINTS:
        path = onnx_models.onnx_file(name, args.folder, args.random)
        model = onnx.load(path, args.backend, threads=args.threads, precision=args.precision)
        if args.backend == "cpu":
            peers = {"onnxruntime": partial(with_onnxruntime, session_of(path, args.threads))}
        else:
            on_gpu = partial(with_torch, onnx_models.module(name, args.random), device="cuda")
            peers = {"torch.compile, F32": partial(on_gpu, precision="highest")}
            if args.precision == "fast":
                peers["torch.compile, TF32"] = partial(on_gpu, precision="high")
        for label, inputs in onnx_models.calls(name).items():
            makers = {peer: partial(make, inputs) for peer, make in peers.items()}
            first = next(iter(makers.values()))()
            first.wait()
            makers["ggpy"] = partial(with_ggpy, model, inputs)
            passed &= contest.run(label, makers, first.results(), rest)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
