import functools
import json

import numpy as np
import pytest

import ggpy as gg
from ggpy.runtime.reports import profile


def counter(backend):
    total, x = gg.state(np.full((2, 32), 5.0)), gg.input("x", (2, 32))
    y = gg.rms_norm(total + x, 0.1)
    return gg.compile(y, backend, fuse=False, updates={total: total + x}), total


def test_a_profile_leaves_the_states_as_they_were(backend):
    plan, total = counter(backend)
    measured = plan.profile(inputs={"x": np.ones((2, 32))}, repeats=2)
    assert len(measured.seconds) == len(plan.steps) > 1
    assert (total.read() == 5).all()
    plan(x=np.ones((2, 32)))
    assert (total.read() == 6).all()


def test_each_span_gets_its_own_time_in_the_trace(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(profile.time, "perf_counter", lambda: now[0])

    def taking(seconds):
        def launch(x):
            now[0] += seconds
            return x

        return lambda span: launch

    class First(gg.HostBackend):
        registry = gg.Registry()

    class Second(gg.HostBackend):
        registry = gg.Registry()

    First.registry.runs(gg.neg, kernel=taking(3e-6))
    Second.registry.runs(gg.floor, kernel=taking(5e-6))
    plan = gg.compile(gg.floor(-gg.input("x", (4,))), [First("first"), Second("second")])
    measured = plan.profile(tmp_path / "trace.json")
    assert measured.seconds == pytest.approx([3e-6, 0, 5e-6])
    assert str(measured).endswith("8.0 us span by span, 8.0 us as a whole")

    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {x["tid"]: x["args"]["name"] for x in events if x["ph"] == "M"}
    slices = [(tracks[x["tid"]], x["name"], x["ts"], x["dur"]) for x in events if x["ph"] == "X"]
    assert slices == [("first", "NEG", 0, 3), ("second", "CPY", 3, 0), ("second", "FLOOR", 3, 5)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"repeats": 0}, "repeats must be"),
        ({"path": {"x": 1}}, "path names the trace's file"),
        ({"path": "missing/trace.json"}, "cannot be written"),
        ({"inputs": {"y": 1}}, "'x' is missing"),
    ],
)
def test_bad_arguments_are_refused_and_change_no_state(arguments, message):
    plan, total = counter("numpy")
    with pytest.raises(gg.Error, match=message):
        plan.profile(**arguments)
    assert (total.read() == 5).all()


def test_short_spans_stand_out_of_a_noisy_wait_and_layers_take_turns(monkeypatch):
    now, random, launched = [0.0], np.random.default_rng(0), []
    monkeypatch.setattr(profile.time, "perf_counter", lambda: now[0])

    def taking(seconds):
        def launch(span, x):
            now[0] += seconds
            launched.append(span)
            return x

        return lambda span: functools.partial(launch, span)

    class Distant(gg.HostBackend):
        registry = gg.Registry()

        def read(self, buffer):
            now[0] += random.uniform(15e-6, 25e-6)
            return super().read(buffer)

    Distant.registry.runs(gg.neg, kernel=taking(2e-6))
    Distant.registry.runs(gg.floor, kernel=taking(1e-3))
    plan = gg.compile(-gg.floor(-gg.input("x", (4,))), Distant("distant"))
    assert plan.profile().seconds == pytest.approx([2e-6, 1e-3, 2e-6], rel=0.05)
    assert launched[-4:] == [step.span for step in plan.steps[::2]] * 2
