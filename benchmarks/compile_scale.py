#!/usr/bin/env python3
"""Time `gg.compile` on graphs of 4,000 and 40,000 nodes, which should differ about tenfold.

    compile_scale.py -b cpu

Times are CPU time, the best of three, with the kernels already compiled and no plan on disk.
"""

import argparse
import sys
import time
from collections.abc import Callable

import numpy as np

import ggpy as gg
from ggpy.schedule.plan_cache import store

WIDTH = 64
Graph = tuple[list[gg.Tensor], dict[gg.State, gg.Tensor]]


def chain(nodes: int) -> Graph:
    """Elementwise ops alone, all of which could share a span."""
    x = gg.input("x", (4, WIDTH))
    for _ in range(nodes // 2):
        x = gg.tanh(x) * 1.5
    return [x], {}


def layers(nodes: int) -> Graph:
    """Residual blocks, each with weights and a state of its own."""
    x, updates = gg.input("x", (4, WIDTH)), {}
    for _ in range(nodes // 10):
        up, down = (gg.const(np.eye(WIDTH, dtype=np.float32)) for _ in range(2))
        gain, mix = (gg.const(np.ones(WIDTH, np.float32)) for _ in range(2))
        previous = gg.state(np.zeros((4, WIDTH), np.float32))
        updates[previous] = normed = gg.rms_norm(x, 1e-5) * gain
        mixed = normed + (previous - normed) * mix
        x = x + gg.mul_mat(down, gg.sqr(gg.relu(gg.mul_mat(up, mixed))))
    return [x], updates


def branches(nodes: int) -> Graph:
    """Matmuls that all read one value, and are summed."""
    total = x = gg.exp(gg.input("x", (4, WIDTH)))
    for _ in range(nodes // 3):
        total = total + gg.relu(gg.mul_mat(gg.const(np.eye(WIDTH, dtype=np.float32)), x))
    return [total], {}


def outputs(nodes: int) -> Graph:
    """Every layer's result is an output, and so stays alive."""
    results = [gg.input("x", (4, WIDTH))]
    weight = gg.const(np.eye(WIDTH, dtype=np.float32))
    for _ in range(nodes // 2):
        results.append(gg.tanh(gg.mul_mat(weight, results[-1])))
    return results[1:], {}


def seconds(build: Callable[[int], Graph], nodes: int, backend: str) -> float:
    times = []
    for _ in range(3):
        results, updates = build(nodes)
        start = time.process_time()
        gg.compile(results, backend, updates=updates)
        times.append(time.process_time() - start)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-b", "--backend", default="cpu")
    parser.add_argument("--nodes", type=int, default=4000, help="in the smaller graphs")
    args = parser.parse_args()
    store.FEWEST_TENSORS = sys.maxsize
    sizes = (args.nodes, 10 * args.nodes)
    print(f"| Graph | {sizes[0]:,} nodes | {sizes[1]:,} nodes | Ratio |\n|---|--:|--:|--:|")
    for build in (chain, layers, branches, outputs):
        small, large = (seconds(build, nodes, args.backend) for nodes in sizes)
        print(f"| {build.__name__} | {small:.2f} s | {large:.2f} s | {large / small:.1f} |")


if __name__ == "__main__":
    main()
