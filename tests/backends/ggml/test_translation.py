"""What the ggml backend does without libggml."""

import numpy as np
import pytest

import ggpy as gg
from ggpy_ggml import GgmlBackend
from ggpy_ggml.backend import translated
from ggpy_ggml.program import Refusal


def calls(node, **options):
    steps = translated(gg.Span.unfused([node], gg.Options(**options))).steps
    return [(name, *given) for name, given in steps if name not in ("place", "keep")]


def test_quantised_blocks_go_to_ggml_as_they_are():
    w = gg.const(np.zeros(8 * 144, np.uint8), "q4_k", (8, 256))
    assert calls(gg.mul_mat(w[2:6], gg.input("x", (3, 256)))) == [
        ("new_tensor_4d", 12, 256, 8, 1, 1),  # GGML_TYPE_Q4_K
        ("view_4d", (1,), 256, 4, 1, 1, 144, 576, 576, 288),
        ("new_tensor_4d", 0, 256, 3, 1, 1),
        ("mul_mat", (2,), (4,)),
    ]


def test_rope_gets_its_arguments_as_they_were_written():
    x, positions = gg.input("x", (5, 2, 16)), gg.input("positions", (5,), "i32")
    options = {"freq_base": 500, "freq_scale": 0.25, "ext_factor": 1, "attn_factor": 1.5}
    node = gg.rope(x, positions, 8, "neox", n_ctx_orig=64, beta_slow=2, **options)
    assert calls(node)[-1][3:] == (None, 8, 2, 64, 500.0, 0.25, 1.0, 1.5, 32.0, 2.0)


def test_sorts_keep_their_arguments():
    x = gg.input("x", (9,))
    assert (gg.argsort(x, "desc").params["order"], gg.top_k(x, 4).params["k"]) == ("desc", 4)


def test_what_ggml_cannot_say_is_refused():
    with pytest.raises(Refusal, match="negative"):
        calls(-gg.input("x", (4, 4))[::-1])


def test_a_missing_or_broken_library_is_named(monkeypatch, tmp_path):
    monkeypatch.delenv("GGPY_GGML_LIB", raising=False)
    with pytest.raises(gg.BackendError, match="set GGPY_GGML_LIB"):
        GgmlBackend("ggml")
    monkeypatch.setenv("GGPY_GGML_LIB", str(tmp_path))
    with pytest.raises(gg.BackendError, match="there is no libggml-base in"):
        GgmlBackend("ggml")
    for name in ("libggml-base.so", "libggml.so"):
        (tmp_path / name).write_text("no library")
    with pytest.raises(gg.BackendError, match=r"ggml stopped .*libggml-base\.so"):
        GgmlBackend("ggml")
