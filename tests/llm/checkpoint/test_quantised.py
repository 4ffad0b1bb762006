"""Quantised safetensors give the logits of the values that their formats define."""

import json

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import ggpy as gg
from ggpy import llm
from ggpy.formats import encodings
from ggpy.llm import reading
from ggpy.llm.checkpoint import transformers
from ggpy.llm.convert.conversion import convert
from tests.formats.writers import write_folder
from tests.llm import hybrids, tiny
from tests.llm.hybrid_logits import true_logits
from tests.llm.tiny import TOKENS
from tests.measures import nmse

FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def packed(codes, bits=4, order=None):
    """Along the last axis, in words of which the lowest bits come first."""
    parts = codes.reshape(*codes.shape[:-1], -1, 32 // bits)[..., order or slice(None)]
    words = (parts.astype(np.uint64) << np.arange(0, 32, bits, np.uint64)).sum(-1)
    return words.astype(np.uint32).view(np.int32)


def integers(rng, shape, group, bits=4, symmetric=False):
    """Codes, zero points and scales, and the values that they stand for."""
    grid = (shape[0], shape[1] // group)
    codes = rng.integers(0, 2**bits, shape)
    points = np.full(grid, 2 ** (bits - 1)) if symmetric else rng.integers(0, 2**bits, grid)
    scales = (rng.uniform(0.1, 0.3, grid) / 2**bits).astype(np.float16)
    return (
        codes,
        points,
        scales,
        (codes - points.repeat(group, 1)) * scales.astype(float).repeat(group, 1),
    )


def awq(rng, shape, group=128):
    codes, points, scales, values = integers(rng, shape, group)
    qweight, qzeros = (packed(x.T, order=[0, 2, 4, 6, 1, 3, 5, 7]) for x in (codes, points))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, values


def gptq(rng, shape, group=128, bits=4, less=1):
    codes, points, scales, values = integers(rng, shape, group, bits, symmetric=bits == 8)
    parts = {"qweight": packed(codes, bits).T, "qzeros": packed((points.T - less) % 2**bits, bits)}
    return parts | {"scales": scales.T, "g_idx": np.int32(np.arange(shape[1]) // group)}, values


def shuffled(rng, shape, make, *arguments):
    """In activation order: any column may belong to any group."""
    parts, values = make(rng, shape, *arguments)
    places = rng.permutation(shape[1])
    leaf, groups = ("qweight", "g_idx") if "qweight" in parts else ("weight_packed", "weight_g_idx")
    turn = np.transpose if leaf == "qweight" else np.asarray
    codes = (turn(parts[leaf])[..., None] >> np.arange(0, 32, 4) & 15).reshape(shape)
    parts |= {leaf: turn(packed(codes[:, places])), groups: np.int32(places // 32)}
    return parts, values[:, places]


def compressed(rng, shape, symmetric):
    codes, points, scales, values = integers(rng, shape, 32, symmetric=symmetric)
    parts = {
        "weight_packed": packed(codes),
        "weight_scale": scales,
        "weight_shape": np.array(shape),
    }
    return parts | ({} if symmetric else {"weight_zero_point": packed(points.T).T}), values


def mxfp4(rng, shape):
    codes, exponents = (
        rng.integers(0, 16, shape),
        rng.integers(118, 122, (shape[0], shape[1] // 32)),
    )
    parts = {"weight_packed": packed(codes).view(np.uint8), "weight_scale": np.uint8(exponents)}
    return parts, FP4[codes] * 2.0 ** (exponents - 127).repeat(32, 1)


def fp8(rng, shape, tile=(128, 128), name="weight_scale_inv"):
    codes = (rng.standard_normal(shape) ** 3 * 20).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
    tile = [size or whole for size, whole in zip(tile, shape)]
    scales = np.float32(rng.uniform(5e-4, 2e-3, [-(-a // b) for a, b in zip(shape, tile)]))
    each = np.kron(scales, np.ones(tile))[: shape[0], : shape[1]]
    parts = {"weight": codes, name: scales.squeeze() if scales.size == 1 else scales}
    return parts | {"input_scale": np.ones((), np.float32)}, codes.astype(float) * each


def ct(form, **weights):
    groups = {"group_0": {"weights": weights}}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}


AWQ, GPTQ = ({"quant_method": x, "bits": 4, "group_size": 128} for x in ("awq", "gptq"))
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
SCHEMES = {  # the settings, the type that it runs as, and the maker with its arguments
    "awq": (AWQ | {"version": "gemm"}, "int4_g128", awq),
    "awq-64": (AWQ | {"group_size": 64}, "int4_g64", awq, 64),
    "gptq": (GPTQ, "int4_g128", gptq),
    "gptq-rows": (GPTQ | {"group_size": -1}, "int4_g128", gptq, 384),
    "gptq-v2": (GPTQ | {"checkpoint_format": "gptq_v2"}, "int4_g128", gptq, 128, 4, 0),
    "gptq-8": (GPTQ | {"bits": 8}, "q8_0", gptq, 128, 8),
    "packed": (ct("pack-quantized", num_bits=4), "q4_0", compressed, True),
    "packed-points": (ct("pack-quantized", num_bits=4), "int4_g32", compressed, False),
    "mxfp4": (ct("mxfp4-pack-quantized"), "mxfp4", mxfp4),
    "fp8": (FP8, "fp8", fp8),
    "fp8-whole": ({"quant_method": "fp8"}, "fp8", fp8, (0, 0), "weight_scale"),
    "fp8-rows": (ct("float-quantized"), "fp8", fp8, (1, 0), "weight_scale"),
    "fp8-narrow": (FP8 | {"weight_block_size": [32, 32]}, "f32", fp8, (32, 32)),
}


def write(folder, config, tensors):
    return write_folder(
        folder, config, {name: np.array(x, order="C") for name, x in tensors.items()}
    )


def read_one(folder, settings, parts):
    config = {"model_type": "other", "quantization_config": settings}
    write(folder, config, {f"a.{name}": x for name, x in parts.items()})
    ((name, tensor),) = transformers.read(
        folder, transformers.read_config(folder), None
    ).tensors.items()
    assert name == "a.weight"
    return tensor


@pytest.mark.parametrize("name", SCHEMES)
def test_a_weight_keeps_its_values_and_its_size(tmp_path, name):
    settings, dtype, make, *arguments = SCHEMES[name]
    parts, values = make(np.random.default_rng(0), (264, 384), *arguments)
    tensor = read_one(tmp_path, settings, parts)
    assert (tensor.dtype, tensor.shape) == (dtype, values.shape)
    np.testing.assert_allclose(encodings.to_f32(tensor), values, rtol=1e-7)
    assert dtype == "f32" or tensor.data.nbytes < 1.1 * sum(x.nbytes for x in parts.values())


@pytest.mark.parametrize(
    ("name", "settings", "parts", "message"),
    [
        ("gptq", {}, {"g_idx": np.int32(np.arange(256) % 3)}, "128 columns to each group"),
        ("gptq", {"bits": 3}, {}, "quantization_config.bits is 3"),
        ("gptq", {"group_size": 64}, {}, r"scales' has shape \(2, 8\)"),
        ("gptq-8", {}, {"qzeros": np.zeros((2, 2), np.int32)}, "only symmetric"),
        ("awq", {"version": "gemv"}, {}, "version is 'gemv'"),
        ("awq", {}, {"scales": np.full((2, 8), 1e5, np.float32)}, "does not fit in f16"),
        ("awq", {}, {"qzeros": None}, "qzeros is missing"),
        ("fp8", {}, {"weight_scale_inv": np.ones((3, 3), np.float32)}, "fits no blocks"),
        ("fp8", {}, {"weight": np.full((8, 256), np.nan, ml_dtypes.float8_e4m3fn)}, "holds a NaN"),
        ("fp8", {"quant_method": "bitsandbytes"}, {}, "quant_method is 'bitsandbytes'"),
    ],
)
def test_what_would_give_other_values_is_refused(tmp_path, name, settings, parts, message):
    usual, _, make, *arguments = SCHEMES[name]
    parts = make(np.random.default_rng(0), (8, 256), *arguments)[0] | parts
    with pytest.raises(gg.FileError, match=message):
        read_one(tmp_path, usual | settings, {k: x for k, x in parts.items() if x is not None}).data  # noqa: B018


def quantised(tensors, make, *arguments):
    """What a file holds with each projection quantised, and the values of that."""
    rng, stored, values = np.random.default_rng(0), dict(tensors), dict(tensors)
    for name, x in tensors.items():
        if "proj" in name and name.endswith(".weight") and not (x.shape[1] % 32 or len(x) % 8):
            parts, values[name] = make(rng, stored.pop(name).shape, *arguments)
            stored |= {name.removesuffix("weight") + leaf: part for leaf, part in parts.items()}
    return stored, values


@pytest.mark.parametrize("architecture", hybrids.CONFIGS)
def test_a_model_with_rearranged_weights_and_experts_has_the_true_logits(tmp_path, architecture):
    config, weights = hybrids.make(architecture)
    stored, values = quantised(weights, fp8, (1, 0), "weight_scale")
    folder = write(tmp_path, config | {"quantization_config": {"quant_method": "fp8"}}, stored)
    assert "fp8" in {x.dtype for x in reading.read(folder).tensors.values()}
    logits = llm.load(folder, "numpy", precision="exact").logits(TOKENS)
    assert nmse(logits, true_logits(config, values, TOKENS)) < 1e-8


@pytest.mark.parametrize(
    ("settings", "maker"),
    [
        (AWQ, (awq, 32)),
        (GPTQ, (shuffled, gptq, 32)),
        (ct("pack-quantized", num_bits=4), (shuffled, compressed, False)),
    ],
)
def test_a_model_of_integers_runs_and_converts(tmp_path, settings, maker):
    plain = tiny.write_llama_folder(tmp_path / "plain", *tiny.llama())
    config = json.loads((plain / "config.json").read_text())
    stored, values = quantised(safetensors.numpy.load_file(plain / "model.safetensors"), *maker)
    write(plain, config, values)
    folder = write(
        tmp_path / "ours", config | {"quantization_config": settings | {"group_size": 32}}, stored
    )
    expected, found, converted = (
        llm.load(path, "numpy", precision="exact").logits(TOKENS)
        for path in (plain, folder, convert(folder, tmp_path / "out.gguf"))
    )
    assert nmse(found, expected) < 1e-10
    assert nmse(converted, expected) < 1e-5
