"""Plans with run-time sizes, against NumPy."""

import logging
import pickle

import numpy as np
import pytest

import ggpy as gg
from ggpy.graph import limits
from ggpy.runtime.budget import Budget, NoRoomError
from ggpy.runtime.discovery import backend as opened

RNG = np.random.default_rng(0)
TOKENS, BATCH = gg.dim("tokens", 200), gg.dim("batch", 5)
W = RNG.standard_normal((48, 32)).astype(np.float32) / 6


def soft_max(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def attention(x, softmax):
    heads = x.reshape(x.shape[0], x.shape[1], 2, 16).transpose(0, 2, 1, 3)
    return softmax(heads @ heads.mT * 0.1) @ heads


def patched(x):
    x = x.copy()
    x[:, 1::2] = 7
    return x


def differences(x, join):
    return join(x[:, :1], x[:, 1:] - x[:, :-1])


GRAPHS = {
    "matmul": (
        lambda x: gg.silu(gg.mul_mat(W, gg.rms_norm(x, 0.0))),
        lambda x: (y := x / np.sqrt((x * x).mean(-1, keepdims=True)) @ W.T) / (1 + np.exp(-y)),
    ),
    "along the dim": (
        lambda x: gg.soft_max(x.mT) - gg.mean(x.mT) + gg.sum(x) / x.size,
        lambda x: soft_max(x.mT) - x.mT.mean(-1, keepdims=True) + x.mean(),
    ),
    "attention": (lambda x: attention(x, gg.soft_max), lambda x: attention(x, soft_max)),
    "slices": (
        lambda x: differences(x, lambda a, b: gg.concat(a, b, 1)) * x[:, -1:] + x[:, ::-1],
        lambda x: differences(x, lambda *a: np.concatenate(a, 1)) * x[:, -1:] + x[:, ::-1],
    ),
    "rolled": (
        lambda x: gg.concat(x[:, -3:], x[:, :-3], 1) + x,
        lambda x: np.concatenate([x[:, -3:], x[:, :-3]], 1) + x,
    ),
    "positions": (
        lambda x: gg.set(x, 7.0, np.s_[:, 1::2]) * gg.arange(TOKENS)[:, None] + TOKENS,
        lambda x: patched(x) * np.arange(x.shape[1])[:, None] + x.shape[1],
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_one_plan_serves_every_size_and_compiles_nothing_more(backend, name, caplog):
    build, reference = GRAPHS[name]
    plan = gg.compile(
        build(gg.input("x", (BATCH, TOKENS, 32))), backend, precision="exact", fallback=False
    )
    assert not plan.has_fixed_shapes
    caplog.set_level(logging.INFO, "ggpy.compile")
    caplog.clear()
    for batch, tokens in [(2, 33), (1, 1), (5, 200), (3, 2), (1, 64), (2, 129), (2, 33)]:
        x = RNG.standard_normal((batch, tokens, 32)).astype(np.float32)
        np.testing.assert_allclose(plan(x=x), reference(x.astype(float)), rtol=2e-5, atol=2e-5)
    assert not caplog.messages


def test_empty_tensors_give_what_numpy_gives(backend):
    x = gg.input("x", (TOKENS, 8))
    plan = gg.compile([x * 2, gg.sum_rows(x.T), gg.sum(x[2:])], backend)
    for values in (np.ones((0, 8)), np.ones((2, 8)), np.ones((3, 8))):
        doubled, columns, rest = plan(x=values)
        assert np.array_equal(doubled, values * 2) and rest == values[2:].sum()
        assert np.array_equal(columns[:, 0], values.sum(0))


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (
            (201, 4),
            (402,),
            r"input 'a' of shape \(201, 4\): the dim 'tokens' is 201, past its bound of 200",
        ),
        ((4, 4), (9,), r"input 'b' and input 'a' disagree on the dim 'tokens'"),
        ((4, 5), (8,), r"input 'a': expected the shape \(tokens, 4\), got \(4, 5\)"),
        ((4,), (8,), r"input 'a': expected the shape"),
        ((3, 4), (6,), r"with tokens = 3, an index names place 3 of an axis of 3"),
    ],
)
def test_sizes_that_do_not_fit_are_refused_by_name(a, b, message):
    outputs = [gg.input("a", (TOKENS, 4))[3] + 1, -gg.input("b", (TOKENS * 2,))]
    with pytest.raises(gg.ShapeError, match=message):
        gg.compile(outputs, "numpy")(a=np.ones(a), b=np.ones(b))


def test_ids_are_checked_against_the_size_of_the_call():
    plan = gg.compile(
        gg.get_rows(gg.input("x", (TOKENS, 1)), gg.input("ids", (BATCH,), "i32")), "numpy"
    )
    assert plan(x=[[1], [2], [3]], ids=[2, 0]).tolist() == [[3], [1]]
    with pytest.raises(gg.ShapeError, match="must be from 0 to 1; got 2"):
        plan(x=[[1], [2]], ids=[2, 0])


def test_a_dim_needs_one_meaning_and_an_input_that_gives_it():
    with pytest.raises(gg.ShapeError, match="gives the dim 'tokens'"):
        gg.compile(gg.arange(TOKENS), "numpy")
    with pytest.raises(gg.ShapeError, match="two dims are named 'tokens'"):
        gg.compile([gg.input("a", (TOKENS,)), gg.input("b", (gg.dim("tokens", 9),))], "numpy")


class Old(gg.HostBackend):
    """Written when all shapes were numbers."""

    registry = gg.Registry()
    registry.runs(
        gg.neg, kernel=lambda span: lambda x: -x.reshape(tuple(map(int, span.node.shape)))
    )


def test_a_backend_that_knows_no_dims_gets_fixed_shapes():
    plan = gg.compile(-gg.input("x", (TOKENS,)), Old("old"), fallback=False)
    assert [plan(x=np.ones(size)).tolist() for size in (1, 3)] == [[-1], [-1, -1, -1]]
    assert plan.has_fixed_shapes and [x.backend for x in plan.steps] == ["old"]


def test_a_plan_at_some_sizes_explains_and_profiles_those():
    plan = gg.compile(gg.exp(gg.input("x", (TOKENS, 4096))), "cpu")
    few = plan.at(tokens=2)
    assert (
        few.steps[0].span.node.shape == few.profile(repeats=1).steps[0].span.node.shape == (2, 4096)
    )
    assert few.steps[0].seconds < plan.steps[0].seconds / 20
    assert few.explain().endswith("with tokens = 2") and plan.dims == {"tokens": 200}


def counting_table(backend, budget=None):
    table = gg.state(np.zeros((2, 1024)), rows=gg.dim("rows", 1 << 16))
    ids = gg.input("ids", (BATCH,), "i32")
    rows = gg.get_rows(table, ids) + 1
    updates = {table: gg.set_rows(table, rows, ids)}
    return table, gg.compile(rows[:, 0], backend, updates=updates, budgets=budget)


def test_a_state_grows_under_its_plan_without_a_copy_through_the_host(backend, monkeypatch):
    table, plan = counting_table(backend)
    plan(ids=[1])
    with pytest.raises(gg.ShapeError, match="from 0 to 1; got 2"):
        plan(ids=[2])
    device, memory = opened(backend), table.buffer(opened(backend)).memory
    for rows in (3, 2000):
        with monkeypatch.context() as patch:
            patch.setattr(device, "write", None)
            table.grow(rows)
        assert plan(ids=[rows - 1, 0]).tolist() == [1, 1 + (rows > 3)]
    assert table.read()[:, 5].tolist() == [2, 1, 1, *[0] * 1996, 1]
    assert (table.buffer(device).memory is memory) == bool(device.growth_bytes)
    assert pickle.loads(pickle.dumps(table)).read(np.s_[:3, 0]).tolist() == [2, 1, 1]


def test_growth_is_charged_to_the_budget_and_a_refusal_changes_nothing():
    budget = Budget("numpy", {"numpy": 1 << 20})
    table, plan = counting_table("numpy", budget)
    budget.grow([table], 200)
    with pytest.raises(NoRoomError):
        budget.grow([table], 300)
    assert table.rows == 200 and plan(ids=[199]).tolist() == [1]


def test_plans_that_share_a_budget_share_an_arena(backend):
    budget = Budget(backend, {backend: 4 << 20})
    plans = [
        gg.compile(gg.fill((rows, 1024), 1.0) * gg.input("x", ()), backend, budgets=budget)
        for rows in (100, 400, 400, 300)
    ]
    assert [plan(x=at).sum() / 1024 for at, plan in enumerate(plans, 1)] == [100, 800, 1200, 1200]


def test_another_scalar_compiles_nothing(tuned_backend, caplog):
    x, ids = gg.input("x", (4, 64)), gg.input("ids", (4, 64), "i32")
    values = {"x": RNG.standard_normal((4, 64)), "ids": np.arange(256).reshape(4, 64)}
    for at, number in enumerate((0.7, 1.0, 1.5)):
        if at == 1:
            caplog.set_level(logging.INFO, "ggpy.compile")
        clipped = gg.clamp(gg.scale(x, number + 2), -number, 9) / (number + 5)
        outputs = [gg.soft_max(clipped, scale=number + 3), ids + (at + 2**25)]
        weights, shifted = gg.compile(outputs, tuned_backend)(**values)
        scores = (values["x"] * (number + 2)).clip(-number, 9) / (number + 5) * (number + 3)
        np.testing.assert_allclose(weights, soft_max(scores), rtol=1e-5)
        assert np.array_equal(shifted, values["ids"] + at + 2**25)
    assert not caplog.messages


def test_ids_that_follow_from_the_sizes_are_checked_once_for_each(monkeypatch):
    checked, check = [], limits.check
    monkeypatch.setattr(limits, "check", lambda *given: checked.append(check(*given)))
    table, places = gg.const(np.eye(5)), gg.arange(TOKENS, dtype="i32")
    ids = gg.input("ids", TOKENS, "i32")
    plan = gg.compile(gg.get_rows(table, places) + gg.get_rows(table, ids + 1), "numpy")
    for _ in range(3):
        np.testing.assert_array_equal(plan(ids=[-1, 0]), 2 * np.eye(5)[:2])
    assert len(checked) == 1 + 3
    for wrong in ([0, 4], [0] * 6, [0] * 6):
        with pytest.raises(gg.ShapeError, match="from 0 to 4; got 5"):
            plan(ids=wrong)
