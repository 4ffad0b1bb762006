"""Random weights of every type, with their values as `gguf` reads them."""

import gguf
import ml_dtypes
import numpy as np

import ggpy as gg

FLOATS = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}


def _kind(dtype):
    return gguf.GGMLQuantizationType[dtype.upper()]


def dequantised(blocks, dtype, shape):
    return gguf.dequantize(blocks.reshape(-1, blocks.shape[-1]), _kind(dtype)).reshape(shape)


def random_blocks(rng, dtype, shape):
    """Random bytes, drawn again until every block's values are finite and of a like size."""
    values, nbytes = gguf.GGML_QUANT_SIZES[_kind(dtype)]
    count, kept = int(np.prod(shape)) // values, []
    while sum(map(len, kept)) < min(count, 509):
        blocks = rng.integers(0, 256, (2048, nbytes), np.uint8)
        with np.errstate(all="ignore"):
            sizes = np.abs(gguf.dequantize(blocks, _kind(dtype))).max(1)
        kept.append(blocks[(sizes > 0.25) & (sizes < 8)])
    return rng.choice(np.concatenate(kept), count).reshape(*shape[:-1], -1)


def random_weight(rng, dtype, shape):
    """A const, and its values in float64."""
    if dtype in FLOATS:
        values = rng.standard_normal(shape).astype(FLOATS[dtype])
        return gg.const(values), values.astype(np.float64)
    blocks = random_blocks(rng, dtype, shape)
    values = dequantised(blocks, dtype, shape).astype(np.float64)
    return gg.const(blocks, dtype=dtype, shape=shape), values
