"""Plans on disk: a warm compile gives the cold one's plan, and no other request finds it."""

import dataclasses
import hashlib
import json
import subprocess
import sys

import numpy as np
import pytest

import ggpy as gg
from ggpy import llm
from ggpy.graph.ops.sparse import sparse_mul_mat
from ggpy.runtime import cost, discovery, tuning
from ggpy.runtime.budget import Budget
from ggpy.runtime.executable import Executable
from ggpy.schedule import choose, forms
from ggpy.schedule.plan_cache import store
from ggpy.schedule.plan_cache.fingerprint import fingerprint
from ggpy_cpu import CpuBackend

RANDOM = np.random.default_rng(0)
WEIGHTS, X = RANDOM.normal(size=(32, 32)), RANDOM.normal(size=(4, 32))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """Lists the stored plans. Kernels keep their usual folder."""
    monkeypatch.setattr(store, "FEWEST_TENSORS", 1)
    monkeypatch.setattr(store.PLANS, "format", str(tmp_path / "plans"))
    return lambda: sorted((tmp_path / "plans").glob("*/*"))


@pytest.fixture
def origins(monkeypatch):
    """For each compile from now on, whether its plan came from the disk."""
    found = []

    usual = Executable.__init__

    def start(executable, schedule, *rest):
        found.append(schedule.is_from_disk)
        usual(executable, schedule, *rest)

    monkeypatch.setattr(Executable, "__init__", start)
    return found


def graph(rows=4, dtype="f32", eps=1e-5, factor=2.0, ids=(0, 3), name="w", start=0, twice=False):
    x, w = gg.input("x", (rows, 32)), gg.const(WEIGHTS, dtype, name=name)
    y = gg.mul_mat(w, gg.rms_norm(x, eps)) * factor
    picked = gg.get_rows(gg.const(WEIGHTS[:4]), gg.const(np.array(ids)))
    return [y[:, start : start + 8], picked, y if twice else gg.silu(y)]


def described(plan):
    steps = [
        (
            dataclasses.replace(x, span=None, unsized=None).__dict__,
            x.span.signature,
            repr(x.span.inputs),
        )
        for x in plan.steps
    ]
    return plan.explain(), steps, repr(plan.inputs)


@pytest.mark.parametrize("architecture", ["llama", "qwen35moe"])
def test_a_model_is_the_same_warm_and_cold(shared, need, origins, architecture):
    path = shared / "models" / "gguf" / f"{architecture}.gguf"
    found = []
    for _ in range(2):
        model = llm.load(path, need("cpu"))
        origins.clear()
        found.append((model.logits([1, 2, 3]).tobytes(), described(model.plan(tokens=3))))
    assert found[0] == found[1]
    assert origins and all(origins)


def test_a_warm_plan_reads_the_rearranged_weights_that_a_cold_one_does(origins, monkeypatch):
    monkeypatch.setitem(
        CpuBackend.registry.ops, sparse_mul_mat, CpuBackend.registry.ops[gg.mul_mat]
    )
    values = RANDOM.normal(size=(64, 4096)).astype(np.float16)
    w = gg.const(values)
    out = gg.mul_mat(w, gg.relu(gg.input("x", (1, 4096))))
    cold, warm = (gg.compile(out, "cpu").steps[-1].span.nodes[-1].inputs[0] for _ in range(2))
    assert origins == [False, True] and cold is warm and cold is not w
    assert (warm.data.reshape(2, 4096, 32)[1, 7] == values[32:, 7]).all()


def test_dims_states_and_checks_come_back(origins):
    def run():
        tokens = gg.dim("tokens", 9)
        x, ids = gg.input("x", (tokens, 32)), gg.input("ids", (tokens,), "i32")
        state = gg.state(np.zeros((9, 32)))
        halves = gg.cumsum(x[: (tokens + 1) // 2]) / tokens
        plan = gg.compile(halves, "numpy", updates={state: gg.set_rows(state, x, ids)})
        with pytest.raises(gg.Error, match="9"):
            plan(x=X, ids=[0, 1, 2, 9])
        assert np.allclose(plan(x=X, ids=[3, 2, 1, 0]), X[:2].cumsum(-1) / 4, atol=1e-6)
        assert np.allclose(state.read()[:4], X[::-1]) and not plan.has_fixed_shapes
        return described(plan), plan.at(tokens=3).explain()

    assert run() == run()
    assert origins == [False, True]


def test_another_process_finds_the_plan_and_brings_its_own_weights(tmp_path, monkeypatch, need):
    monkeypatch.setenv("GGPY_CACHE_DIR", str(tmp_path))
    script = (
        "import sys, numpy as np, ggpy as gg; gain = float(sys.argv[1]); x = gg.input('x', (4,))\n"
        "for _ in range(130): x = x + gg.const(np.full(4, gain))\n"
        "plan = gg.compile(x, sys.argv[2]); print(plan(x=np.zeros(4))[0])"
    )
    found = []
    for gain in "12":
        printed = subprocess.check_output([sys.executable, "-c", script, gain, need("cpu")])
        (path,) = tmp_path.glob("plans-*/*/*")
        found.append((float(printed), path.stat().st_mtime_ns))
    assert found == [(130, found[0][1]), (260, found[0][1])]


def test_each_part_of_a_request_is_in_the_key(origins, files):
    graphs = [{}, {"rows": 5}, {"dtype": "f16"}, {"eps": 1e-6}, {"factor": 3.0}, {"name": "v"}]
    graphs += [{"factor": 0.0}, {"factor": -0.0}, {"ids": (0, 2)}, {"start": 1}, {"twice": True}]
    graphs += [{"rows": gg.dim("n", 4)}, {"rows": gg.dim("n", 5)}, {"rows": gg.dim("m", 5)}]
    graphs += [{"rows": gg.dim("n", 5, least=2)}]
    options = [{"precision": "exact"}, {"threads": 1}, {"form": "decomposed"}, {"fallback": False}]
    options += [{"fuse": False}, {"fuse": ["norm_mul"]}, {"backend": "cpu"}]
    requests = [(x, {}) for x in graphs] + [({}, x) for x in options]
    for shape, chosen in requests * 2:
        gg.compile(graph(**shape), **{"backend": "numpy"} | chosen)
    assert origins == [False] * len(requests) + [True] * len(requests)
    assert len(files()) == len(requests)


def test_an_index_that_was_in_range_is_checked_when_it_is_not():
    gg.compile(graph(ids=(0, 3)), "numpy")
    with pytest.raises(gg.Error, match="4"):
        gg.compile(graph(ids=(0, 4)), "numpy")


def test_the_device_its_tables_and_its_tuning_are_in_the_key(origins, monkeypatch, tmp_path):
    monkeypatch.setenv("GGPY_TUNING_DIR", str(tmp_path))
    cpu = discovery.backend("cpu")
    slower = dataclasses.replace(cpu.rates, launch=1e-3)
    changes = [
        lambda: None,
        lambda: monkeypatch.setattr(cpu, "hardware", "another"),
        lambda: monkeypatch.setattr(cpu, "rates", slower),
        lambda: monkeypatch.setattr(cpu, "max_span_nodes", 2),
        lambda: tuning.save(cpu, tuning.Tuning(dataclasses.replace(slower, flops=1e6))),
        lambda: monkeypatch.setitem(cpu.registry.patterns, next(iter(cpu.registry.patterns)), []),
        lambda: monkeypatch.setattr(forms, "MARGIN", 2.0),
    ]
    for change in changes:
        change()
        gg.compile(graph(), cpu), gg.compile(graph(), cpu)
    assert origins == [False, True] * len(changes)


def test_the_source_is_in_the_key(origins, monkeypatch):
    gg.compile(graph(), "numpy")
    monkeypatch.setattr("ggpy.system.sources.digest", lambda folder, deep=True: "edited")
    gg.compile(graph(), "numpy")
    assert origins == [False, False]


def test_a_split_plan_is_kept_only_with_its_device_map(origins):
    def backends(home=None):
        outputs, budget = graph(), Budget(["numpy", "cpu"])
        weight = outputs[2].inputs[0].inputs[0].inputs[0]
        budget.device_map = home and {weight: discovery.backend(home)}
        plan = gg.compile(outputs, ["numpy", "cpu"], budgets=budget)
        return {x.backend for x in plan.steps if "MUL_MAT" in x.ops}

    assert [backends(x) for x in ("cpu", "numpy", "cpu")] == [{"cpu"}, {"numpy"}, {"cpu"}]
    backends(), backends()
    assert origins == [False, False, True, False, False]


@pytest.mark.parametrize("foreign", ["backend", "pattern", "cost", "op", "function", "method"])
def test_code_from_elsewhere_keeps_a_plan_off_the_disk(origins, files, monkeypatch, foreign):
    backend, patterns = discovery.backend("cpu"), []
    gg.compile(graph(), backend)
    if foreign == "backend":
        backend = type("Mine", (CpuBackend,), {})()
    elif foreign == "pattern":
        patterns = [gg.pattern(lambda x: gg.silu(x * x))]
    elif foreign == "cost":
        kernel = dataclasses.replace(backend.registry.ops[gg.silu][0], cost=lambda span: 1.0)
        monkeypatch.setitem(backend.registry.ops, gg.silu, [kernel])
    elif foreign == "op":
        monkeypatch.setattr(gg.silu, "flops", lambda node: 1.0)
    elif foreign == "function":
        monkeypatch.setattr(cost, "traffic", lambda *_: 1.0)
    else:
        monkeypatch.setattr(choose.Chooser, "_refusal", lambda *_: "never")
    gg.compile(graph(), backend, patterns=patterns)
    assert origins == [False, False] and len(files()) == 1


@pytest.mark.parametrize("family", ["cuda", "vulkan"])
def test_a_gpu_backends_tables_can_be_described(family):
    kind = discovery.backend_class(family)
    words = fingerprint([kind, kind.registry.ops, kind.registry.patterns], ())
    assert f"ggpy_{family}" in json.dumps(words)


@pytest.mark.parametrize("damage", ["cut", "flipped", "another's", "nonsense"])
def test_a_damaged_or_stale_file_is_built_again(origins, files, damage):
    expected = gg.compile(graph(), "numpy")(x=X)
    (path,) = files()
    gg.compile(graph(factor=3.0), "numpy")
    (other,) = set(files()) - {path}
    whole = path.read_bytes()
    nonsense = whole[32:96] + b'[[["function", 7]], [], 0, [], []]'
    contents = {
        "cut": whole[:-1],
        "flipped": whole[:-3] + bytes([whole[-3] ^ 1]) + whole[-2:],
        "another's": other.read_bytes(),
        "nonsense": hashlib.sha256(nonsense).digest() + nonsense,
    }
    path.write_bytes(contents[damage])
    for _ in range(2):
        assert all(map(np.array_equal, gg.compile(graph(), "numpy")(x=X), expected))
    assert origins == [False, False, False, True]


def test_a_small_graph_is_not_stored(monkeypatch, files):
    monkeypatch.setattr(store, "FEWEST_TENSORS", 256)
    gg.compile(graph(), "numpy")
    assert not files()
