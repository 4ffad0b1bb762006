"""llama.cpp's logits in F32, through ctypes. The structures are those of release 9222."""

import ctypes
from ctypes import POINTER, c_float, c_int32, c_uint64, c_void_p

import numpy as np


class _ModelSettings(ctypes.Structure):
    _fields_ = (("lists", c_void_p * 2), ("gpu_layers", c_int32), ("rest", c_uint64 * 16))


class _ContextSettings(ctypes.Structure):
    _fields_ = (
        ("before", c_int32 * 11),
        ("flash_attention", c_int32),
        ("between", c_uint64 * 6),
        ("key_type", c_int32),
        ("value_type", c_int32),
        ("rest", c_uint64 * 16),
    )


class _Batch(ctypes.Structure):
    _fields_ = (
        ("count", c_int32),
        ("tokens", c_void_p),
        ("unset", c_void_p * 4),
        ("wanted", c_void_p),
    )


def logits(folder, path, tokens):
    """`(len(tokens), vocabulary)` for a GGUF file, from the libllama in the folder."""
    library = ctypes.CDLL(str(folder / "libllama.so"))

    def call(name, result, *arguments):
        function = getattr(library, f"llama_{name}")
        function.restype = result
        value = function(*arguments)
        assert result is not c_void_p or value, f"llama_{name} failed"
        return c_void_p(value) if result is c_void_p else value

    call("backend_init", None)
    settings = call("model_default_params", _ModelSettings)
    settings.gpu_layers = 0
    model = call("model_load_from_file", c_void_p, bytes(path), settings)
    settings = call("context_default_params", _ContextSettings)
    settings.flash_attention = settings.key_type = settings.value_type = 0  # off, F32 and F32
    context = call("init_from_model", c_void_p, model, settings)

    ids, wanted = np.array(tokens, np.int32), np.ones(len(tokens), np.int8)
    batch = _Batch(count=len(ids), tokens=ids.ctypes.data, wanted=wanted.ctypes.data)
    assert call("decode", c_int32, context, batch) == 0
    vocabulary = call("vocab_n_tokens", c_int32, call("model_get_vocab", c_void_p, model))
    rows = call("get_logits", POINTER(c_float), context)
    result = np.ctypeslib.as_array(rows, (len(ids), vocabulary)).copy()
    call("free", None, context)
    call("model_free", None, model)
    return result
