import numpy as np
import pytest

import ggpy as gg
from examples.gated_mlp import EPS, Weights, gated_mlp, random_weights
from ggpy.runtime import discovery
from ggpy_tools.conformance.standins import Planner
from tests.devices import BACKENDS
from tests.measures import nmse

STEPS = [
    ("matmul_program", ["MUL", "MUL", "MUL_MAT", "MUL_MAT", "RMS_NORM", "SILU"]),
    ("matmul_program", ["ADD", "MUL_MAT"]),
]


def compiled(weights, tokens, backend):
    x = gg.input("x", (tokens, len(weights.norm)))
    return gg.compile(gated_mlp(x, Weights(*map(gg.const, weights))), backend, fallback=False)


@pytest.mark.parametrize("name", BACKENDS[1:])
@pytest.mark.parametrize("tokens", [1, 512])
def test_every_backend_plans_two_steps(name, tokens):
    planner = Planner(name, discovery.backend_class(name))
    plan = compiled(random_weights(256, 1024), tokens, planner)
    assert [(step.pattern, sorted(step.ops)) for step in plan.steps] == STEPS


def test_the_two_steps_compute_the_block(tuned_backend):
    weights, x = random_weights(256, 1024), np.random.default_rng(1).normal(size=(1, 256))
    norm, gate, up, down = (w.astype(np.float64) for w in weights)
    normed = x / np.sqrt(np.mean(x * x) + EPS) * norm
    opened = normed @ gate.T
    branch = (opened / (1 + np.exp(-opened)) * (normed @ up.T)) @ down.T
    plan = compiled(weights, 1, tuned_backend)
    assert len(plan.steps) == 2
    assert nmse(plan(x=x) - x, branch) < 1e-5
