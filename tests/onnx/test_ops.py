"""The ops: a sample of ONNX's node tests, and the cases that those leave out."""

import collections

import numpy as np
import pytest

from ggpy import onnx
from tests.onnx import node_tests
from tests.onnx.models import assert_agrees, model, normal


def verdicts(cases, backend):
    found = collections.defaultdict(list)
    for case in cases:
        result, why = node_tests.verdict(case, backend)
        found[result].append(f"{case.name}: {why}")
    assert found["wrong"] == []
    return found


def test_a_sample_of_the_node_tests_passes_or_is_refused(need):
    cases = sorted(node_tests.cases(), key=lambda case: case.name)  # making them takes seconds
    for backend, step in [("numpy", 19), ("cpu", 211)]:
        found = verdicts(cases[::step], need(backend))
        assert len(found["passed"]) > len(found["refused"])


@pytest.mark.slow
@pytest.mark.peer
def test_every_node_test_passes_or_is_refused(backend):
    assert len(verdicts(node_tests.cases(), backend)["passed"]) >= node_tests.AT_LEAST


@pytest.mark.parametrize("op", ["Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"])
def test_composed_functions_are_accurate_over_all_of_f32(op):
    sizes = np.concatenate(
        [np.geomspace(1e-30, 1e38, 400), np.linspace(0, 3, 300), [1, 89, np.inf]]
    )
    x = np.concatenate([sizes, -sizes, [np.nan]]).astype(np.float32)
    y = onnx.load(model(f"(float[n] x) => (float[n] y) {{ y = {op}(x) }}"), "cpu")(x=x)["y"]
    with np.errstate(all="ignore"):
        expected = getattr(np, op.replace("A", "arc").lower())(x.astype(float)).astype(np.float32)
    np.testing.assert_allclose(y, expected, rtol=2e-6)


@pytest.mark.parametrize(
    ("op", "constants"),
    [
        ("Conv<strides=[2, 1], pads=[1, 0, 2, 1], group=2>(x, w)", {"w": normal(6, 2, 3, 2)}),
        ('Conv<strides=[2, 2], auto_pad="SAME_LOWER">(x, w)', {"w": normal(2, 4, 3, 3)}),
        ("MaxPool<kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1>(x)", {}),
        ("AveragePool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(x)", {}),
        ('Resize<mode="linear">(x, "", scales)', {"scales": np.float32([1, 1, 2, 0.5])}),
        ('Pad<mode="reflect">(x, pads)', {"pads": [0, 0, 2, 1, 0, 0, 1, 3]}),
        ('Pad<mode="edge">(x, pads)', {"pads": [0, 0, 2, 1, 0, 0, 1, 3]}),
        ("Slice(x, from, to, axes, by)", {"from": [-2], "to": [-(2**63)], "axes": [3], "by": [-2]}),
        ("Tile(x, counts)", {"counts": [2, 1, 1, 3]}),
        ("Trilu<upper=0>(x)", {}),
        ("CumSum<reverse=1, exclusive=1>(x, axis)", {"axis": 2}),
        ("InstanceNormalization(x, w, w)", {"w": normal(4)}),
        ("BatchNormalization(x, w, w, w, variance)", {"w": normal(4), "variance": normal(4) ** 2}),
    ],
)
def test_images_of_any_size(op, constants):
    proto = model(f"(float[b, 4, h, w] x) => (float[?, ?, ?, ?] y) {{ y = {op} }}", **constants)
    loaded = onnx.load(proto, "numpy")
    for shape in [(1, 4, 6, 7), (2, 4, 9, 4)]:
        assert_agrees(loaded, proto, x=normal(*shape))


@pytest.mark.parametrize(("reduction", "function"), [("add", np.add), ("max", np.maximum)])
def test_a_scatter_combines_every_update_of_one_place(reduction, function):
    text = f"""(float[9, 2] x, int64[n, 1] ids, float[n, 2] rows) => (float[9, 2] y) {{
        y = ScatterND<reduction="{reduction}">(x, ids, rows)
    }}"""
    ids, rows, expected = (
        np.random.default_rng(0).integers(-3, 4, (70, 1)),
        normal(70, 2),
        normal(9, 2),
    )
    function.at(expected, ids[:, 0], rows)
    y = onnx.load(model(text), "numpy")(x=normal(9, 2), ids=ids, rows=rows)["y"]
    np.testing.assert_allclose(y, expected, atol=1e-5)


def test_a_shorter_sequence_of_a_batch_runs_as_it_would_alone():
    text = """(float[t, b, 3] x, int32[b] lengths) => (float[t, 2, b, 4] y, float[2, b, 4] h) {
        y, h = LSTM<direction="bidirectional", hidden_size=4>(x, w, r, "", lengths)
    }"""
    lstm, x = (
        onnx.load(model(text, w=normal(2, 16, 3), r=normal(2, 16, 4)), "numpy"),
        normal(5, 2, 3),
    )
    both, alone = lstm(x=x, lengths=[5, 3]), lstm(x=x[:3, 1:], lengths=[3])
    np.testing.assert_allclose(both["y"][:3, :, 1:], alone["y"], atol=1e-6)
    np.testing.assert_allclose(both["h"][:, 1:], alone["h"], atol=1e-6)
    assert alone["y"].all() and not both["y"][3:, :, 1].any()


def test_adding_zeros_costs_nothing_unless_they_broadcast():
    text = """(float[3] x) => (float[3] y, float[2, 3] z) {
        a = Add(few, x)
        y = Neg(a)
        z = Add(x, all)
    }"""
    proto = model(text, few=np.zeros(3, "f4"), all=np.zeros((2, 3), "f4"))
    loaded = onnx.load(proto, "numpy", fuse=False)
    assert_agrees(loaded, proto, x=normal(3))
    assert sorted(op for step in loaded.plan().steps for op in step.ops) == ["ADD", "NEG"]


def test_the_largest_value_may_be_nan_and_is_never_padding():
    text = """(float[1, 1, 4] x) => (float[1, 1, 3] y, int64[1, 1, 3] at, int64[1, 1, 1] top) {
        y, at = MaxPool<kernel_shape=[2], strides=[2], pads=[1, 1]>(x)
        top = ArgMax<axis=2>(x)
    }"""
    y, at, top = onnx.load(model(text), "numpy")(x=[[[-np.inf, 5, np.nan, 1]]]).values()
    np.testing.assert_array_equal(y.ravel(), [-np.inf, np.nan, 1])
    assert at.ravel().tolist() == [0, 2, 3] and top == 2
