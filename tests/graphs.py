"""Building a graph and its float64 value side by side."""

import threading

import numpy as np

import ggpy as gg


class Inputs:
    """Makes random inputs, and remembers their values."""

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.values = {}

    def __call__(self, *shape, scale=1.0):
        """An input, and its values in float64."""
        values = (self.rng.standard_normal(shape) * scale).astype(np.float32)
        return self.of(values), values.astype(np.float64)

    def of(self, values):
        values = np.asarray(values)
        name = f"x{len(self.values)}"
        self.values[name] = values
        return gg.input(name, values.shape, "i32" if values.dtype.kind == "i" else "f32")

    def run(self, plan):
        return plan.run({name: self.values[name] for name in plan.inputs})


def compile_on(backend, outputs, **options):
    """A plan that really runs on the backend, exactly unless the test says otherwise."""
    plan = gg.compile(outputs, backend, fallback=False, **{"precision": "exact"} | options)
    assert {step.backend for step in plan.steps} == {getattr(backend, "name", backend)}
    return plan


def threads_of(run):
    """How many threads the first call on a new cpu backend takes: its own, and those it starts."""
    before = set(threading.enumerate())
    run()
    return 1 + len(set(threading.enumerate()) - before)


def patterns_of(plan):
    return [step.pattern for step in plan.steps]


def rms_norm(x, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


def norm(x, eps):
    return rms_norm(x - x.mean(-1, keepdims=True), eps)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def wkv7(r, w, k, v, a, b, state):
    """One sequence: vectors [tokens, heads, size] and a state [heads, value, key]."""
    out = np.zeros_like(r)
    for t in range(len(r)):
        recalled = np.einsum("hij,hj->hi", state, a[t])
        state = state * w[t][:, None] + np.einsum("hi,hj->hij", v[t], k[t])
        state = state + np.einsum("hi,hj->hij", recalled, b[t])
        out[t] = np.einsum("hij,hj->hi", state, r[t])
    return out, state
