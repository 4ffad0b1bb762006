"""Llama: grouped-query attention with rotary positions, and a SwiGLU feed-forward."""

from dataclasses import dataclass

import ggpy as gg
from ggpy import Tensor
from ggpy.llm.batch import Batch
from ggpy.llm.loader import Loader
from ggpy.llm.models.blocks import Embedding, Linear, RmsNorm, SwiGlu, merge_heads, split_heads
from ggpy.llm.network import Network


@dataclass(frozen=True)
class Sizes:
    width: int
    heads: int
    kv_heads: int
    head_size: int
    hidden: int
    eps: float


class Rope:
    def __init__(self, file: Loader, head_size: int) -> None:
        settings = file.settings
        settings.allow_only("rope.scaling.type", "none", "linear")
        settings.allow_only("rope.scaling.attn_factor", 1)
        self.size = settings.size("rope.dimension_count", head_size)
        if self.size % 2 or self.size > head_size:
            raise settings.error("rope.dimension_count", f"expected even, and {head_size} at most")
        self.mode = settings.get("rope.mode", str, "normal")
        self.base = settings.positive("rope.freq_base", 10000.0)
        # Older files have the second name, and a factor of 0 means none.
        key = "rope.scaling.factor" if "rope.scaling.factor" in settings else "rope.scale_linear"
        is_scaled = settings.get("rope.scaling.type", str, "linear") == "linear"
        self.scale = 1 / settings.positive(key) if is_scaled and settings.get(key, float, 0) else 1
        name = "rope_freqs.weight"
        self.factors = file.vector(name, self.size // 2) if name in file else None

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        return gg.rope(
            x,
            positions,
            self.size,
            self.mode,
            factors=self.factors,
            freq_base=self.base,
            freq_scale=self.scale,
        )


class Attention:
    def __init__(self, file: Loader, name: str, sizes: Sizes, rope: Rope) -> None:
        query_width, kv_width = sizes.heads * sizes.head_size, sizes.kv_heads * sizes.head_size
        self.head_size = sizes.head_size
        self.rope = rope
        self.query = Linear(file, f"{name}_q", sizes.width, query_width)
        self.key = Linear(file, f"{name}_k", sizes.width, kv_width)
        self.value = Linear(file, f"{name}_v", sizes.width, kv_width)
        self.output = Linear(file, f"{name}_output", query_width, sizes.width)
        self.keys = file.cache(f"{name}_keys", kv_width)
        self.values = file.cache(f"{name}_values", kv_width)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        q = self.rope(split_heads(self.query(x), self.head_size), batch.positions)
        k = self.rope(split_heads(self.key(x), self.head_size), batch.positions)
        v = split_heads(self.value(x), self.head_size)
        return self.output(merge_heads(batch.attend(self.keys, self.values, q, k, v)))


class Layer:
    def __init__(self, file: Loader, index: int, sizes: Sizes, rope: Rope) -> None:
        name = f"blk.{index}"
        self.attention_norm = RmsNorm(file, f"{name}.attn_norm", sizes.width, sizes.eps)
        self.attention = Attention(file, f"{name}.attn", sizes, rope)
        self.feed_forward_norm = RmsNorm(file, f"{name}.ffn_norm", sizes.width, sizes.eps)
        self.feed_forward = SwiGlu(file, f"{name}.ffn", sizes.width, sizes.hidden)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        x = x + self.attention(self.attention_norm(x), batch)
        return x + self.feed_forward(self.feed_forward_norm(x))


def read_sizes(file: Loader) -> Sizes:
    settings = file.settings
    width, heads = settings.size("embedding_length"), settings.size("attention.head_count")
    kv_heads = settings.size("attention.head_count_kv", heads)
    if heads % kv_heads:
        raise settings.error("attention.head_count_kv", f"it must divide the {heads} heads")
    head_size = settings.size("attention.key_length", width // heads)
    settings.allow_only("attention.value_length", head_size)
    settings.allow_only("attention.causal", True)
    settings.allow_only("expert_count", 0)
    for option in ("sliding_window", "scale", "clamp_kqv", "max_alibi_bias"):
        settings.allow_only(f"attention.{option}", 0)
    hidden = settings.size("feed_forward_length")
    eps = settings.positive("attention.layer_norm_rms_epsilon")
    return Sizes(width, heads, kv_heads, head_size, hidden, eps)


def build(file: Loader) -> Network:
    sizes = read_sizes(file)
    embedding = Embedding(file, sizes.width)
    rope = Rope(file, sizes.head_size)
    layers = [Layer(file, index, sizes, rope) for index in range(file.settings.size("block_count"))]
    norm = RmsNorm(file, "output_norm", sizes.width, sizes.eps)
    is_tied = "output.weight" not in file
    output = embedding.table if is_tied else file.matrix("output.weight", *embedding.table.shape)
    return Network(
        embedding.vocabulary,
        embed=embedding,
        layers=layers,
        head=lambda x: gg.mul_mat(output, norm(x)),
        context=file.settings.size("context_length"),
    )
