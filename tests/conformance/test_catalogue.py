import subprocess
import sys

import numpy as np
import pytest

import ggpy as gg
from ggpy.graph import dtypes
from ggpy.graph.op import OPS
from ggpy.graph.walk import topological
from ggpy_cuda import CudaBackend
from ggpy_patterns import lerp, recurrence_program
from ggpy_tools.conformance import cases_of, subjects
from ggpy_tools.conformance.catalogue import speed_cases_of
from ggpy_tools.conformance.compare import RECURRENCE_LIMIT, difference, limit_for, measures
from ggpy_tools.conformance.support import Claims


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_every_op_has_cases_that_hold_it(op):
    for cases in (cases_of(op), speed_cases_of(op)):
        assert any(x.op is op for case in cases for x in topological(case.build().results))


def test_there_are_thousands_of_cases_and_fifty_for_each_recurrence():
    assert sum(len(cases_of(subject)) for subject in subjects()) >= 5000
    assert min(len(cases_of(op)) for op in gg.ops_of("recurrence")) >= 50


def test_every_declared_pattern_has_cases_and_near_misses():
    patterns = [subject for subject in subjects() if subject.name not in OPS]
    assert {"lerp", "rwkv_rk", "row_program", "recurrence_program"} <= {x.name for x in patterns}
    for pattern in patterns:
        assert {case.near_miss for case in cases_of(pattern)} == {True, False}, pattern
        assert speed_cases_of(pattern)


def test_every_weight_type_is_multiplied_in_both_precisions_by_few_rows_and_many():
    plain = [case for case in cases_of(gg.mul_mat) if len(case.operands["x"].shape) == 2]
    found = {(x.operands["w"].dtype, x.precision, x.operands["x"].shape[0]) for x in plain}
    for dtype in dtypes.BLOCKS.keys() - {"i32"}:
        assert {(dtype, p, rows) for p in ("fast", "exact") for rows in (1, 3, 33)} <= found


def test_a_seed_and_a_name_settle_the_values():
    first, second, *_ = cases_of(lerp)
    draws = [case.generator(seed).random() for case, seed in [(first, 0), (first, 1), (second, 0)]]
    assert len(set(draws)) == 3
    assert first.generator(0).random() == draws[0]


def test_the_limits_are_ggmls_or_tighter():
    x = gg.input("x", (1, 2, 4, 4))
    assert limit_for([gg.rms_norm(x, 0.1)], fast=True) <= 1e-7
    assert limit_for([gg.soft_max(x)], fast=True) <= 1e-6
    for product in (gg.mul_mat(x, x), gg.flash_attn_ext(x, x, x)):
        assert limit_for([product], fast=True) <= 5e-4
        assert limit_for([product], fast=False) < 4e-8  # what rounding to f16 costs


@pytest.mark.parametrize(
    ("actual", "expected", "nmse", "worst"),
    [
        ([3.0, 4.5], [3.0, 4.0], 0.01, "[1] is 4.5, not 4"),
        ([np.nan, np.inf, 1], [np.nan, 1e300, 1], 0, ""),
        ([np.nan, 9], [0, 1], np.inf, "[0] is nan, not 0"),
        ([1.0, 0], [1, np.nan], np.inf, "[1] is 0, not nan"),
        ([np.inf], [-np.inf], np.inf, "[0] is inf, not -inf"),
        ([1e-9], [0.0], np.inf, "[0] is 1e-09, not 0"),
        ([10**6, 1], [10**6, 2], np.inf, "[1] is 1, not 2"),
    ],
)
def test_a_difference_names_its_worst_element(actual, expected, nmse, worst):
    assert difference(np.array(actual), np.array(expected))[:2] == (nmse, worst)


def test_a_huge_value_hides_no_error_beside_it():
    actual, expected = np.array([1e12, 2.0]), np.array([1e12, 1.0])
    assert difference(actual, expected).nmse < 1e-7
    assert difference(actual, expected, each=True).nmse == 1


@pytest.mark.parametrize("limit", [1e-9, 1e-7, 5e-4])
def test_one_wrong_element_fails_whatever_the_mean_error(limit):
    expected = np.random.default_rng(0).standard_normal((1000, 500))
    expected[:999] *= 1e3  # rows that dwarf the wrong one
    noisy = expected * (1 + limit**0.5 / 2)
    assert difference(noisy, expected).excess(limit) < 1
    noisy[999, 7] += 1
    found = difference(noisy, expected)
    assert found.nmse < limit
    assert found.excess(limit) > 1
    assert found.worst.startswith("[999, 7] is ")


NEW_OP_AND_PATTERN = """
import ggpy as gg, ggpy_patterns
from ggpy.graph.ops.elementwise import unary

softsign = unary("softsign", lambda m, x: x / (1.0 + m.abs(x)))

@gg.pattern
def soft_gate(x, gate, *, floor=0.5):
    return x * (softsign(gate) + floor)

ggpy_patterns.NAMED += (soft_gate,)
"""

CHECK = """
import sys
from ggpy_tools.conformance import Tester, cases_of, subjects
from ggpy_tools.conformance.sampling import sampled

for subject in (softsign, soft_gate):
    assert subject in subjects()
    cases = sampled(cases_of(subject), seed=0, sized=0.05)
    print(sum(result.passed is True for result in map(Tester(sys.argv[1]).test, cases)), len(cases))
"""


def test_a_new_op_and_a_new_pattern_reach_a_backend_and_get_their_cases(backend):
    # In a process of its own, since backends read the tables of ops and patterns as they load.
    command = [sys.executable, "-c", NEW_OP_AND_PATTERN + CHECK, backend]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    (op_passed, op_cases), (passed, cases) = (map(int, x.split()) for x in lines.splitlines())
    assert op_passed == op_cases >= 40
    assert passed == cases >= 25


def test_a_row_of_a_recurrence_that_cancels_keeps_its_rounding_but_may_not_be_lost():
    case = next(x for x in cases_of(gg.gated_delta_net) if x.fast and not x.tolerance)
    measure, _ = measures(case, case.build())
    expected = np.ones((100, 64))
    expected[7] = 1e-3
    rounded, lost = expected + 1e-5, expected * (expected == 1)
    assert difference(rounded, expected).excess(RECURRENCE_LIMIT) > 1
    assert difference(rounded, expected, **measure).excess(RECURRENCE_LIMIT) < 1
    assert difference(lost, expected, **measure).excess(RECURRENCE_LIMIT) > 1


def test_a_pattern_is_not_supported_where_its_op_runs_decomposed():
    claims, cases = Claims("cuda", CudaBackend), cases_of(recurrence_program, CudaBackend)
    fits, too_wide = (next(x for x in cases if f",{n},{n}]" in x.params) for n in (256, 257))
    assert claims(fits).supported
    assert claims(too_wide) == (False, "its RWKV_WKV7 runs decomposed")
