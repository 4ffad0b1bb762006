"""Every backend against results that ggml computed."""

import json

import numpy as np
import pytest

import ggpy as gg
from tests.measures import nmse
from tests.ops.examples import call

OPS = [
    *("NORM", "RMS_NORM", "L2_NORM", "GROUP_NORM", "ROPE", "SOFT_MAX", "FLASH_ATTN_EXT", "MUL_MAT"),
    *("MUL_MAT_ID", "SSM_CONV", "SSM_SCAN", "RWKV_WKV6", "RWKV_WKV7", "GATED_LINEAR_ATTN"),
    *("GATED_DELTA_NET", "SOLVE_TRI", "TRI", "CUMSUM", "REPEAT", "GLU"),
]
ADAPTED = {
    "ROPE": lambda x, at, factors=None, **params: gg.rope(x, at, factors=factors, **params),
    "TRI": lambda x, type: gg.tri(x, type),
    "REPEAT": lambda x, **sizes: gg.repeat(x, list(sizes.values())[::-1]),
    "GLU": lambda *halves, glu_op, **params: {2: gg.swiglu}[glu_op](*halves, **params),
}


@pytest.fixture(scope="module")
def cases(shared):
    return json.loads((shared / "ggml_ops" / "cases.json").read_text())["cases"]


def test_no_recorded_op_is_left_out(cases):
    assert {case["op"] for case in cases} == set(OPS)


@pytest.mark.parametrize("op", OPS)
def test_an_op_gives_what_ggml_gave(op, backend, cases, shared):
    arrays = np.load(shared / "ggml_ops" / "cases.npz")
    function = ADAPTED.get(op) or getattr(gg, op.lower())
    for case in (case for case in cases if case["op"] == op):
        given = [arrays[f"{case['name']}/{name}"] for name in case["inputs"]]
        outputs, inputs = call(function, *given, **case["params"]).graph()
        plan = gg.compile(outputs, backend, fallback=False, precision="exact")
        assert {step.backend for step in plan.steps} == {backend}
        for name, actual in zip(case["outputs"], plan(**inputs), strict=True):
            assert nmse(actual, arrays[f"{case['name']}/{name}"]) < 1e-10, (case["name"], name)
