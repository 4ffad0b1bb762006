"""A failure shrinks to the smallest shape that fails, and its script repeats it."""

import random
import runpy

import numpy as np
import pytest

import ggpy as gg
from ggpy_numpy import NumpyBackend
from ggpy_numpy.interpreter import interpret
from ggpy_tools.conformance import Result, Tester, cases_of, subjects
from ggpy_tools.conformance.catalogue import base_cases_of
from ggpy_tools.conformance.random_graphs import random_case
from ggpy_tools.conformance.script import script
from ggpy_tools.conformance.shrinking import Failure, family_of, shrunk

FAULTS = {}


def spoiled(span):
    def run(*operands):
        out, *others = map(np.array, interpret(span)(*operands))
        FAULTS.get(span.node.op, lambda out: None)(out)
        return out, *others

    return run


class Spoiled(gg.HostBackend):
    registry = gg.Registry()
    registry.runs(*NumpyBackend.registry.ops, kernel=spoiled)


def smallest(cases):
    tester = Tester(Spoiled("spoiled"))
    failure = next(Failure(case, x) for case in cases if (x := tester.test(case)).failed)
    family, _ = family_of(failure.case)
    return shrunk(failure, lambda sizes: tester.test(family.make(**sizes)))


def run(text, folder):
    (folder / "failure.py").write_text(text)
    runpy.run_path(folder / "failure.py")


def stops_after_100_rows(out):
    np.atleast_2d(out)[..., 100:, :] = 0


def loses_the_tail_of_a_long_row(out):
    if out.shape[-1] > 2000:
        out[..., out.shape[-1] // 8 * 8 :] = 0


@pytest.mark.parametrize(
    ("op", "fault", "params"),
    [
        (gg.exp, stops_after_100_rows, "x=f32[101,1]"),
        (gg.exp, loses_the_tail_of_a_long_row, "x=f32[1,2001]"),
        (gg.neg, lambda out: out.fill(1), "x=f32[1]"),
    ],
)
def test_a_failure_shrinks_to_the_least_size_that_fails(monkeypatch, op, fault, params):
    monkeypatch.setitem(FAULTS, op, fault)
    assert (
        smallest(reversed(cases_of(op)) if op is gg.exp else cases_of(op)).result.params == params
    )


def test_the_script_fails_on_the_same_element_until_the_kernel_is_right(monkeypatch, tmp_path):
    monkeypatch.setitem(FAULTS, gg.mul_mat, stops_after_100_rows)
    case, result = smallest(x for x in cases_of(gg.mul_mat) if "q4_k" in x.params and x.fast)
    assert [x.shape for x in case.operands.values()] == [(1, 256), (101, 256)]
    text = script(case, result, Spoiled("spoiled"))
    assert "ggpy_tools" not in text
    with pytest.raises(AssertionError) as error:
        run(text, tmp_path)
    assert result.message.partition("output ")[2] in str(error.value)
    monkeypatch.delitem(FAULTS, gg.mul_mat)
    run(text, tmp_path)


def test_a_random_graph_shrinks_to_the_move_that_fails(monkeypatch, tmp_path):
    monkeypatch.setitem(FAULTS, gg.tanh, lambda out: out.fill(3))
    cases = [random_case(number) for number in range(1, 4)]
    case, result = smallest(cases)
    assert ",moves=" in result.params
    with pytest.raises(AssertionError, match="Difference"):
        run(script(case, result, Spoiled("spoiled")), tmp_path)


def test_the_script_of_any_op_or_pattern_runs(tmp_path):
    choose, claims = random.Random(0).choice, Tester("numpy").claims
    cases = [choose(base_cases_of(subject)) for subject in subjects()]
    for case in (*cases, *map(random_case, range(8))):
        fault = Result("numpy", case.subject.name, case.params, message="it wrote past the end")
        if claims(case).supported:
            run(script(case, fault, "numpy"), tmp_path)
