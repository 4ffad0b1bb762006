"""The choice between a recurrence's forms, and the measurements that steer it."""

import hashlib
import json
import logging
from itertools import pairwise
from pathlib import Path

import pytest

import ggpy as gg
from ggpy.graph.op import Alternative
from ggpy.runtime import discovery, tuning
from ggpy_cpu import CpuBackend
from ggpy_cpu.runtime import cores
from ggpy_cuda import CudaBackend
from ggpy_numpy.backend import interpreter
from ggpy_tools.conformance.standins import Planner
from tests.recurrences import Recurrence, forms_of

SAMPLE = Path(__file__).with_name("tuning-1.json")
"""For 4 heads of 16, recurrent takes 1 us a token, and chunked 20 us and 0.5 us a token. Decomposed
takes 300 us at every length."""


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    """The CUDA backend's choices, with a folder of measurements that starts empty."""
    monkeypatch.setenv("GGPY_TUNING_DIR", str(tmp_path))
    return Planner("cuda", CudaBackend)


def layers(tokens, count=1, heads=4, size=16, channels=1):
    x = gg.input("x", (1, tokens, heads, size))
    g, beta = gg.input("g", (1, tokens, heads, channels)), gg.input("beta", (1, tokens, heads, 1))
    for layer in range(count):
        state = gg.input(f"state {layer}", (1, heads, size, size))
        key = gg.l2_norm(x, 1e-6)
        x = gg.rms_norm(gg.gated_delta_net(x, key, x, g, beta, state)[0], 1e-6)
    return x


def chosen(backend, tokens, **shape):
    (form,) = forms_of(gg.compile(layers(tokens, **shape), backend))
    return form


@pytest.mark.parametrize("form", ["recurrent", "chunked", "decomposed"])
@pytest.mark.parametrize("rule", ["gdn", "kda"])
def test_one_graph_runs_in_each_form(tuned_backend, rule, form):
    case = Recurrence(rule, (2, 40, 4, 16), "mixed", key_heads=2, lengths=[40, 21])
    plan = case.compile(tuned_backend, form=form)
    assert forms_of(plan) == [form] and f"{form}, as asked" in plan.explain()
    assert case.error(plan) < 1e-11


def test_the_cheapest_of_an_ops_kernels_runs():
    class Several(gg.HostBackend):
        registry = gg.Registry()
        registry.runs(gg.neg, kernel=interpreter, cost=lambda span: span.node.size)
        registry.runs(gg.neg, kernel=interpreter, cost=lambda span: 10)
        registry.runs(gg.neg, kernel=interpreter, cost=lambda span: 0, when=lambda span: "never")

    backend = Several("several")
    plans = [gg.compile(-gg.input("x", size), backend) for size in (3, 10, 50)]
    picked = [Several.registry.ops[gg.neg].index(plan.steps[0].kernel) for plan in plans]
    assert picked == [0, 0, 1]


def test_unmeasured_the_form_changes_once_and_the_spans_never(gpu):
    plans = [gg.compile(layers(2**power, heads=32, size=128), gpu) for power in range(13)]
    forms = [form for plan in plans for form in forms_of(plan)]
    assert (forms[0], forms[-1]) == ("recurrent", "chunked")
    assert sum(a != b for a, b in pairwise(forms)) == 1
    assert len({str([step.ops for step in plan.steps]) for plan in plans}) == 1
    assert "chunked (estimated: recurrent " in plans[-1].explain()


@pytest.mark.parametrize("name", ["cuda", "vulkan"])
def test_one_token_of_many_tiny_heads_is_not_padded_into_chunks(name):
    planner = Planner(name, discovery.backend_class(name))
    assert forms_of(Recurrence("wkv7", (66_000, 1, 1, 1)).compile(planner)) == ["recurrent"]


def test_a_decomposition_that_loses_is_priced_once_and_never_built(gpu, monkeypatch):
    priced, work = [], gg.gated_delta_net.alternative.work
    watched = Alternative(lambda node: pytest.fail("built"), lambda x: priced.append(x) or work(x))
    monkeypatch.setattr(gg.gated_delta_net, "alternative", watched)
    assert forms_of(gg.compile(layers(512, count=20), gpu)) == ["chunked"] * 20
    assert len(priced) == 2  # the first layer reads an input, and the others a result


def test_the_reference_never_decomposes_unasked():
    plan = gg.compile(layers(4096, size=128), "numpy", fuse=False)
    assert ["GATED_DELTA_NET"] in [step.ops for step in plan.steps]


def test_a_form_that_cannot_run_gives_way_and_says_why(gpu):
    plan = gg.compile(layers(2, size=160), gpu, form="chunked")
    assert forms_of(plan) == ["recurrent"]
    assert "chunked refused: heads larger than 128" in plan.explain()


def test_an_unknown_form_is_an_error():
    with pytest.raises(gg.Error, match="one of chunked, decomposed, recurrent; got 'quick'"):
        gg.compile(layers(2), "numpy", form="quick")


def test_stored_times_decide_between_the_measured_lengths(gpu):
    tuning.path_of(gpu).write_bytes(SAMPLE.read_bytes())
    forms = [chosen(gpu, tokens) for tokens in (1, 38, 45, 500, 700)]
    assert forms == ["recurrent", "recurrent", "chunked", "chunked", "decomposed"]
    assert "measured: recurrent 64.0 us, chunked 52.0 us" in gg.compile(layers(64), gpu).explain()


def test_stored_times_correct_nearby_shapes_and_no_other_rule(gpu):
    assert chosen(gpu, 1024, heads=5) == "chunked"
    tuning.path_of(gpu).write_bytes(SAMPLE.read_bytes())
    assert chosen(gpu, 1024, heads=5) == "decomposed"
    assert chosen(gpu, 1024, channels=16) == "chunked"


def test_plain_ops_must_also_win_back_the_fusion_that_they_lose(gpu):
    tuning.path_of(gpu).write_bytes(SAMPLE.read_bytes())
    tokens = 566  # chunked takes 303 us, and two launches 6
    x, gate = gg.input("x", (1, tokens, 4, 16)), gg.input("gate", (1, tokens, 4, 1))
    alone, _ = gg.gated_delta_net(x, x, x, gate, gate, gg.input("state", (1, 4, 16, 16)))
    assert forms_of(gg.compile(alone, gpu)) == forms_of(gg.compile(alone, gpu, form="decomposed"))
    assert chosen(gpu, tokens) == "chunked"


def test_stored_rates_price_the_spans(gpu):
    tuning.path_of(gpu).write_bytes(SAMPLE.read_bytes())
    (step,) = gg.compile(-gg.input("x", 1), gpu).steps
    assert step.seconds == pytest.approx(3e-6, rel=1e-3)


def test_what_is_saved_is_the_kept_format(gpu):
    tuning.path_of(gpu).write_bytes(SAMPLE.read_bytes())
    saved = json.loads(tuning.save(gpu, tuning.load(gpu)).read_text())
    assert saved | {"device": ""} == json.loads(SAMPLE.read_text()) | {"device": ""}


def test_a_devices_file_keeps_its_name_whatever_its_description(monkeypatch):
    monkeypatch.setattr(cores, "physical_cores", lambda: 6)
    device = CpuBackend(target="portable")
    device.description = "new words"
    digest = hashlib.sha256(b"cpu: portable x 6").hexdigest()[:8]
    assert tuning.path_of(device).name == f"cpu-portable-x-6-{digest}.json"


def test_each_kind_of_device_has_its_own_file(gpu):
    twin, other = Planner("cuda:1", CudaBackend), Planner("cuda:2", CudaBackend)
    other.description = "../another gpu"
    assert tuning.path_of(gpu) == tuning.path_of(twin) != tuning.path_of(other)
    assert tuning.path_of(other).parent == tuning.path_of(gpu).parent


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:200],
        lambda text: "[]",
        lambda text: "[" * 100_000,
        lambda text: text.replace("tuning-1", "tuning-2"),
        lambda text: text.replace("3e-06", "NaN"),
        lambda text: text.replace("0.0003", "-1"),
        lambda text: text.replace('"size": 16', '"size": 0'),
        lambda text: text.replace("4e14", "0"),
        lambda text: text.replace('"points"', '"dots"'),
    ],
)
def test_a_damaged_file_is_ignored_with_one_notice(gpu, caplog, damage):
    tuning.path_of(gpu).write_text(damage(SAMPLE.read_text()))
    with caplog.at_level(logging.WARNING, "ggpy"):
        plans = [gg.compile(layers(1024), gpu) for _ in range(2)]
    assert all("chunked (estimated" in plan.explain() for plan in plans)
    (notice,) = caplog.messages
    assert str(tuning.path_of(gpu)) in notice and "ggpy tune" in notice
