"""Recurrences over a pool of states, each beside its value in plain float64."""

import numpy as np

import ggpy as gg
from tests import graphs
from tests.graphs import Inputs, compile_on
from tests.measures import nmse

GATES = {
    "mild": lambda rng, shape: -0.2 * rng.random(shape),
    "none": lambda rng, shape: np.zeros(shape),
    "strong": lambda rng, shape: np.full(shape, -1e4),
    "total": lambda rng, shape: np.full(shape, -np.inf),
    "mixed": lambda rng, shape: rng.choice(
        [0, -1e-3, -0.3, -1e4, -np.inf], shape, p=[0.3, 0.3, 0.3, 0.05, 0.05]
    ),
}
"""Logarithms of decays."""


def delta_net(q, k, v, g, beta, state, grouped=False):
    """One sequence: vectors [tokens, heads, size] and a state [heads, value, key]."""
    heads, key_heads = v.shape[1], k.shape[1]
    key_head = np.arange(heads) // (heads // key_heads) if grouped else np.arange(heads) % key_heads
    q, k, out = q[:, key_head], k[:, key_head], np.zeros_like(v)
    for t in range(len(v)):
        state = state * np.exp(g[t])[:, None]
        missing = beta[t] * (v[t] - np.einsum("hij,hj->hi", state, k[t]))
        state = state + np.einsum("hi,hj->hij", missing, k[t])
        out[t] = np.einsum("hij,hj->hi", state, q[t]) / np.sqrt(v.shape[2])
    return out, state


def wkv6(k, v, r, td, state, tf):
    out = np.zeros_like(v)
    for t in range(len(v)):
        written = np.einsum("hj,hi->hji", k[t], v[t])
        out[t] = np.einsum("hj,hji->hi", r[t], state + tf[..., None] * written)
        state = state * td[t][..., None] + written
    return out, state


class Recurrence:
    """`rule` is "gdn", "kda", "wkv7" or "wkv6". Padding holds NaN, and so does an unused slot."""

    def __init__(self, rule, shape, gate="mild", key_heads=None, grouped=False, lengths=None):
        self.inputs = Inputs()
        rng, (sequences, tokens, heads, size) = self.inputs.rng, shape
        keys, narrow = (sequences, tokens, key_heads or heads, size), (*shape[:3], 1)
        q, k, v = rng.standard_normal(keys), rng.standard_normal(keys), rng.standard_normal(shape)
        k /= np.linalg.norm(k, axis=-1, keepdims=True)
        g, beta = GATES[gate](rng, narrow if rule == "gdn" else shape), rng.random(narrow)
        if rule == "wkv7":
            vectors = [q, np.exp(g), rng.standard_normal(shape), v, -k, k * rng.random(shape)]
            op, self._reference = gg.rwkv_wkv7, graphs.wkv7
        elif rule == "wkv6":
            vectors, tf = [k, v, q, np.exp(g)], np.float32(rng.standard_normal(shape[2:]))
            self._reference = lambda *operands: wkv6(*operands, tf)

            def op(k, v, r, td, state, **pooled):
                return gg.rwkv_wkv6(k, v, r, tf, td, state, **pooled)
        else:
            vectors = [q, k, v, g, beta]
            self._reference = lambda *operands: delta_net(*operands, grouped)

            def op(*operands, **pooled):
                return gg.gated_delta_net(*operands, grouped=grouped, **pooled)

        self._vectors = [x.astype(np.float32) for x in vectors]
        self._lengths, self._slots, pooled = [tokens] * sequences, np.arange(sequences), {}
        start = rng.standard_normal((sequences + bool(lengths), heads, size, size), np.float32)
        if lengths:
            self._lengths, self._slots, start[0] = lengths, sequences - self._slots, np.nan
            pooled = {"slots": self.inputs.of(self._slots), "lengths": self.inputs.of(lengths)}
            for x in self._vectors:
                x[np.arange(tokens) >= np.array(lengths)[:, None]] = np.nan
        self.pool = gg.state(start)
        self.out, self._new_pool = op(*map(self.inputs.of, self._vectors), self.pool, **pooled)

    def compile(self, backend, **options):
        return compile_on(backend, self.out, updates={self.pool: self._new_pool}, **options)

    def error(self, plan):
        """The larger NMSE, of the output or of the states, over one call."""
        pool, out = self.pool.read().astype(np.float64), np.zeros(self.out.shape)
        for at, (slot, length) in enumerate(zip(self._slots, self._lengths)):
            own = (x[at, :length].astype(np.float64) for x in self._vectors)
            out[at, :length], pool[slot] = self._reference(*own, pool[slot])
        actual, actual_pool = self.inputs.run(plan), self.pool.read()
        assert np.array_equal(np.isnan(actual_pool), np.isnan(pool))
        return np.max([nmse(actual, out), nmse(actual_pool[self._slots], pool[self._slots])])


def forms_of(plan):
    return [step.form for step in plan.steps if step.form]
