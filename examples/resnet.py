"""Name what a picture shows, with ResNet-50 written in ggpy's ops.

    python examples/resnet.py cat.jpg

It needs Pillow, to read the picture.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import ggpy as gg

REPO = "microsoft/resnet-50"
DEPTHS = (3, 4, 6, 3)
SIZE, RESIZED = 224, 256
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def resnet50(pixels: gg.Tensor) -> gg.Tensor:
    """The logits of `pixels[batch, height, width, 3]`, which go from 0 to 255."""
    w = load_file(hf_hub_download(REPO, "model.safetensors"))

    def conv(x: gg.Tensor, name: str, stride: int = 1) -> gg.Tensor:
        """With its batch norm folded into the weights."""
        kernel, norm = w[f"{name}.convolution.weight"], f"{name}.normalization"
        gain = w[f"{norm}.weight"] / np.sqrt(w[f"{norm}.running_var"] + 1e-5)
        bias = w[f"{norm}.bias"] - w[f"{norm}.running_mean"] * gain
        kernel = kernel * gain[:, None, None, None]
        return gg.conv(x, kernel, bias, stride=stride, padding=kernel.shape[-1] // 2)

    x = ((pixels / 255 - MEAN) / STD).transpose(0, 3, 1, 2)
    x = gg.relu(conv(x, "resnet.embedder.embedder", stride=2))
    x = gg.pool(x, "max", 3, stride=2, padding=1)
    for stage, depth in enumerate(DEPTHS):
        for block in range(depth):
            name = f"resnet.encoder.stages.{stage}.layers.{block}"
            stride = 2 if stage and not block else 1
            y = gg.relu(conv(x, f"{name}.layer.0"))
            y = gg.relu(conv(y, f"{name}.layer.1", stride))
            shortcut = x if block else conv(x, f"{name}.shortcut", stride)
            x = gg.relu(conv(y, f"{name}.layer.2") + shortcut)
    return x.mean(axis=(2, 3)) @ w["classifier.1.weight"].T + w["classifier.1.bias"]


def read_picture(path: Path) -> np.ndarray:
    """The square at its centre."""
    picture = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    square = ImageOps.fit(picture, (RESIZED, RESIZED))
    return np.asarray(ImageOps.crop(square, (RESIZED - SIZE) // 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pictures", type=Path, nargs="+")
    parser.add_argument("-b", "--backend")
    args = parser.parse_args()
    labels = json.loads(Path(hf_hub_download(REPO, "config.json")).read_bytes())["id2label"]
    chances = gg.soft_max(resnet50(gg.input("pixels", (1, SIZE, SIZE, 3))))[0]
    best = gg.top_k(chances, 3)
    plan = gg.compile([best, chances[best]], args.backend)
    for path in args.pictures:
        for label, chance in zip(*plan(pixels=read_picture(path)[None])):
            print(f"{path}  {chance:4.0%}  {labels[str(label)]}")


if __name__ == "__main__":
    main()
