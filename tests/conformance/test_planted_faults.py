"""The suite must catch each fault that is planted in an otherwise sound backend."""

import logging
import re

import numpy as np
import pytest

import ggpy as gg
from ggpy.errors import DeviceLimitError
from ggpy.fusion import matcher
from ggpy.graph.dims import Sizes
from ggpy.runtime.host import host_bytes
from ggpy_numpy.backend import NumpyBackend, in_f32, interpreter
from ggpy_numpy.interpreter import interpret
from ggpy_patterns import lerp, norm_mul, row_program
from ggpy_tools.conformance import Tester, cases_of
from ggpy_tools.conformance.catalogue import base_cases_of, dims_cases_of
from ggpy_tools.conformance.operands import Data


def sound():
    class Sound(gg.HostBackend):
        registry = gg.Registry()

    Sound.registry.runs(*gg.ops_of("elementwise", "row", "matmul"), kernel=interpreter)
    Sound.registry.runs(gg.rwkv_wkv7, kernel=interpreter)
    return Sound("planted")


def with_kernel(op, kernel):
    backend = sound()
    backend.registry.ops[op] = [gg.Kernel(kernel)]
    return backend


def with_replay(wrap):
    """`wrap(replay, span, buffers)` runs in place of each replay."""
    backend = sound()
    record = backend.record

    def wrapped(tasks, buffers, options):
        replay = record(tasks, buffers, options)
        return lambda: wrap(replay, tasks[-1].span, buffers)

    backend.record = wrapped
    return backend


def failures(backend, subject, count=60):
    results = map(Tester(backend).test, base_cases_of(subject)[:count])
    return [result.message for result in results if result.failed]


def said(backend, subject, count=60):
    return " ".join(failures(backend, subject, count))


@pytest.mark.parametrize("op", [gg.rms_norm, gg.sub, gg.mul_mat, gg.rwkv_wkv7])
def test_the_backend_is_sound_before_anything_is_planted(op):
    assert all(result.passed for result in map(Tester(sound()).test, cases_of(op)[:20]))


@pytest.mark.parametrize("eps", [1e-6, 1e-5])
def test_an_eps_that_is_baked_in_is_caught(eps):
    def rms_norm(span):
        return lambda x: x / np.sqrt(np.square(x, dtype=float).mean(-1, keepdims=True) + eps)

    assert "NMSE" in said(with_kernel(gg.rms_norm, rms_norm), gg.rms_norm, count=None)


def test_an_eps_that_a_fusion_drops_is_caught():
    def kernel(eps_of):
        def build(span):
            centred = span.node.op is gg.norm

            def run(x, weight):
                x = x - centred * x.mean(-1, keepdims=True)
                return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + eps_of(span)) * weight

            return run

        backend = sound()
        backend.registry.fuses(norm_mul, kernel=build)
        return backend

    assert not failures(kernel(lambda span: span.binding.keywords["eps"]), norm_mul)
    assert "NMSE" in said(kernel(lambda span: 1e-5), norm_mul)


def test_swapped_operands_are_caught_with_the_worst_element():
    first, *_ = failures(with_kernel(gg.sub, lambda span: lambda a, b: b - a), gg.sub)
    assert first.startswith("NMSE 4 > 1e-10; call 1: output [")
    actual, expected = first.split(" is ")[1].split(", not ")
    assert float(actual) == pytest.approx(-float(expected))


def test_swapped_operands_of_a_fusion_are_caught():
    backend = sound()
    backend.registry.fuses(lerp, kernel=lambda span: lambda a, b, weight: b + (a - b) * weight)
    assert "NMSE" in said(backend, lerp)


@pytest.mark.parametrize(
    ("place", "message"),
    [
        (lambda out: out.part(out.nbytes, 4), "wrote past the end of <NEG (37,) f32>, from byte"),
        (lambda out: out.part(out.nbytes + 900, 4), "wrote past the end of"),
        (lambda out: out.part(-4, 4), "wrote before the start of <NEG (37,) f32>"),
    ],
)
def test_a_write_outside_the_output_is_caught(place, message):
    def stray(replay, span, buffers):
        replay()
        host_bytes(place(buffers(span.outputs[0])))[:] = 0

    assert message in said(with_replay(stray), gg.neg, count=1)


def test_a_write_from_one_output_towards_the_next_is_caught():
    def stray(replay, span, buffers):
        first = min(map(buffers, span.outputs), key=lambda buffer: buffer.offset)
        host_bytes(first.part(first.nbytes, 4))[:] = 0
        replay()  # which would cover the trace, if the second output began there

    backend = with_replay(stray)
    backend.registry.fuses(row_program, kernel=interpreter)
    case = next(case for case in cases_of(row_program) if case.graph == "residual_and_norm")
    assert "wrote past the end" in Tester(backend).test(case).message


def test_a_loop_that_runs_one_element_over_is_caught():
    def overrun(replay, span, buffers):
        replay()
        x, out = (buffers(tensor) for tensor in (*span.inputs, *span.outputs))
        host_bytes(out.part(out.nbytes, 4))[:] = host_bytes(x.part(x.nbytes, 4))

    assert "wrote past the end" in said(with_replay(overrun), gg.cont, count=1)


@pytest.mark.parametrize(("op", "name"), [(gg.neg, "INPUT 'x'"), (gg.mul_mat, "CONST 'w'")])
def test_a_changed_input_is_caught(op, name):
    def scribble(replay, span, buffers):
        replay()
        host_bytes(buffers(span.inputs[0]))[5] ^= 1

    assert f"changed its input <{name}" in said(with_replay(scribble), op, count=1)


def test_an_output_that_is_assumed_to_be_zero_is_caught():
    def accumulate(replay, span, buffers):
        out = host_bytes(buffers(span.outputs[0])).view(np.float32)
        before = out.copy()
        replay()
        out += before

    assert "call 1: output [0] is nan" in said(with_replay(accumulate), gg.neg, count=1)


def test_a_state_left_stale_is_caught():
    def wkv7(span):
        return lambda *operands: (interpret(span)(*operands)[0], operands[6].copy())

    assert "call 1: state 'state' [" in said(with_kernel(gg.rwkv_wkv7, wkv7), gg.rwkv_wkv7, 3)


def test_a_recording_that_keeps_its_first_inputs_is_caught():
    def neg(span):
        results = []
        return lambda x: (results.append(-x), results[0])[1]

    assert "call 2: output" in said(with_kernel(gg.neg, neg), gg.neg, count=1)


def test_rounding_under_exact_precision_is_caught():
    def mul_mat(span):
        return lambda w, x: x.astype(np.float16).astype(np.float32) @ w.T

    fast, exact = map(Tester(with_kernel(gg.mul_mat, mul_mat)).test, cases_of(gg.mul_mat)[:2])
    assert fast.passed
    assert exact.failed


@pytest.mark.parametrize(
    "declaration", [{"when": lambda span: "rows are too long"}, {"cost": lambda span: 1.0}]
)
def test_a_pattern_that_is_declared_but_never_fires_is_caught(declaration):
    backend = sound()
    backend.registry.fuses(lerp, kernel=interpreter, **declaration)
    found = failures(backend, lerp)
    assert found
    assert all(message.startswith("it is declared, but never fires") for message in found)


def test_a_pattern_that_is_refused_only_sometimes_is_a_gap_with_its_reason():
    backend = sound()
    backend.registry.runs(gg.repeat, kernel=interpreter)
    wide = lambda span: "rows are too long" if span.node.shape[-1] > 64 else None  # noqa: E731
    backend.registry.fuses(lerp, kernel=interpreter, when=wide)
    results = list(map(Tester(backend).test, base_cases_of(lerp)))
    assert {(x.passed, x.message) for x in results} == {(True, ""), (None, "rows are too long")}


def test_a_matcher_that_misses_commuted_operands_is_caught(monkeypatch):
    backend = sound()
    backend.registry.fuses(lerp, kernel=interpreter)
    monkeypatch.setattr(matcher, "_orders", lambda node: [node.inputs])
    assert failures(backend, lerp) == ["it did not match"]


@pytest.mark.parametrize(
    ("part", "careless"),
    [
        ("_same_values", lambda a, b: a.base is b.base),
        ("_orders", lambda x: [x.inputs, x.inputs[::-1]]),
    ],
)
def test_a_matcher_that_takes_a_near_miss_is_caught(monkeypatch, part, careless):
    backend = sound()
    backend.registry.fuses(lerp, kernel=interpreter)
    monkeypatch.setattr(matcher, part, careless)
    assert set(failures(backend, lerp)) == {"it fired on a near miss"}


def test_an_exception_fails_only_its_own_case():
    backend = with_kernel(gg.neg, lambda span: lambda x: -x if x.ndim == 1 else x.missing)
    results = list(map(Tester(backend).test, cases_of(gg.neg)[4:6]))
    assert [result.passed for result in results] == [True, False]
    assert results[1].message.startswith("AttributeError: ")


def test_an_error_that_the_backend_only_logs_is_caught():
    def complain(replay, span, buffers):
        logging.getLogger("ggpy.planted").error("a barrier is missing")
        replay()

    assert "a barrier is missing" in said(with_replay(complain), gg.sub, count=3)


def spoiled(op, when, spoil):
    """The first failure of a kernel whose result `spoil(out, *operands)` changes."""

    def kernel(span):
        def run(*operands):
            (out,) = map(np.array, interpret(span)(*operands))
            spoil(out, *operands)
            return out

        return run

    class Spoiled(gg.HostBackend):
        registry = gg.Registry()
        registry.runs(op, kernel=kernel, when=lambda span: None if when(*span.arguments) else "no")

    results = map(Tester(Spoiled("spoiled")).test, cases_of(op))
    return next(result.message for result in results if result.failed)


def test_attention_that_stops_after_a_tile_of_queries_is_caught():
    def spoil(out, *operands):
        out[:, 64:] = 0

    assert "NMSE" in spoiled(gg.flash_attn_ext, lambda q, *rest: q.shape[2] > 64, spoil)


def test_a_deep_matmul_that_drops_its_last_column_is_caught_through_its_rounding():
    def spoil(out, w, x):
        out -= x[..., -1:] * w[:, -1]

    message = spoiled(gg.mul_mat, lambda w, x: w.ndim == 2 and w.shape[1] >= 4096, spoil)
    assert "> 0.0005; call" in message


def test_a_softmax_that_misses_a_late_maximum_is_caught():
    def spoil(out, x):
        out[x.max(-1) - x[..., :1024].max(-1) > 89] = np.nan

    assert "is nan" in spoiled(gg.soft_max, lambda x, *rest: x.shape[-1] > 1024 and not rest, spoil)


def test_the_tanh_form_of_the_exact_gelu_is_caught():
    def spoil(out, x):
        out[...] = x / 2 * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3)))

    assert "NMSE" in spoiled(gg.gelu_erf, lambda x: x.dtype == "f32", spoil)


def test_an_id_that_is_read_in_16_bits_is_caught():
    def spoil(out, table, ids):
        out[...] = table[ids.astype(np.uint16)]

    assert "NMSE" in spoiled(gg.get_rows, lambda table, ids: table.ndim == 2, spoil)


def test_a_fusion_that_reads_one_row_of_a_wider_operand_is_caught():
    @gg.pattern(examples=[(4, 64), (64,), (64,), (64,)])
    def dynamic_tanh(x, a, g, b):
        return gg.tanh(x * a) * g + b

    def failed(row):
        backend = sound()
        backend.registry.runs(gg.repeat, kernel=interpreter)
        kernel = lambda span: lambda x, a, g, b: np.tanh(x * a, dtype=float) * row(g) + b  # noqa: E731
        backend.registry.fuses(dynamic_tanh, kernel=kernel, when=in_f32)
        return [x.params for x in map(Tester(backend).test, cases_of(dynamic_tanh)) if x.failed]

    assert not failed(lambda g: g)
    assert "x=f32[4,64],a=f32[64],g=f32[4,64],b=f32[64]" in failed(lambda g: np.atleast_2d(g)[0])


def test_the_guards_keep_a_state_while_computed_indices_are_checked():
    strided = (x for x in cases_of(gg.ssm_scan) if re.search("slots=.*stepped", x.params))
    case = next(strided).changed(state=Data((5, 2, 64, 64), role="state"))
    assert Tester("numpy").test(case).passed


def test_a_limit_of_the_device_is_a_gap_with_its_reason():
    def refuse(replay, span, buffers):
        raise DeviceLimitError("its loops end early")

    result = Tester(with_replay(refuse)).test(cases_of(gg.neg)[0])
    assert (result.supported, result.failed, result.message) == (
        False,
        False,
        "its loops end early",
    )


@pytest.mark.parametrize(
    ("wrong", "message"), [(min, "call 1, rows = 33"), (max, "it wrote past the end")]
)
def test_a_recording_that_ignores_a_calls_size_is_caught(wrong, message):
    class Stuck(NumpyBackend):
        def record_dims(self, *arguments):
            at = super().record_dims(*arguments)
            return lambda sizes: at(Sizes(sizes.dims | {"rows": wrong(sizes.dims["rows"], 32, 34)}))

    case = dims_cases_of(gg.neg)[0]
    assert Tester(NumpyBackend("sound")).test(case).passed
    assert message in Tester(Stuck("stuck")).test(case).message
