"""Ops with `offsets=`, beside each sequence alone in float64."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import ggpy as gg
from ggpy_numpy import NumpyBackend, evaluate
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
FORMS = [
    *itertools.product([wkv7, wkv6, delta_net], ["recurrent", "chunked"]),
    *itertools.product([scan, wkv4, conv], [None]),
]


class Layer:
    """A plan of a layer on `[batch, tokens]`, which is ragged if it is given `sequences`."""

    def __init__(self, layer, backend, batch, tokens, sequences=None, pool=9, **options):
        self.layer, self.rng, self.ragged = layer, np.random.default_rng(0), sequences is not None
        self.shapes, cells = LAYERS[layer]
        self.pool = gg.state(self.rng.random((pool, *cells)) + 0.1)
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


@pytest.mark.parametrize(("layer", "form"), FORMS)
def test_each_sequence_gets_what_it_gets_alone(backend, layer, form):
    case = Layer(layer, backend, 1, 70, 6, form=form, precision="exact")
    for lengths in ([1, 0, 37, 7, 8, 17], [0, 0, 70, 0, 0, 0], [16, 2, 3, 48, 1, 0]):
        case.check(lengths)


class WithoutOffsets(NumpyBackend):
    registry = gg.Registry()
    for op, (kernel,) in NumpyBackend.registry.ops.items():
        registry.runs(op, kernel=replace(kernel, ragged=False))


@pytest.mark.parametrize("layer", LAYERS)
def test_a_backend_whose_kernels_take_no_offsets_gets_a_decomposition(layer):
    case = Layer(layer, WithoutOffsets("plain"), 1, 11, 5)
    nodes = [node for step in case.plan.steps for node in step.span.nodes]
    assert not any("offsets" in node.params.get("roles", ()) for node in nodes)
    case.check([0, 2, 8, 1, 0])


@pytest.mark.parametrize("layer", [wkv6, wkv4, conv])
@pytest.mark.parametrize(
    ("offsets", "fault"),
    [([0, 3, 2, 4], "got 2 after 3"), ([1, 2, 3, 4], "go from 1 to 4"), ([0, 1, 2, 3], "0 to 3")],
)
def test_offsets_must_rise_from_zero_to_the_number_of_tokens(layer, offsets, fault):
    case = Layer(layer, "numpy", 1, 4, 3)
    inputs, before = [np.ones((1, 4, *x)) for x in case.shapes], case.pool.read()
    with pytest.raises(gg.ShapeError, match=f"offsets must rise from 0 to 4; .*{fault}"):
        case.plan(**{f"x{at}": x for at, x in enumerate(inputs)}, slots=[0, 1, 2], offsets=offsets)
    assert np.array_equal(case.pool.read(), before)


@pytest.mark.parametrize(
    ("batch", "given", "fault"),
    [
        (2, {"offsets": [0, 1, 4]}, "first axis must have size 1"),
        (1, {"offsets": [0, 1, 4], "lengths": [1, 3]}, "not both"),
        (1, {"offsets": [0]}, r"must be \[sequences \+ 1\]"),
        (1, {"offsets": [[0, 1, 4]]}, r"must be \[sequences \+ 1\]"),
        (1, {"offsets": [0, 1, 2, 4]}, "state must have the shape"),
        (1, {"offsets": [0, 1, 4], "slots": [0]}, "slots must have the shape"),
        (1, {"offsets": [0, 4, 3]}, "they go from 0 to 3"),
    ],
)
@pytest.mark.parametrize("layer", [wkv7, scan, wkv4, conv])
def test_a_ragged_batch_that_does_not_fit_is_refused(layer, batch, given, fault):
    shapes, cells = LAYERS[layer]
    operands = [gg.const(np.ones((batch, 4, *x))) for x in shapes]
    with pytest.raises(gg.ShapeError, match=fault):
        gg.compile(layer(*operands, gg.const(np.ones((2, *cells))), **given), "numpy")
