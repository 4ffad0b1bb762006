"""Writes a case's folder without transformers, and reads the logits that transformers gave it."""

import json
import zlib
from pathlib import Path

import numpy as np

from tests.formats.writers import write_folder
from tests.llm.architectures.cases import CASES

EXPECTED = Path(__file__).with_name("expected")
TOKENS = np.random.RandomState(5).randint(3, 256, 56).tolist()
COLUMNS = slice(3, None, 32)  # the logits that are stored


def random_weight(name, shape):
    """At a scale that keeps activations near 1. `RandomState` gives the same in every NumPy."""
    random = np.random.RandomState(zlib.crc32(name.encode()))
    if name.endswith("_blocks"):  # MXFP4
        return random.randint(0, 256, shape).astype(np.uint8)
    if name.endswith("_scales"):
        return random.randint(121, 126, shape).astype(np.uint8)
    if len(shape) > 1 and "bias" not in name:
        return random.normal(0, shape[-1] ** -0.5, shape).astype(np.float32)
    is_gain = name.endswith((".weight", "scale", "scalar"))
    return random.normal(is_gain, 0.3, shape).astype(np.float32)


def random_weights(shapes):
    return {name: random_weight(name, shape) for name, shape in shapes.items()}


def stored(name):
    """The tensors' shapes as transformers saves them, and its logits in `COLUMNS`."""
    with np.load(EXPECTED / f"{name}.npz") as arrays:
        return json.loads(arrays["shapes"].tobytes()), arrays["logits"]


def stepwise(name):
    """Its logits after each token, with no later ones. Only under LongRoPE do they differ."""
    with np.load(EXPECTED / f"{name}.npz") as arrays:
        return arrays.get("stepwise", arrays["logits"])


def write(folder, name, **changes):
    return write_folder(folder, CASES[name].config | changes, random_weights(stored(name)[0]))


def worst_error(logits, expected):
    """The NMSE of the worst token."""
    return (np.square(logits - expected).mean(-1) / np.square(expected).mean()).max()
