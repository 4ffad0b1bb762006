"""What all RWKV versions share: layers that mix over time and then over channels."""

from collections.abc import Callable

import ggpy as gg
from ggpy import Tensor
from ggpy.llm.layers.batch import Batch
from ggpy.llm.layers.blocks import Embedding, LayerNorm, Linear
from ggpy.llm.layers.loader import Loader
from ggpy.llm.layers.network import Network
from ggpy.llm.layers.variants import refuse_variants

TimeMix = Callable[[Tensor, Tensor, Batch], Tensor]
"""Takes `x`, and `x` one token earlier."""

HEAD_EPS = 64e-5


def lerp(x: Tensor, other: Tensor, share: Tensor) -> Tensor:
    return x + (other - x) * share


def read_heads(file: Loader) -> tuple[int, int]:
    """How many heads there are, and their size."""
    width, size = file.settings.size("embedding_length"), file.settings.size("wkv.head_size")
    if width % size:
        raise file.settings.error("wkv.head_size", f"it must divide the width, {width}")
    return width // size, size


def read_mixes(file: Loader, name: str, letters: str, width: int) -> list[Tensor]:
    """The share of the previous token in each projection's input, packed or not."""
    if f"{name}_lerp_fused.weight" not in file:
        return [file.vector(f"{name}_lerp_{letter}.weight", width) for letter in letters]
    packed = file.vector(f"{name}_lerp_fused.weight", len(letters), width)
    return [packed[index] for index in range(len(letters))]


class LowRank:
    """`up(activation(down(x)))`, at the rank that the file's pair has."""

    def __init__(
        self, file: Loader, name: str, width: int, activation: Callable[[Tensor], Tensor] | None
    ) -> None:
        self.down = Linear(file, f"{name}1", width, None)
        self.up = Linear(file, f"{name}2", self.down.outputs, width)
        self.activation = activation

    def __call__(self, x: Tensor) -> Tensor:
        low = self.down(x)
        return self.up(self.activation(low) if self.activation else low)


class ChannelMix:
    """A squared-ReLU feed-forward, which a receptance gates before version 7."""

    def __init__(self, file: Loader, name: str, width: int, gated: bool) -> None:
        settings = file.settings
        hidden = settings.size("feed_forward_length") if "feed_forward_length" in settings else None
        self.mixes = read_mixes(file, name, "kr" if gated else "k", width)
        self.key = Linear(file, f"{name}_key", width, hidden)
        self.value = Linear(file, f"{name}_value", self.key.outputs, width)
        self.receptance = Linear(file, f"{name}_receptance", width, width) if gated else None

    def __call__(self, x: Tensor, previous: Tensor) -> Tensor:
        out = self.value(gg.sqr(gg.relu(self.key(lerp(x, previous, self.mixes[0])))))
        if self.receptance is None:
            return out
        return out * gg.sigmoid(self.receptance(lerp(x, previous, self.mixes[1])))


class Layer:
    def __init__(
        self,
        file: Loader,
        name: str,
        time_mix: Callable[[Loader, str], TimeMix],
        gated: bool,
        halves: bool,
    ) -> None:
        width = file.settings.size("embedding_length")
        # The states come in rwkv.cpp's order, so a flat state can pass between the two.
        self.channel_shift = file.state(f"{name}.channel_mix_shift", width)
        self.time_shift = file.state(f"{name}.time_mix_shift", width)
        self.time_norm = _norm(file, f"{name}.attn_norm")
        self.time_mix = time_mix(file, f"{name}.time_mix")
        self.channel_norm = _norm(file, f"{name}.attn_norm_2")
        self.channel_mix = ChannelMix(file, f"{name}.channel_mix", width, gated)
        self.halves = halves

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        y = self.time_norm(x)
        x = x + self.time_mix(y, batch.previous(self.time_shift, y), batch)
        y = self.channel_norm(x)
        x = x + self.channel_mix(y, batch.previous(self.channel_shift, y))
        return x * 0.5 if self.halves else x


def _norm(file: Loader, name: str) -> LayerNorm:
    eps = file.settings.positive("attention.layer_norm_epsilon", 1e-5)
    return LayerNorm(file, name, file.settings.size("embedding_length"), eps=eps)


def network(
    file: Loader,
    time_mix: Callable[[Loader, str], TimeMix],
    gated: bool = True,
    halve_every: int = 0,
) -> Network:
    """`gated` is as in `ChannelMix`. The residual is halved after every `halve_every` layers."""
    refuse_variants(file)
    file.settings.allow_only("token_shift_count", 2)
    file.settings.allow_only("rescale_every_n_layers", halve_every)
    width = file.settings.size("embedding_length")
    embedding, first_norm = Embedding(file, width), _norm(file, "token_embd_norm")
    layers = []
    for index in range(file.settings.size("block_count")):
        halves = halve_every > 0 and (index + 1) % halve_every == 0
        layers.append(Layer(file, f"blk.{index}", time_mix, gated, halves))
    last_norm = _norm(file, "output_norm")
    output = Linear(file, "output", width, embedding.vocabulary)
    return Network(
        embedding.vocabulary,
        embed=lambda tokens: first_norm(embedding(tokens)),
        layers=layers,
        head=lambda x: output(last_norm(x)),
    )
