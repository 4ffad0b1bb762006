import itertools
from dataclasses import replace

import numpy as np
import pytest

import ggpy as gg
from ggpy_numpy import NumpyBackend
from tests.ragged import LAYERS, Layer, conv, delta_net, scan, wkv4, wkv6, wkv7

FORMS = [
    *itertools.product([wkv7, wkv6, delta_net], ["recurrent", "chunked"]),
    *itertools.product([scan, wkv4, conv], [None]),
]


@pytest.mark.parametrize(("layer", "form"), FORMS)
def test_each_sequence_gets_what_it_gets_alone(backend, layer, form):
    sizes = (1, gg.dim("tokens", 100), gg.dim("sequences", 9), gg.dim("slots", 1000))
    case = Layer(layer, backend, *sizes, form=form, precision="exact")
    assert not case.plan.has_fixed_shapes
    for lengths in ([1, 0, 37, 7, 8, 17], [100], [1], [7], [0, 8], [1] * 9, [9, 16, 8] * 3):
        case.check(lengths)


@pytest.mark.parametrize(("layer", "form"), [*FORMS[:2], *FORMS[-4:]])
def test_one_plan_serves_padded_batches_of_any_size(tuned_backend, layer, form):
    sequences = gg.dim("sequences", 9)
    for tokens, counts in [(1, [1]), (gg.dim("tokens", 40), [1, 7, 8, 40])]:
        case = Layer(layer, tuned_backend, sequences, tokens, form=form, precision="exact")
        assert not case.plan.has_fixed_shapes
        for count, batch in itertools.product(counts, [1, 4]):
            case.check([count] * batch)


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


@pytest.mark.parametrize(("layer", "form"), [(wkv7, "recurrent"), (wkv7, "chunked"), (conv, None)])
def test_a_ragged_layer_fuses_as_a_padded_one_does(tuned_backend, layer, form):
    sizes = (1, gg.dim("tokens", 100), gg.dim("sequences", 9), gg.dim("slots", 1000))
    padded = Layer(layer, tuned_backend, 1, 100, form=form, precision="exact").plan
    ragged = Layer(layer, tuned_backend, *sizes, form=form, precision="exact").plan
    assert [(x.ops, x.form) for x in ragged.steps] == [(x.ops, x.form) for x in padded.steps]
    assert len(ragged.steps) == (1 if form else 3)
