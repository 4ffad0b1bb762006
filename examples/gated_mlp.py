"""A gated MLP with a norm, in plain ops. It is in no model file, and gets a model's fusions.

    python examples/gated_mlp.py [BACKEND]

Its eight ops become two kernels: the norm with both projections and the gate, and then the
projection down with the residual.
"""

import sys
from typing import Any, NamedTuple

import numpy as np

import ggpy as gg

EPS = 1e-5


class Weights(NamedTuple):
    norm: Any
    gate: Any
    up: Any
    down: Any


def gated_mlp(x: gg.Tensor, w: Weights) -> gg.Tensor:
    normed = gg.rms_norm(x, EPS) * w.norm
    hidden = gg.silu(gg.mul_mat(w.gate, normed)) * gg.mul_mat(w.up, normed)
    return x + gg.mul_mat(w.down, hidden)


def random_weights(width: int, hidden: int) -> Weights:
    """F16 matrices, at a scale that keeps activations near 1."""
    random = np.random.default_rng(0)

    def matrix(rows: int, columns: int) -> np.ndarray:
        values = random.standard_normal((rows, columns), np.float32) * columns**-0.5
        return values.astype(np.float16)

    norm = random.uniform(0.5, 1.5, width).astype(np.float32)
    return Weights(norm, matrix(hidden, width), matrix(hidden, width), matrix(width, hidden))


def main() -> None:
    weights = Weights(*map(gg.const, random_weights(256, 1024)))
    y = gated_mlp(gg.input("x", (1, 256)), weights)
    plan = gg.compile(y, sys.argv[1] if sys.argv[1:] else None)
    print(plan.explain())
    print(plan(x=np.ones((1, 256)))[0, :4])


if __name__ == "__main__":
    main()
