"""Stores what transformers makes of the cases: `python -m tests.llm.architectures.record NAME...`.

Without names, it records them all.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.formats.writers import write_folder
from tests.llm.architectures import folders
from tests.llm.architectures.cases import CASES


def _unquantised(config):
    return {key: value for key, value in config.items() if key != "quantization_config"}


def shapes_of(config, folder):
    """Those of the tensors that transformers saves."""
    folder = write_folder(folder, _unquantised(config), {})
    model = getattr(transformers, config["architectures"][0])
    model(transformers.AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    shapes = {}
    for name, values in safetensors.numpy.load_file(folder / "model.safetensors").items():
        if "quantization_config" in config and name.endswith("_proj"):
            experts, columns, rows = values.shape
            shapes[f"{name}_scales"] = (experts, rows, columns // 32)
            shapes[f"{name}_blocks"] = (experts, rows, columns // 32, 16)
        else:
            shapes[name] = values.shape
    return dict(sorted(shapes.items()))


def peer(config, shapes, folder):
    """transformers' model with the case's weights. It runs MXFP4 only on a GPU, so as floats."""
    weights = folders.random_weights(shapes)
    for name in [x.removesuffix("_blocks") for x in weights if x.endswith("_blocks")]:
        parts = (torch.tensor(weights.pop(f"{name}_{x}")) for x in ("blocks", "scales"))
        weights[name] = convert_moe_packed_tensors(*parts, dtype=torch.float32).numpy()
    model, report = getattr(transformers, config["architectures"][0]).from_pretrained(
        write_folder(folder, _unquantised(config), weights),
        dtype="float32",
        attn_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values()), report
    return model.eval()


def logits_of(model, length=None):
    with torch.no_grad():
        return model(input_ids=torch.tensor([folders.TOKENS[:length]])).logits[0].numpy()


def stepwise(model):
    if model.config.model_type != "phi3":
        return logits_of(model)
    return np.stack([logits_of(model, 1 + at)[-1] for at in range(len(folders.TOKENS))])


def record(name):
    with tempfile.TemporaryDirectory() as folder:
        shapes = shapes_of(CASES[name].config, Path(folder, "blank"))
        model = peer(CASES[name].config, shapes, Path(folder, "model"))
        logits = {"logits": logits_of(model), "stepwise": stepwise(model)}
    if folders.worst_error(*logits.values()) < 1e-9:
        del logits["stepwise"]
    text = np.frombuffer(json.dumps(shapes).encode(), np.uint8)
    path = folders.EXPECTED / f"{name}.npz"
    np.savez_compressed(path, shapes=text, **{x: y[:, folders.COLUMNS] for x, y in logits.items()})


if __name__ == "__main__":
    for each in sys.argv[1:] or CASES:
        record(each)
