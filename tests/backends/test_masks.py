"""Boolean masks select, and a masked score never reaches the result."""

import numpy as np
import pytest

import ggpy as gg
from ggpy_numpy import evaluate
from tests.graphs import compile_on

KEEP = np.tri(3, 4, dtype=bool)
SCORES = np.random.default_rng(0).standard_normal((2, 3, 4)).astype(np.float32)
WEIGHTS = np.exp(SCORES.astype(np.float64)) * KEEP
WEIGHTS /= WEIGHTS.sum(-1, keepdims=True)


def by_soft_max(mask, **options):
    return gg.soft_max(SCORES, mask, **options)


def by_attention(mask, **options):
    eye = np.eye(4, dtype=np.float32)[None, None]
    return gg.flash_attn_ext(SCORES[None], eye, eye, mask, 1.0, **options)[0].transpose(1, 0, 2)


ops = pytest.mark.parametrize("op", [by_soft_max, by_attention])


@ops
@pytest.mark.parametrize(
    "mask",
    [
        lambda: KEEP,
        lambda: KEEP.astype(np.int64),
        lambda: gg.const(KEEP.T, "f16").T,
        lambda: gg.const(lambda: KEEP, "f32", KEEP.shape),
        lambda: gg.state(KEEP),
        lambda: 1 - gg.const(~KEEP),
        lambda: gg.get_rows(KEEP[::-1], [2, 1, 0]) * gg.const(np.ones(4, bool)),
        lambda: gg.less(gg.arange(4), gg.arange(1, 4)[:, None]),
        lambda: gg.tri(np.ones((3, 4), np.int32), "lower_diag"),
        lambda: (KEEP - 1) * 10000,  # integers that are not flags are added
    ],
)
def test_a_boolean_mask_keeps_the_scores_where_it_is_true(op, mask):
    np.testing.assert_allclose(compile_on("numpy", op(mask()))(), WEIGHTS, 1e-5)


@ops
@pytest.mark.parametrize("max_bias", [0, 8])
def test_an_input_that_is_a_mask_takes_booleans_or_floats(backend, op, max_bias):
    y = op(gg.input("mask", (4, 3), "f16").T, max_bias=max_bias)
    plan = compile_on(backend, y)
    for mask in (KEEP.T, KEEP.T.tolist(), KEEP.T.astype(np.int64), np.where(KEEP.T, 0, -np.inf)):
        np.testing.assert_allclose(plan(mask=mask), WEIGHTS, 1e-5)
        np.testing.assert_allclose(evaluate(y, {"mask": mask}), WEIGHTS, 1e-5)


def test_booleans_that_a_graph_turns_into_a_mask_itself_stay_ones_and_zeros():
    plan = compile_on("numpy", by_soft_max((1 - gg.input("mask", (3, 4))) * -1e9))
    np.testing.assert_allclose(plan(mask=KEEP), WEIGHTS, 1e-5)


@pytest.mark.parametrize("build", [lambda x: by_soft_max(x) * x, lambda x: by_attention(1 - x)])
def test_booleans_that_would_be_added_to_scores_are_refused(build):
    with pytest.raises(gg.ShapeError, match="would hide nothing"):
        compile_on("numpy", build(gg.input("mask", (3, 4))))(mask=KEEP)


def test_a_state_of_floats_that_is_a_mask_refuses_booleans():
    mask = gg.state(np.zeros((3, 4)))
    by_soft_max(mask)
    with pytest.raises(gg.ShapeError, match="not booleans"):
        mask.write(KEEP)


@ops
@pytest.mark.parametrize(
    ("mask", "message"),
    [(0, "must be a tensor"), (0.125, "scale="), (gg.input("mask", 4, "i32"), "a mask of i32")],
)
def test_a_mask_that_may_mean_something_else_is_refused(op, mask, message):
    with pytest.raises(gg.ShapeError, match=message):
        op(mask)


@pytest.mark.parametrize("options", [{}, {"max_bias": 8, "sinks": np.full(2, -1e4)}])
def test_a_masked_score_may_hold_anything(backend, options):
    y = gg.soft_max(gg.input("x", SCORES.shape), np.where(KEEP, 0, -np.inf), **options)
    plan = compile_on(backend, y)
    for hidden in (np.nan, np.inf):
        np.testing.assert_allclose(plan(x=np.where(KEEP, SCORES, hidden)), WEIGHTS, 1e-5)


@pytest.mark.peer
@ops
def test_a_torch_mask_selects(op):
    mask = pytest.importorskip("torch").from_numpy(KEEP)
    np.testing.assert_allclose(compile_on("numpy", op(mask))(), WEIGHTS, 1e-5)
