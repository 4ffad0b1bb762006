"""Layers around each op that takes `offsets=`, beside each sequence alone in float64."""

import numpy as np

import ggpy as gg
from ggpy_numpy import evaluate
from tests.graphs import compile_on
from tests.measures import nmse

HEADS, SIZE = 2, 24
HEAD, SQUARE, WIDTH = (HEADS, SIZE), (HEADS, SIZE, SIZE), HEADS * SIZE
BONUS, TAPS = np.linspace(-1, 1, WIDTH), np.cos(np.arange(4 * WIDTH)).reshape(WIDTH, 4)


def wkv7(r, w, k, v, a, state, **given):
    unit = gg.l2_norm(a, 1e-12)
    out, state = gg.rwkv_wkv7(r, gg.sigmoid(w + 2), k, v, -unit, unit * 0.5, state, **given)
    return gg.rms_norm(out, 1.0) * r, state


def wkv6(k, v, r, w, state, **given):
    return gg.rwkv_wkv6(k, v, r, BONUS.reshape(HEAD), gg.sigmoid(w + 2), state, **given)


def linear_attention(k, v, q, g, state, **given):
    return gg.gated_linear_attn(k, v, q, gg.sigmoid(g + 2), state, 0.5, **given)


def delta_net(q, k, v, g, beta, state, **given):
    k = gg.l2_norm(k, 1e-12)
    return gg.gated_delta_net(q, k, v, -gg.sigmoid(g - 2), gg.sigmoid(beta), state, **given)


def scan(x, dt, B, C, state, **given):
    return gg.ssm_scan(state, x, dt, np.full((HEADS, 1), -0.1), B, C, **given)


def wkv4(k, v, state, **given):
    return gg.rwkv_wkv4(k, v, BONUS, -np.abs(BONUS), state, **given)


def conv(x, state, **given):
    out, state = gg.ssm_conv(x.mT, TAPS, state.mT, **given)
    return gg.silu(out), state.mT


LAYERS = {
    wkv7: ([HEAD] * 5, SQUARE),
    wkv6: ([HEAD] * 4, SQUARE),
    linear_attention: ([HEAD] * 4, SQUARE),
    delta_net: ([(1, SIZE), (1, SIZE), HEAD, (HEADS, 1), (HEADS, 1)], SQUARE),
    scan: ([HEAD, (HEADS,), (1, 5), (1, 5)], (*HEAD, 5)),
    wkv4: ([(WIDTH,)] * 2, (3, WIDTH)),
    conv: ([(WIDTH,)], (3, WIDTH)),
}
"""The shapes of a token's operands, and of a sequence's state."""


class Layer:
    """A plan of a layer on `[batch, tokens]`, which is ragged if it is given `sequences`."""

    def __init__(self, layer, backend, batch, tokens, sequences=None, rows=None, **options):
        self.layer, self.rng, self.ragged = layer, np.random.default_rng(0), sequences is not None
        self.shapes, cells = LAYERS[layer]
        self.pool = gg.state(self.rng.random((9, *cells)) + 0.1, rows=rows)
        operands = [gg.input(f"x{at}", (batch, tokens, *x)) for at, x in enumerate(self.shapes)]
        given = {"slots": gg.input("slots", (sequences or batch,), "i32")}
        if self.ragged:
            given["offsets"] = gg.input("offsets", (sequences + 1,), "i32")
        out, new_pool = layer(*operands, self.pool, **given)
        self.plan = compile_on(backend, out, updates={self.pool: new_pool}, **options)

    def check(self, lengths):
        offsets, pool = np.cumsum([0, *lengths]), self.pool.read().astype(np.float64)
        slots = self.rng.permutation(len(pool))[: len(lengths)]
        values = [self.rng.standard_normal((offsets[-1], *x), np.float32) for x in self.shapes]
        lead = (1, -1) if self.ragged else (len(lengths), -1)
        inputs = {f"x{at}": x.reshape(*lead, *x.shape[1:]) for at, x in enumerate(values)}
        out = self.plan(**inputs, slots=slots, **{"offsets": offsets} if self.ragged else {})
        out, new_pool = out.reshape(-1, *out.shape[2:]), self.pool.read()
        for slot, start, stop in zip(slots, offsets, offsets[1:]):
            if start < stop:
                own = [gg.const(x[None, start:stop]) for x in values]
                expected, state = evaluate(list(self.layer(*own, gg.const(pool[None, slot]))))
                assert nmse(out[start:stop], expected[0]) < 1e-10
                assert nmse(new_pool[slot], state[0]) < 1e-10
                new_pool[slot] = pool[slot]
        assert np.array_equal(new_pool, pool)
