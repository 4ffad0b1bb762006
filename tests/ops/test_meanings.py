"""What ops promise beyond ggml, against plain NumPy."""

import math

import numpy as np
import pytest

import ggpy as gg
from ggpy import llm
from ggpy_numpy import NumpyBackend, evaluate
from tests.measures import nmse
from tests.ops.examples import EXAMPLES, TIED, TRIANGULAR, call, delta_operands, ids, normal
from tests.ops.primitives import primitives


def run(example, backend):
    outputs, inputs = example.graph()
    return gg.compile(outputs, backend, fallback=False, precision="exact")(**inputs)


@pytest.mark.parametrize(
    ("op", "exact", "limit"),
    [
        (gg.expm1, np.expm1, 1e-6),
        (gg.softplus, lambda x: np.logaddexp(0, x), 2e-6),
        # In the tail, rounding x * x to f32 already costs x * x / 2 half-ulps, several times.
        (gg.gelu_erf, np.vectorize(lambda x: x / 2 * math.erfc(-x / math.sqrt(2))), 1e-5),
    ],
    ids=["expm1", "softplus", "gelu_erf"],
)
def test_composed_functions_keep_their_relative_accuracy(op, exact, limit, backend):
    sizes = np.geomspace(1e-12, 8, 2000, dtype=np.float32)
    x = np.stack([sizes, -sizes])
    np.testing.assert_allclose(run(call(op, x), backend)[0], exact(x.astype(float)), rtol=limit)


def test_round_takes_halves_away_from_zero(backend):
    x = np.float32([0.5, -0.5, 2.5, 0.49999997, 2**23 + 1, -np.inf, np.nan])
    expected = [1, -1, 3, 0, 2**23 + 1, -np.inf, np.nan]
    np.testing.assert_array_equal(run(call(gg.round, x), backend)[0], expected)


def test_sorting_is_stable_and_puts_nan_last(backend):
    def orders(x):
        return gg.argsort(x), gg.argsort(x, "desc"), gg.top_k(x, 3), gg.argmax(x[:, :5])

    up, down, top, first = (x.tolist() for x in run(call(orders, TIED), backend))
    assert up == [[4, 8, 9, 0, 7, 2, 3, 5, 1, 6], list(range(10))]
    assert down == [[5, 2, 3, 0, 7, 8, 9, 4, 1, 6], list(range(10))]
    assert (top, first) == ([[5, 2, 3], [0, 1, 2]], [2, 0])


def test_set_assigns_as_numpy_does(backend):
    a, b = EXAMPLES["set in steps"].arrays
    expected = a.copy()
    expected[..., 1::3, ::-3] = b
    np.testing.assert_array_equal(run(EXAMPLES["set in steps"], backend)[0], expected)


def test_swiglu_clamp_holds_the_gate_from_above_and_up_from_both_sides(backend):
    gate, up = np.float32([5, -5, 1]), np.float32([-9, 9, 1])
    (actual,) = run(call(gg.swiglu_clamp, gate, up, limit=2), backend)
    held = np.array([2, -5, 1])
    assert nmse(actual, held / (1 + np.exp(-held)) * [-2, 2, 1]) < 1e-12


@pytest.mark.parametrize("left", [True, False])
@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize("uni", [True, False])
def test_solve_tri_solves_each_form(left, lower, uni, backend):
    b = normal(6, 6)
    a = np.tril(TRIANGULAR) if lower else np.triu(TRIANGULAR)
    a = np.where(np.eye(6) * uni, 1, a.astype(float))
    (x,) = run(call(gg.solve_tri, TRIANGULAR, b, left=left, lower=lower, uni=uni), backend)
    assert nmse(a @ x if left else x @ a, np.stack([b, b])) < 1e-12


def test_grouped_key_heads_serve_neighbouring_value_heads(backend):
    q, k, *rest = delta_operands(key_heads=2, gate=1, slots=2)
    expected = evaluate(gg.gated_delta_net(q.repeat(2, 2), k.repeat(2, 2), *rest))
    results = run(call(gg.gated_delta_net, q, k, *rest, grouped=True), backend)
    assert all(nmse(*pair) < 1e-11 for pair in zip(results, expected, strict=True))


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)], ids=["time last", "channels last"])
def test_a_convolution_fed_in_padded_pieces_equals_one_of_the_whole(axes, backend):
    whole, taps = normal(2, 10, 9), normal(10, 4)
    start = np.zeros((3, 10, 3), np.float32)
    start[1] = np.nan
    pool, x = gg.state(start.transpose(axes)), gg.input("x", (2, 10, 5))
    slots, lengths = gg.input("slots", 2, "i32"), gg.input("lengths", 2, "i32")
    out, state = gg.ssm_conv(x, taps, pool.transpose(axes), slots=slots, lengths=lengths)
    plan = gg.compile(out, backend, updates={pool: state.transpose(axes)}, fallback=False)
    assert plan.steps[-1].ops[-1] == "SET_ROWS"  # and no copy of the pool follows
    expected = [[np.convolve(row, tap[::-1]) for row, tap in zip(one, taps)] for one in whole]
    done = [0, 0]
    for counts in ([5, 1], [0, 5], [4, 3]):
        piece = np.full(x.shape, np.nan)
        for at, count in enumerate(counts):
            piece[at, :, :count] = whole[at, :, done[at] : done[at] + count]
        for at, rows in enumerate(plan(x=piece, slots=[2, 0], lengths=counts)):
            wanted = np.transpose(expected[at])[done[at] : done[at] + counts[at]]
            assert nmse(rows, np.pad(wanted, ((0, 5 - counts[at]), (0, 0)))) < 1e-12
            done[at] += counts[at]
    kept = pool.read().transpose(axes)
    np.testing.assert_array_equal(kept, [whole[1, :, -3:], start[1], whole[0, :, -3:]])


def test_evaluate_reads_consts_states_and_quantised_weights_in_float64():
    values = np.arange(-127, 127, 8.0)[None] * [[1], [-2]]  # whole steps of q8_0
    w, state = gg.const(values, "q8_0"), gg.state(np.full(32, 1e-12, np.float32))
    y = gg.mul_mat(w, gg.input("x", 32) + state)
    actual = evaluate(y, {"x": np.ones(32)})
    np.testing.assert_allclose(actual, values.sum(1) * (1 + 1e-12), rtol=1e-14)


def experts(x):
    chosen = gg.top_k(gg.mul_mat(normal(6, 32), x), 2)
    gate, up, down = (gg.const(normal(6, 32, 32, scale=0.2), "q8_0") for _ in range(3))
    hidden = gg.swiglu(*(gg.mul_mat_id(w, x[:, None], chosen) for w in (gate, up)))
    return gg.mul_mat_id(down, hidden, chosen)


def test_routing_is_never_fetched_from_the_device():
    class Counting(NumpyBackend):
        reads = 0

        def read(self, buffer):
            self.reads += 1
            return super().read(buffer)

    device = Counting("counting")
    run(call(experts, normal(3, 32)), device)
    assert device.reads == 1
    with pytest.raises(gg.ShapeError, match="mul_mat_id: ids must be from 0 to 3; got 4"):
        run(
            call(lambda x: gg.mul_mat_id(normal(4, 2, 5), x, gg.top_k(x, 5)[0]), normal(1, 5)),
            device,
        )


@pytest.mark.parametrize("tokens", [1, 20])
def test_the_gate_and_up_experts_share_a_launch(tokens, tuned_backend):
    outputs, inputs = call(experts, normal(tokens, 32)).graph()
    plan = gg.compile(outputs, tuned_backend, fallback=False, precision="exact")
    assert ["MUL_MAT_ID", "MUL_MAT_ID", "SWIGLU"] in [step.ops[-3:] for step in plan.steps]
    assert nmse(plan(**inputs)[0], evaluate(outputs, inputs)[0]) < 1e-11


def test_a_delta_net_with_fewer_key_heads_takes_in_its_norms(tuned_backend):
    def layer(q, k, v, g, beta, state):
        q, k = gg.l2_norm(gg.silu(q), 1e-6), gg.l2_norm(gg.silu(k), 1e-6)
        beta = gg.sigmoid(beta)
        out, state = gg.gated_delta_net(q, k, v, -gg.softplus(g), beta, state, slots=ids(1, 0))
        return gg.rms_norm(out, 1e-6), state

    outputs, inputs = call(layer, *delta_operands(key_heads=2, gate=1, slots=2)).graph()
    plan = gg.compile(outputs, tuned_backend, fallback=False, precision="exact")
    assert [step.pattern for step in plan.steps] == ["recurrence_program"]
    assert all(nmse(*pair) < 1e-11 for pair in zip(plan(**inputs), evaluate(outputs, inputs)))


@pytest.mark.parametrize("name", ["rwkv7", "llama"])
def test_a_backend_of_primitives_runs_a_model(name, shared):
    path = shared / "models" / "gguf" / f"{name}.gguf"
    expected = np.load(path.with_suffix(".npz"))
    sequence = llm.load(path, backend=primitives, fallback=False, precision="exact").sequence()
    pieces = np.split(expected["tokens"][:12], [11])
    logits = np.concatenate([sequence.feed(piece.tolist(), logits="all") for piece in pieces])
    assert nmse(logits, expected["logits"][:12]) < 1e-8
