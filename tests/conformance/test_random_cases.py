"""`ggpy test-ops --graphs`."""

import pytest

import ggpy as gg
from ggpy.graph.walk import topological
from ggpy_numpy import NumpyBackend
from ggpy_numpy.backend import interpreter
from ggpy_tools import cli
from ggpy_tools.conformance import Tester
from ggpy_tools.conformance.random_graphs import random_case


def test_the_graphs_reach_every_skeleton_and_most_weight_types():
    nodes = [x for number in range(300) for x in topological(random_case(number).build().results)]
    wanted = {"MUL_MAT", "MUL_MAT_ID", "FLASH_ATTN_EXT", "RWKV_WKV7", "GATED_DELTA_NET", "SET_ROWS"}
    assert {x.op.name for x in nodes} > wanted
    assert len({x.dtype for x in nodes}) > 10


def test_a_fusion_that_is_slightly_wrong_is_found():
    def skewed(span):
        right = NumpyBackend.registry.generators()[0].build(span)
        return lambda *arrays: tuple(x * 1.001 for x in right(*arrays))

    class Skewed(NumpyBackend):
        registry = gg.Registry()

    Skewed.registry.ops = NumpyBackend.registry.ops
    Skewed.registry.fuses(*NumpyBackend.registry.patterns, kernel=gg.Kernel(skewed, general=True))
    failures = [Tester(Skewed("skewed")).test(random_case(number)).message for number in range(12)]
    assert any(failures) and all(x.startswith("NMSE") for x in failures if x)


@pytest.mark.parametrize(
    ("flags", "summary"), [(["--graphs", "3"], "3/3"), (["-o", "RANDOM(number=77)"], "1/1")]
)
def test_the_command_runs_the_first_graphs_or_a_named_one(capfd, flags, summary):
    with pytest.raises(SystemExit) as end:
        cli.main(["test-ops", "-b", "numpy", *flags])
    assert not end.value.code
    assert f"OK, {summary} tests passed" in capfd.readouterr().out


def test_the_first_graphs_pass(tuned_backend):
    results = [Tester(tuned_backend).test(random_case(number)) for number in range(2)]
    assert [result.message for result in results if not result.passed] == []


def with_only(*ops):
    class Partial(gg.HostBackend):
        registry = gg.Registry()
        registry.runs(*ops, kernel=interpreter)

    return Tester(Partial("partial"))


def test_a_backend_with_a_few_ops_runs_every_graph_and_they_hold_those_ops():
    tester = with_only(gg.add, gg.tanh, gg.mul_mat, gg.mul, gg.scale, gg.cont)
    cases = [random_case(number, tester.claims.runs) for number in range(10)]
    assert [tester.test(case).passed for case in cases] == [True] * 10
    graphs = [{x.op for x in topological(case.build().results)} for case in cases]
    assert set.union(*graphs) >= {gg.add, gg.tanh, gg.mul_mat}
    assert all(ops & set(tester.backend.registry.ops) for ops in graphs)


def test_a_backend_with_none_of_their_ops_gets_an_error_and_no_pass():
    with pytest.raises(gg.Error, match="none of the ops"):
        random_case(0, with_only(gg.argsort).claims.runs)
