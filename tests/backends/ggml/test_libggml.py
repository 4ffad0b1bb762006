"""The ggml backend on conda-forge's libggml 0.12, in the folder that GGPY_GGML_LIB names."""

import csv
import io
import re
from pathlib import Path

import numpy as np
import pytest

import ggpy as gg
from ggpy.graph.op import OPS
from ggpy.graph.walk import topological
from ggpy.runtime import discovery
from ggpy_ggml import GgmlBackend
from ggpy_ggml.ops import TRANSLATIONS
from ggpy_numpy import evaluate
from ggpy_tools import cli
from ggpy_tools.conformance import Tester
from ggpy_tools.conformance.case import call
from ggpy_tools.conformance.operands import Data
from tests.measures import nmse
from tests.ops.examples import EXAMPLES

pytestmark = pytest.mark.peer

PAGE = (Path(__file__).parents[3] / "docs/backends/ggml.md").read_text(encoding="utf-8")
DIFFERENCES = re.findall(r"^\|([^|]*)\| `(gg\..*)` \| `(.*)` \| `(.*)` \|$", PAGE, re.M)
NOT_IN_GGML = {
    *("MAXIMUM", "LESS", "EQUAL", "WHERE", "MAX_ROWS", "SSM_CONV_STATE", "RWKV_WKV4"),
    *("PAGED_ATTN", "ERF", "POW", "FMOD"),
    *("SWIGLU_CLAMP", "COL2IM_1D", "LIGHTNING_INDEXER"),  # which are newer than this libggml
    *("DSV4_HC_PRE", "DSV4_HC_POST", "DSV4_HC_COMB"),
}


@pytest.fixture
def ggml(need):
    return discovery.backend(need("ggml"))


def test_a_sample_of_the_suite_passes_on_every_op_that_ggml_has(ggml, capsys):
    with pytest.raises(SystemExit) as end:
        cli.main(["test-ops", "-b", "ggml", "-t", "2", "--sample", "40", "--output", "csv"])
    out, errors = capsys.readouterr()
    assert not end.value.code, errors
    rows = csv.DictReader(io.StringIO(out))
    passed = {
        x["op_name"] for x in rows if x["passed"] == "1" and "decomposed" not in x["error_message"]
    }
    assert passed >= OPS.keys() - NOT_IN_GGML
    assert len(passed) >= 70


def test_the_reference_gives_what_ggml_gives_to_rounding(ggml):
    """Closer than the suite asks, on the calls with which the decompositions are tested."""
    compared = set()
    for name, example in EXAMPLES.items():
        if "ties" in name:  # which ggml orders otherwise
            continue
        outputs, inputs = example.graph()
        ops = {x.op.name for x in topological(outputs)}
        try:
            plan = gg.compile(outputs, ggml, fallback=False, threads=1)
        except gg.BackendError:
            continue
        compared |= ops & {op for step in plan.steps for op in step.ops}
        in_f16 = ops & {"GELU", "GELU_QUICK", "GEGLU", "GEGLU_QUICK"}
        for actual, expected in zip(plan.run(inputs), evaluate(outputs, inputs), strict=True):
            assert nmse(actual, expected) < (1e-6 if in_f16 else 1e-10), name
    assert len(compared) >= 70


@pytest.mark.parametrize(("case", "theirs", "ours"), [row[1:] for row in DIFFERENCES])
def test_each_documented_difference_is_real(ggml, case, theirs, ours):
    def c(values, dtype="f32"):
        return gg.const(np.array(values, float), dtype)

    result = eval(case, {"gg": gg, "np": np, "c": c, "nan": np.nan, "inf": np.inf})
    actual = gg.compile(result, ggml, fallback=False, threads=1)()
    for values, documented in ((actual, theirs), (evaluate(result), ours)):
        np.testing.assert_allclose(values.ravel(), list(map(float, documented.split(","))), 1e-6)


def test_the_documented_differences_are_the_declared_ones(ggml):
    documented = {row[0].strip().lower() for row in DIFFERENCES} - {""}
    assert documented == {x.reason.lower() for x in ggml.registry.allowances}


def test_an_assert_fails_one_case_and_the_next_one_runs(ggml, monkeypatch):
    def negative_eps(program, node):  # which ggml checks only as it computes
        return program.rms_norm(program.operand(node.inputs[0]), -1.0)

    def too_few_values(program, node):  # and this, as it builds the graph
        return program.reshape_1d(program.operand(node.inputs[0]), 7)

    monkeypatch.setitem(TRANSLATIONS, gg.neg, negative_eps)
    monkeypatch.setitem(TRANSLATIONS, gg.abs, too_few_values)
    tester = Tester(GgmlBackend("ggml"), threads=1)
    ran, asked, after = (tester.test(call(op, x=Data((3, 8)))) for op in (gg.neg, gg.abs, gg.exp))
    assert ran.failed and "GGML_ASSERT(eps >= 0.0f) failed" in ran.message
    assert not asked.supported and "GGML_ASSERT" in asked.message
    assert after.passed


def test_a_plan_says_when_its_memory_was_lost(ggml):
    backend = GgmlBackend("ggml")
    plan = gg.compile(-gg.input("x", (2,)), backend, fallback=False)
    with pytest.raises(gg.BackendError, match="ggml stopped"):
        backend.read(backend.allocate(4)._replace(nbytes=1 << 20))
    with pytest.raises(gg.BackendError, match="memory was lost"):
        plan(x=[1, 2])


def test_another_device_runs_only_what_it_supports(need):
    blas = next(x.name for x in gg.devices() if need("ggml") and "BLAS" in x.description)
    tester = Tester(blas, threads=1)
    assert tester.test(call(gg.mul_mat, w=Data((64, 64)), x=Data((64, 64)))).passed
    assert (
        tester.test(call(gg.neg, x=Data((3,)))).message == "ggml's BLAS does not support this NEG"
    )
