"""`ggpy test-ops mutants` judges the suite, so it must count neither too much nor too little."""

import re

import pytest

import ggpy as gg
from ggpy.graph.op import OPS
from ggpy_tools import cli
from ggpy_tools.conformance.case import call
from ggpy_tools.conformance.mutants import hunt
from ggpy_tools.conformance.mutants.derive import candidates, mutants_of
from ggpy_tools.conformance.mutants.mutant import Mutant
from ggpy_tools.conformance.operands import Data


def only(op, fault):
    (mutant,) = mutants_of(op, re.compile(re.escape(fault) + "$"))
    return mutant


def neg_of(*shape):
    return call(gg.neg, x=Data(shape))


def test_every_op_has_faults_of_size_and_of_other_kinds():
    for op in OPS.values():
        kinds = {mutant.kind for mutant in candidates(op)}
        assert kinds >= {"cut off", "lost tail", "special path", "precision"}, op


def test_a_fault_that_changes_no_result_is_not_a_mutant():
    fault = "holds its result in f16"
    assert fault in [x.fault for x in candidates(gg.step)]  # 0 and 1 are exact in f16
    assert not mutants_of(gg.step, re.compile(fault))
    assert mutants_of(gg.exp, re.compile(fault))


def test_a_cut_off_axis_is_caught_only_by_a_case_that_crosses_its_limit():
    mutant = only(gg.neg, "writes only the first 65535 of rows")
    short = [neg_of(65535, 1), neg_of(2, 65536)]
    caught, reason = hunt.hunted(gg.neg, [mutant], short)[mutant]
    assert not caught and reason.startswith("no case has the shapes")
    cases = [neg_of(70000, 1), *short, neg_of(65536, 1)]
    assert hunt.hunted(gg.neg, [mutant], cases)[mutant] == (True, cases[-1].name)


@pytest.mark.parametrize(
    "fault",
    [
        "keeps x from the call before",
        "writes a whole vector of 4 at the end of its output",
        "uses its first operand as scratch memory",
    ],
)
def test_faults_outside_the_first_output_reach_the_tester(fault):
    mutant = only(gg.neg, fault)
    assert hunt.hunted(gg.neg, [mutant], [neg_of(3, 3)])[mutant][0]


def test_a_survivor_says_whether_the_values_or_the_limit_let_it_through():
    harmless = Mutant("test", "needs NaN", only(gg.neg, "gives 0 where NaN is right").run)
    slight = Mutant("test", "is slightly off", lambda launch: launch.right()[0] * (1 + 2e-7))
    found = hunt.hunted(gg.neg, [harmless, slight], [neg_of(3, 30)])
    assert found[harmless] == (False, "no case that reaches it has values that it gets wrong")
    assert not found[slight][0] and "within the limit" in found[slight][1]


def test_a_mutant_that_raises_is_an_error_and_no_catch():
    broken = Mutant("test", "raises", lambda launch: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        hunt.hunted(gg.neg, [broken], [neg_of(3)])


def ended(capsys, *words):
    with pytest.raises(SystemExit) as end:
        cli.main(["test-ops", "mutants", *words])
    return end.value.code, capsys.readouterr().out


def test_the_command_lists_survivors_and_fails_below_the_required_share(capsys, monkeypatch):
    monkeypatch.setattr(hunt, "cases_of", lambda op: [neg_of(3, 3)])
    code, out = ended(capsys, "-o", "neg", "-p", "65535 of rows|call before")
    assert code == 1 and "Mutants: FAIL, below 98%, 1/2 caught (50.0%)" in out
    assert "SURVIVED [cut off] writes only the first 65535 of rows" in out
    assert "wrong for: x=f32[2,65536,2]" in out


def test_the_command_shares_ops_among_processes(capsys):
    code, out = ended(capsys, "-o", "neg,abs", "-p", "call before", "-j", "2")
    assert code == 0 and "Mutants: OK, 2/2 caught" in out


def test_the_command_refuses_what_it_cannot_use(capsys):
    assert ended(capsys, "-b", "cpu")[0] == 2
    assert "is no op" in ended(capsys, "-o", "lerp")[0]
    assert "leave no mutant" in ended(capsys, "-o", "neg", "-p", "nothing")[0]
