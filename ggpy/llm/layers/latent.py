"""Multi-head latent attention (MLA), and the low-rank pairs of matrices that it uses."""

import ggpy as gg
from ggpy import Tensor
from ggpy.llm.layers.batch import Batch
from ggpy.llm.layers.blocks import Linear, RmsNorm, merge_heads, split, split_heads
from ggpy.llm.layers.loader import Loader
from ggpy.llm.layers.rope import Rope


class LowRank:
    def __init__(
        self, file: Loader, name: str, inputs: int, outputs: int, eps: float | None = None
    ) -> None:
        """With an `eps`, a norm lies between the two matrices."""
        self.down = Linear(file, f"{name}_a", inputs, None)
        self.norm = RmsNorm(file, f"{name}_a_norm", self.down.outputs, eps) if eps else None
        self.up = Linear(file, f"{name}_b", self.down.outputs, outputs)

    def __call__(self, x: Tensor) -> Tensor:
        low = self.down(x)
        return self.up(self.norm(low) if self.norm else low)


class LatentAttention:
    """Caches one latent for all heads, and projects the queries into its space.

    A key is a head's own part, made from the latent, and then a part that all heads share. Only
    the shared part has RoPE, if there is one. `gain` multiplies the scores.
    """

    def __init__(
        self,
        file: Loader,
        name: str,
        width: int,
        eps: float,
        rope: Rope | None = None,
        gain: float = 1.0,
    ) -> None:
        settings = file.settings
        heads, rank = settings.size("attention.head_count"), settings.size("attention.kv_lora_rank")
        size = settings.size("attention.key_length_mla")
        shared = settings.size("rope.dimension_count")
        if shared >= size:
            raise settings.error("rope.dimension_count", f"expected less than a key's {size}")
        value_size = settings.size("attention.value_length_mla")
        self.rank, self.own, self.shared = rank, size - shared, shared
        self.rope, self.scale = rope, gain * size**-0.5
        self.query = (
            LowRank(file, f"{name}_q", width, heads * size, eps)
            if f"{name}_q_a.weight" in file
            else Linear(file, f"{name}_q", width, heads * size)
        )
        self.compress = Linear(file, f"{name}_kv_a_mqa", width, rank + shared)
        self.norm = RmsNorm(file, f"{name}_kv_a_norm", rank, eps)
        self.key = file.matrix(f"{name}_k_b.weight", heads, rank, self.own)
        self.value = file.matrix(f"{name}_v_b.weight", heads, value_size, rank)
        self.output = Linear(file, f"{name}_output", heads * value_size, width)
        self.latents = file.cache(f"{name}_latents", rank + shared)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        size = self.own + self.shared
        own_query, shared_query = split(split_heads(self.query(x), size), self.own, self.shared)
        latent, shared_key = split(self.compress(x), self.rank, self.shared)
        if self.rope:
            shared_query = self.rope(shared_query, batch)
            shared_key = self.rope(shared_key[:, :, None], batch)[:, :, 0]
        q = gg.concat(for_each_head(self.key, own_query), shared_query)
        k = gg.concat(self.norm(latent), shared_key)
        out = batch.attend_to_latents(self.latents, q, k, self.rank, scale=self.scale)
        return self.output(merge_heads(for_each_head(self.value, out)))


def for_each_head(matrices: Tensor, x: Tensor) -> Tensor:
    """Each head of `x[sequences, tokens, heads, size]` times that head's matrix."""
    by_head = x.reshape(-1, *x.shape[2:]).transpose(1, 0, 2)
    return gg.mul_mat(matrices, by_head).transpose(1, 0, 2).reshape(*x.shape[:3], -1)
