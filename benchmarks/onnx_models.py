"""The models that `compare_onnx.py` times: each as a torch module, an ONNX file and its inputs."""

from pathlib import Path
from typing import Any

import numpy as np

CHECKPOINTS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "resnet50": "microsoft/resnet-50",
    "vit": "google/vit-base-patch16-224",
    "whisper": "openai/whisper-tiny",
}
SHAPES: dict[str, dict[str, Any]] = {
    "minilm": {
        "model_type": "bert",
        "hidden_size": 384,
        "num_hidden_layers": 6,
        "intermediate_size": 1536,
    },
    "resnet50": {"model_type": "resnet", "num_labels": 1000},
    "vit": {"model_type": "vit", "num_labels": 1000},
    "whisper": {"model_type": "whisper"},
}
"""Where each checkpoint differs from the defaults of its architecture."""
SENTENCE_LENGTHS = (8, 16, 32)


def calls(name: str) -> dict[str, dict[str, np.ndarray]]:
    """The inputs of each timed call, at batch 1, by its label."""
    dice = np.random.default_rng(0)
    if name == "minilm":
        return {
            f"minilm, {length} tokens": {
                "input_ids": dice.integers(1000, 30000, (1, length)),
                "attention_mask": np.ones((1, length), np.int64),
                "token_type_ids": np.zeros((1, length), np.int64),
            }
            for length in SENTENCE_LENGTHS
        }
    if name == "whisper":
        return {name: {"input_features": dice.standard_normal((1, 80, 3000), np.float32)}}
    return {name: {"pixel_values": dice.standard_normal((1, 3, 224, 224), np.float32)}}


def module(name: str, is_random: bool = False) -> Any:
    """It takes a dict of inputs, and returns one tensor. Random weights are always the same."""
    import torch
    import transformers

    is_classifier = name in ("resnet50", "vit")
    kind = transformers.AutoModelForImageClassification if is_classifier else transformers.AutoModel
    if is_random:
        torch.manual_seed(0)
        model = kind.from_config(transformers.AutoConfig.for_model(**SHAPES[name]))
        for vector in (x for x in model.parameters() if x.ndim == 1):
            vector.data += 0.02 * torch.randn_like(vector)  # or biases of zero would be dropped
    else:
        model = kind.from_pretrained(CHECKPOINTS[name])

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model.encoder if name == "whisper" else model

        def forward(self, inputs: dict[str, Any]) -> Any:
            return self.model(**inputs)[0]

    return FirstOutput().eval()


def onnx_file(name: str, folder: Path, is_random: bool = False) -> Path:
    """MiniLM's published file. The others are exported into the folder, once."""
    if name == "minilm" and not is_random:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    path = folder / f"{name}{'-random' * is_random}.onnx"
    if not path.exists():
        import torch

        folder.mkdir(parents=True, exist_ok=True)
        inputs = {key: torch.from_numpy(x) for key, x in next(iter(calls(name).values())).items()}
        tokens = torch.export.Dim("sequence_length", max=512)
        axes = {key: {1: tokens} if name == "minilm" else None for key in inputs}
        given = {"kwargs": {"inputs": inputs}, "dynamic_shapes": {"inputs": axes}}
        made = module(name, is_random)
        torch.onnx.export(made, (), path, input_names=list(inputs), verbose=False, **given)
    return path
