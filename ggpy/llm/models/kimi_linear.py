"""Kimi-Linear: delta nets that decay by channel (KDA), latent attention (MLA), and experts."""

import ggpy as gg
from ggpy import Tensor
from ggpy.llm.layers.batch import Batch
from ggpy.llm.layers.blocks import Linear, RmsNorm, SwiGlu, merge_heads, split, split_heads
from ggpy.llm.layers.decoder import Layer, Qkv, decoder
from ggpy.llm.layers.delta import DeltaMemory, ShortConvolution, inner_eps
from ggpy.llm.layers.experts import Experts, SigmoidRouter
from ggpy.llm.layers.loader import Loader
from ggpy.llm.layers.network import Network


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


class DeltaAttention:
    def __init__(self, file: Loader, name: str, width: int, eps: float) -> None:
        self.beta = Linear(file, f"{name}.ssm_beta", width, None)
        heads, size = self.beta.outputs, file.settings.size("kda.head_dim")
        inner = heads * size
        self.head_size = size
        self.qkv = Qkv(file, f"{name}.attn", width, inner, inner)
        self.convolutions = [ShortConvolution(file, f"{name}.ssm_conv1d_{n}", inner) for n in "qkv"]
        self.step = LowRank(file, f"{name}.ssm_f", width, inner)
        self.step_bias = file.vector(f"{name}.ssm_dt.bias", inner)
        self.rate = file.vector(f"{name}.ssm_a", heads, 1)  # -exp(A_log)
        self.memory = DeltaMemory(file, name, heads, size, eps)
        self.gate = LowRank(file, f"{name}.ssm_g", width, inner)
        self.output = Linear(file, f"{name}.attn_output", inner, width)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        q, k, v = (
            split_heads(convolution(projected, batch), self.head_size)
            for convolution, projected in zip(self.convolutions, self.qkv(x))
        )
        step = gg.softplus(self.step(x) + self.step_bias)
        log_decay = split_heads(step, self.head_size) * self.rate
        out = self.memory(q, k, v, log_decay, gg.sigmoid(self.beta(x))[..., None], batch)
        return self.output(merge_heads(out) * gg.sigmoid(self.gate(x)))


class LatentAttention:
    """Caches one latent for all heads, and takes the queries into its space. It has no RoPE.

    A key is a head's own part, made from the latent, and then a part that all heads share.
    """

    def __init__(self, file: Loader, name: str, width: int, eps: float) -> None:
        settings = file.settings
        heads, rank = settings.size("attention.head_count"), settings.size("attention.kv_lora_rank")
        size, shared = (
            settings.size("attention.key_length_mla"),
            settings.size("rope.dimension_count"),
        )
        if shared >= size:
            raise settings.error("rope.dimension_count", f"expected less than a key's {size}")
        value_size = settings.size("attention.value_length_mla")
        self.rank, self.own, self.shared = rank, size - shared, shared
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
        q = gg.concat(for_each_head(self.key, own_query), shared_query)
        k = gg.concat(self.norm(latent), shared_key)
        out = batch.attend_to_latents(self.latents, q, k, self.rank, scale=size**-0.5)
        return self.output(merge_heads(for_each_head(self.value, out)))


def for_each_head(matrices: Tensor, x: Tensor) -> Tensor:
    """Each head of `x[sequences, tokens, heads, size]` times that head's matrix."""
    by_head = x.reshape(-1, *x.shape[2:]).transpose(1, 0, 2)
    return gg.mul_mat(matrices, by_head).transpose(1, 0, 2).reshape(*x.shape[:3], -1)


class SparseFeedForward:
    """Routed experts, and the shared ones, which files store as one wide expert."""

    def __init__(self, file: Loader, name: str, width: int) -> None:
        settings = file.settings
        self.experts = Experts(file, name, width, SigmoidRouter(file, name, width))
        shared = settings.get("expert_shared_count", int) * self.experts.down.shape[-1]
        self.shared = SwiGlu(file, f"{name}.ffn", width, shared, "_shexp") if shared else None

    def __call__(self, x: Tensor) -> Tensor:
        return self.experts(x, self.shared(x)) if self.shared else self.experts(x)


def build(file: Loader) -> Network:
    settings = file.settings
    width = settings.size("embedding_length")
    eps = settings.positive("attention.layer_norm_rms_epsilon")

    def layer(index: int) -> Layer:
        name = f"blk.{index}"
        return Layer(
            RmsNorm(file, f"{name}.attn_norm", width, eps),
            LatentAttention(file, f"{name}.attn", width, inner_eps(file, eps))
            if settings.of_layer("attention.head_count_kv", index)
            else DeltaAttention(file, name, width, eps),
            RmsNorm(file, f"{name}.ffn_norm", width, eps),
            SwiGlu(file, f"{name}.ffn", width, settings.size("feed_forward_length"))
            if index < settings.get("leading_dense_block_count", int, 0)
            else SparseFeedForward(file, name, width),
        )

    return decoder(file, layer, width, eps)
