"""What a backend or a pattern from outside needs: `--import`, known differences and JUnit XML."""

import json
import shlex
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import ggpy as gg
from ggpy_tools.conformance import Tester
from ggpy_tools.conformance.case import call
from ggpy_tools.conformance.operands import Data

MODULE = """
import os
import ggpy as gg

print("a module's chatter")

@gg.pattern
def squared_gap(a, b):
    return gg.sqr(a - b)

class RoughBackend(gg.HostBackend):
    registry = gg.Registry()
    priority = -1
    registry.runs(gg.exp, kernel=lambda span: lambda x: 2.72**x)
    registry.runs(gg.neg, gg.abs, kernel=lambda span: lambda x: x)
    registry.runs(gg.sin, kernel=lambda span: os._exit(3))
    registry.tolerates(gg.exp, nmse=1e-3, reason="e is 2.72")
    registry.expects_failure(gg.abs, reason="<a & 'b'>\\x1b[2J \\u00e9")
"""
CASES = ",".join(f"{op}(x=f32[37])" for op in ("EXP", "ABS", "COS"))


@pytest.fixture
def ggpy(tmp_path):
    (tmp_path / "mine.py").write_text(MODULE)

    def run(line):
        command = [sys.executable, "-P", "-c", "from ggpy_tools.cli import main; main()"]
        return subprocess.run(
            command + shlex.split(line), cwd=tmp_path, capture_output=True, text=True
        )

    return run


def test_declared_differences_pass_and_the_report_gives_their_reasons(ggpy):
    done = ggpy(f"test-ops --import mine -b rough -o {CASES}")
    assert done.returncode == 0, done.stderr
    assert "EXP(x=f32[37]): OK [within the backend's limit of 0.001: e is 2.72]" in done.stdout
    assert "ABS(x=f32[37]): XFAIL [failed as expected: <a & 'b'>" in done.stdout
    assert "1 case passed within a declared tolerance: e is 2.72" in done.stdout
    assert done.stdout.endswith("OK, 1/1 tests passed, 1 failed as expected, 1 not supported\n")


def test_junit_xml_has_each_outcome_and_keeps_text_as_text(ggpy):
    cases = f"{CASES},NEG(x=f32[37]),SIN(x=f32[37])"
    done = ggpy(f"test-ops --import mine.py -b rough -o {cases} --output junit --shrink 0")
    root = ElementTree.fromstring(done.stdout)
    assert done.returncode == 1
    for element in (root, root.find("testsuite")):
        assert [element.get(x) for x in ("tests", "failures", "errors", "skipped")] == list("5112")
    found = {case.get("classname"): case[0] for case in root.iter("testcase")}
    tags = {
        "ABS": "skipped",
        "COS": "skipped",
        "EXP": "system-out",
        "NEG": "failure",
        "SIN": "error",
    }
    assert {name: x.tag for name, x in found.items()} == {f"rough.{x}": tags[x] for x in tags}
    assert "<a & 'b'> [2J \u00e9" in found["rough.ABS"].get("message")
    repeated = ggpy(found["rough.NEG"].text.removeprefix("repeat: ggpy ") + " --shrink 0")
    assert "NEG(x=f32[37]): FAIL" in repeated.stdout


def test_the_script_of_a_failure_imports_the_module_too(ggpy, tmp_path):
    out = ggpy("test-ops --import mine -b rough -o NEG(x=f32[37])").stdout
    script = out[out.index("# NEG(") : out.index("Backend rough: FAIL")]
    command = [sys.executable, "-P", "-c", script]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "AssertionError: Difference(" in done.stderr


def test_an_imported_pattern_is_tested_and_gets_a_row(ggpy):
    done = ggpy("ops --import mine -b numpy,rough --ops squared_gap -o json")
    columns = json.loads(done.stdout)["backends"].values()
    assert [x["ops"]["squared_gap"]["status"] for x in columns] == ["full", "none"]
    done = ggpy("test-ops --import mine -b numpy -o squared_gap --sample 3")
    assert done.stdout.endswith("OK, 3/3 tests passed, 0 not supported\n")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("missing.py", None, "there is no file missing.py"),
        ("broken.py", "\n1 / 0", "ZeroDivisionError: division by zero"),
        ("typer.py", "", "another module is named typer"),
    ],
)
def test_a_module_that_cannot_be_imported_is_one_line(ggpy, tmp_path, name, text, message):
    if text is not None:
        (tmp_path / name).write_text(text)
    done = ggpy(f"ops --import {name}")
    assert done.returncode == 1 and message in done.stderr and done.stderr.count("\n") == 1


def result_of(kernel, declare, shape=(40,)):
    class Mine(gg.HostBackend):
        registry = gg.Registry()

    Mine.registry.runs(gg.neg, kernel=lambda span: kernel)
    declare(Mine.registry)
    return Tester(Mine("mine")).test(call(gg.neg, x=Data(shape)))


def test_a_tolerance_is_a_limit_and_is_named_only_where_it_is_needed():
    def declare(registry):
        registry.tolerates(gg.neg, nmse=1e-4, reason="rough")

    assert not result_of(np.negative, declare).tolerance
    close = result_of(lambda x: x * -1.001, declare)
    assert (close.passed, close.tolerance, close.limit) == (True, "rough", 1e-4)
    assert result_of(lambda x: x * -1.1, declare).failed


def test_a_declaration_covers_only_its_ops_and_its_condition():
    def declare(registry):
        registry.expects_failure(gg.abs, reason="another op")
        registry.expects_failure(gg.neg, reason="wide", when=lambda span, x: x.shape[-1] > 40)

    assert result_of(np.abs, declare).failed
    wide = result_of(np.abs, declare, (41,))
    assert (wide.passed, wide.failed, wide.expected_failure) == (False, False, "wide")


def test_a_condition_that_raises_excuses_nothing():
    result = result_of(np.abs, lambda x: x.expects_failure(gg.neg, reason="a", when=lambda: 0))
    assert result.failed and "TypeError" in result.message


def test_a_declaration_needs_subjects_a_reason_and_a_real_limit():
    registry = gg.Registry()
    with pytest.raises(gg.Error, match="give the reason"):
        registry.expects_failure(gg.neg, reason=" ")
    with pytest.raises(gg.Error, match="expected ops or patterns"):
        registry.expects_failure("NEG", reason="a")
    with pytest.raises(gg.Error, match="nmse must be"):
        registry.tolerates(gg.neg, nmse=float("inf"), reason="a")
