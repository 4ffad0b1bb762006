"""Llama: grouped-query attention with rotary positions, and a SwiGLU feed-forward."""

from ggpy import Tensor
from ggpy.llm.layers.batch import Batch
from ggpy.llm.layers.blocks import Linear, RmsNorm, SwiGlu, merge_heads, split_heads
from ggpy.llm.layers.decoder import Layer, Qkv, Rope, Sizes, decoder, read_sizes
from ggpy.llm.layers.loader import Loader
from ggpy.llm.layers.network import Network


class Attention:
    def __init__(self, file: Loader, name: str, sizes: Sizes, rope: Rope) -> None:
        query_width, kv_width = sizes.heads * sizes.head_size, sizes.kv_heads * sizes.head_size
        self.head_size = sizes.head_size
        self.rope = rope
        self.qkv = Qkv(file, name, sizes.width, query_width, kv_width)
        self.output = Linear(file, f"{name}_output", query_width, sizes.width)
        self.keys = file.cache(f"{name}_keys", kv_width)
        self.values = file.cache(f"{name}_values", kv_width)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        q, k, v = (split_heads(each, self.head_size) for each in self.qkv(x))
        q, k = self.rope(q, batch.positions), self.rope(k, batch.positions)
        return self.output(merge_heads(batch.attend(self.keys, self.values, q, k, v)))


def build(file: Loader) -> Network:
    settings, sizes = file.settings, read_sizes(file)
    settings.allow_only("expert_count", 0)
    rope = Rope(file, sizes.head_size, settings.get("rope.mode", str, "normal"))

    def layer(index: int) -> Layer:
        name = f"blk.{index}"
        return Layer(
            RmsNorm(file, f"{name}.attn_norm", sizes.width, sizes.eps),
            Attention(file, f"{name}.attn", sizes, rope),
            RmsNorm(file, f"{name}.ffn_norm", sizes.width, sizes.eps),
            SwiGlu(file, f"{name}.ffn", sizes.width, settings.size("feed_forward_length")),
        )

    return decoder(file, layer, sizes.width, sizes.eps)
