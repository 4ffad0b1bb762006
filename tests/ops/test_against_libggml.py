"""The reference against ggml itself: conda-forge's libggml 0.12, in the folder GGPY_GGML_LIB."""

import os
from ctypes import c_int, c_size_t
from pathlib import Path

import numpy as np
import pytest

import ggpy as gg
from ggpy.graph.op import OPS
from ggpy.graph.walk import topological
from ggpy_numpy import evaluate
from tests.measures import nmse
from tests.ops import examples
from tests.ops.examples import EXAMPLES, GLUS, UNARY, call
from tests.ops.libggml import F32, Ggml

pytestmark = pytest.mark.peer

# ggml looks these up in a table of f16 values.
THROUGH_F16 = {"gelu", "gelu_quick", "geglu", "geglu_quick", "geglu swapped"}


@pytest.fixture
def ggml():
    folder = Path(os.environ.get("GGPY_GGML_LIB", ""))
    if not (folder / "libggml-cpu.so").exists():
        pytest.skip("no libggml; set GGPY_GGML_LIB to the folder that holds libggml-cpu.so")
    library = Ggml(folder)
    yield library
    library.close()


def same(name, *more):
    """ggml's function of this name, on the example's arrays and these further arguments."""
    return lambda ggml, *arrays: getattr(ggml, name)(*arrays, *more)


def rope(n_dims, mode, sections=None, yarn=False):
    scaling = (512, 1e4, 0.25, 0.8, 1.3) if yarn else (0, 1e4, 1.0, 0.0, 1.0)

    def build(ggml, x, positions):
        first, last = (x, positions.ravel(), None, n_dims), (mode, *scaling, 32.0, 1.0)
        if sections is None:
            return ggml.rope_ext(*first, *last)
        return ggml.rope_multi(*first, (c_int * 4)(*sections), *last)

    return build


def patch(ggml, a, b):
    offset = np.ravel_multi_index((1, 1, 2, 3), a.shape) * a.itemsize
    return ggml.set(a, b, *(c_size_t(int(size)) for size in (*a.strides[2::-1], offset)))


def soft_max(ggml, x, mask, sinks):
    result = ggml.soft_max_ext(x, mask, 0.7, 8.0)
    ggml.plain("soft_max_add_sinks", result, sinks)
    return result


def attention(max_bias, softcap):
    def build(ggml, q, k, v, mask, *sinks):
        result = ggml.flash_attn_ext(q, k, v, mask.astype(np.float16), 0.3, max_bias, softcap)
        if sinks:
            ggml.plain("flash_attn_ext_add_sinks", result, *sinks)
        return result

    return build


def rwkv(name, *more):
    """ggml takes the tokens of all sequences along one axis, and each state as a row."""

    def build(ggml, *arrays):
        *vectors, state = arrays
        vectors = [x.reshape(-1, *x.shape[-2:]) for x in vectors]
        return getattr(ggml, name)(*vectors, state.reshape(len(state), -1), *more)

    return build


def wide_heads(count):
    return examples.vectors(count, size=64)


PEERS = {
    **{name: same(name) for name in (*UNARY, "sqrt", "log", "add", "sub", "mul", "div")},
    **{name: same(f"{name}_split") for name in GLUS},
    **{name: same(name, 0.1) for name in ("norm", "rms_norm", "l2_norm")},
    **{name: same(name) for name in ("get_rows", "set_rows", "add_id", "diag", "sum", "sum_rows")},
    **{name: same(name) for name in ("mean", "cumsum", "argmax", "mul_mat", "out_prod")},
    **{name: same(name) for name in ("mul_mat_id", "ssm_conv", "ssm_scan")},
    "gated_delta_net": lambda ggml, *arrays: ggml.gated_delta_net(
        *arrays[:-1], arrays[-1].reshape(2, 1, -1)
    ),
    "scale": same("scale_bias", 0.3, 2.0),
    "clamp": same("clamp", -1.0, 2.0),
    "leaky_relu": same("leaky_relu", 0.1, False),
    "xielu": same("xielu", 0.8, -0.3, 0.5, -1e-6),
    "geglu swapped": same("geglu_swapped"),
    "swiglu_oai": same("swiglu_oai", 1.5, 2.0),
    "cont": lambda ggml, x: ggml.cont(ggml.transpose(x)),
    "cpy": same("cpy", np.zeros((37, 3), np.float16)),
    "concat": same("concat", 1),
    "repeat": same("repeat", np.zeros((2, 6, 74), np.float32)),
    "arange": same("arange", 0.5, 30.0, 0.75),
    "fill": same("fill", 2.5),
    "pad": same("pad_ext", 1, 3, 2, 0, 0, 1, 0, 0),
    "pad in a circle": lambda ggml, x: ggml.pad_ext_circular(
        x.astype(np.float32), 0, 3, 2, 1, 0, 0, 0, 0
    ),
    "tri": same("tri", 3),
    "set": patch,
    "group_norm": same("group_norm", 3, 0.1),
    "group_norm uneven": same("group_norm", 3, 0.1),
    "argsort": same("argsort", 0),
    "top_k": lambda ggml, x: ggml.cont(ggml.argsort_top_k(x, 5)),
    "soft_max": soft_max,
    "solve_tri": same("solve_tri", True, True, False),
    "im2col": same("im2col", 2, 1, 1, 2, 1, 3, True, F32),
    "im2col in 1-D": same("im2col", 2, 0, 1, 0, 1, 0, False, F32),
    "pool_2d max": same("pool_2d", 0, 3, 2, 2, 1, 1.0, 0.0),
    "pool_2d avg": same("pool_2d", 1, 2, 3, 1, 2, 0.0, 1.0),
    "rope yarn": rope(12, 2, yarn=True),
    "rope mrope": rope(16, 8, (2, 1, 2, 1)),
    "rope imrope": rope(16, 40, (4, 2, 2, 0), yarn=True),
    "rope vision": rope(8, 24, (3, 5, 0, 0)),
    "attention alibi": attention(8.0, 0.0),
    "attention capped": attention(4.0, 1.5),
    "rwkv_wkv6": rwkv("rwkv_wkv6"),
    "rwkv_wkv7": rwkv("rwkv_wkv7"),
    "gated_linear_attn": rwkv("gated_linear_attn", 0.3),
}

# ggml has no slots or lengths, and takes only square triangles.
DECAYS, STATE = examples.decays(64), examples.normal(2, 4, 64, 64)
CALLS = EXAMPLES | {
    "tri": call(gg.tri, examples.TRIANGULAR, part="lower"),
    "rwkv_wkv6": call(gg.rwkv_wkv6, *wide_heads(3), examples.normal(4, 64), DECAYS, STATE),
    "rwkv_wkv7": call(gg.rwkv_wkv7, *wide_heads(1), DECAYS, *wide_heads(4), STATE),
    "gated_linear_attn": call(gg.gated_linear_attn, *wide_heads(3), DECAYS, STATE, scale=0.3),
}


def test_every_op_that_ggml_has_is_compared():
    compared = {node.op.name for name in PEERS for node in topological(CALLS[name].graph()[0])}
    own = {"MAXIMUM", "LESS", "EQUAL", "WHERE", "MAX_ROWS", "SSM_CONV_STATE", "RWKV_WKV4"}
    assert OPS.keys() - compared - own == {"SWIGLU_CLAMP"}  # which is newer than this libggml


@pytest.mark.parametrize("name", PEERS)
def test_the_reference_gives_what_ggml_gives(name, ggml):
    results = evaluate(*CALLS[name].graph())
    expected = ggml.compute(PEERS[name](ggml, *CALLS[name].arrays))
    if len(results) == 1:  # ggml packs several results into one flat tensor
        assert (1,) * (4 - results[0].ndim) + results[0].shape == expected.shape
    ends = np.cumsum([result.size for result in results])[:-1]
    for actual, wanted in zip(results, np.split(expected.ravel(), ends), strict=True):
        assert nmse(actual.ravel(), wanted) < (1e-6 if name in THROUGH_F16 else 1e-10)
