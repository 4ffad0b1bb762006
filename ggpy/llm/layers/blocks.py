"""Small layers that several architectures share. `name` is the stem of their tensors' names."""

import itertools

import ggpy as gg
from ggpy import Tensor
from ggpy.llm.layers.loader import Loader


class Embedding:
    def __init__(self, file: Loader, width: int) -> None:
        vocabulary = file.settings.size("vocab_size") if "vocab_size" in file.settings else None
        self.table = file.matrix("token_embd.weight", vocabulary, width)
        self.vocabulary = self.table.shape[0]

    def __call__(self, tokens: Tensor) -> Tensor:
        return gg.get_rows(self.table, tokens)


class Linear:
    """With its bias and its adapters, if any. `outputs=None` takes that size from the weight."""

    def __init__(self, file: Loader, name: str, inputs: int, outputs: int | None) -> None:
        self.weight = file.matrix(f"{name}.weight", outputs, inputs)
        self.outputs = self.weight.shape[0]
        self.bias = file.vector(f"{name}.bias", self.outputs) if f"{name}.bias" in file else None
        self.order = file.column_order(name, inputs)
        self.adapters = file.adapters(f"{name}.weight", self.outputs, inputs)

    def __call__(self, x: Tensor) -> Tensor:
        y = gg.mul_mat(self.weight, x if self.order is None else x[..., self.order])
        for a, b, scale in self.adapters:
            y = y + gg.mul_mat(b, gg.mul_mat(a, x)) * scale
        return y if self.bias is None else y + self.bias


class LayerNorm:
    """Normalises the last axis; a shape of `heads, size` makes it a group norm."""

    def __init__(self, file: Loader, name: str, *shape: int, eps: float) -> None:
        self.weight = file.vector(f"{name}.weight", *shape)
        self.bias = file.vector(f"{name}.bias", *shape)
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return gg.norm(x, self.eps) * self.weight + self.bias


class RmsNorm:
    def __init__(self, file: Loader, name: str, width: int, eps: float | None = None) -> None:
        self.weight = file.vector(f"{name}.weight", width)
        self.eps = eps or file.settings.positive("attention.layer_norm_rms_epsilon")

    def __call__(self, x: Tensor) -> Tensor:
        return gg.rms_norm(x, self.eps) * self.weight


class SwiGlu:
    def __init__(
        self, file: Loader, name: str, width: int, hidden: int | None, suffix: str = ""
    ) -> None:
        self.gate = Linear(file, f"{name}_gate{suffix}", width, hidden)
        self.up = Linear(file, f"{name}_up{suffix}", width, self.gate.outputs)
        self.down = Linear(file, f"{name}_down{suffix}", self.gate.outputs, width)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(gg.swiglu(self.gate(x), self.up(x)))


class GeGlu(SwiGlu):
    def __call__(self, x: Tensor) -> Tensor:
        return self.down(gg.geglu(self.gate(x), self.up(x)))


def split(x: Tensor, *widths: int) -> list[Tensor]:
    """The last axis, split into parts of these widths."""
    return [x[..., end - width : end] for width, end in zip(widths, itertools.accumulate(widths))]


def split_heads(x: Tensor, size: int) -> Tensor:
    return x.reshape(*x.shape[:-1], -1, size)


def merge_heads(x: Tensor) -> Tensor:
    return x.reshape(*x.shape[:-2], -1)
