"""The delta rule in plain ops, against the rule applied a token at a time."""

import pytest

from tests.ops.primitives import primitives
from tests.recurrences import GATES, Recurrence, forms_of

LIMIT = 1e-11


def decomposed(case, backend):
    plan = case.compile(backend, form="decomposed")
    ops = {op for step in plan.steps for op in step.ops}
    assert forms_of(plan) == ["decomposed"] and "GATED_DELTA_NET" not in ops
    return plan, ops


@pytest.mark.parametrize("rule", ["gdn", "kda"])
def test_every_backend_runs_it_on_slots_and_lengths_for_any_decay(backend, rule):
    for gate in GATES:
        case = Recurrence(rule, (3, 150, 4, 16), gate, key_heads=2, lengths=[150, 0, 70])
        plan, ops = decomposed(case, backend)
        assert {"SOLVE_TRI", "TRI", "MUL_MAT"} <= ops
        assert case.error(plan) < LIMIT, gate


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("rule", ["gdn", "kda"])
def test_key_heads_are_shared_in_either_order_without_a_repeat(rule, grouped):
    case = Recurrence(rule, (2, 70, 6, 8), key_heads=2, grouped=grouped)
    plan, ops = decomposed(case, "numpy")
    assert "REPEAT" not in ops
    assert case.error(plan) < LIMIT


@pytest.mark.parametrize("tokens", [1, 2, 3, 32, 64, 65, 128])
@pytest.mark.parametrize("rule", ["gdn", "kda"])
def test_it_takes_any_number_of_tokens(rule, tokens):
    case = Recurrence(rule, (1, tokens, 2, 5), "mixed")
    assert case.error(decomposed(case, "numpy")[0]) < LIMIT


def test_a_backend_without_the_op_takes_a_long_input_in_chunks():
    short, long = (Recurrence("gdn", (1, tokens, 2, 8)) for tokens in (64, 640))
    plans = [case.compile(primitives) for case in (short, long)]
    assert len(plans[1].steps) - len(plans[0].steps) < (640 - 64) / 4
    assert long.error(plans[1]) < LIMIT
