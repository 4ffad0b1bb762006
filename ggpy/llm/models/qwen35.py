"""Qwen3.5, dense or with experts: gated delta nets, and gated attention in every few layers."""

from dataclasses import dataclass

import ggpy as gg
from ggpy import Tensor
from ggpy.llm.layers.batch import Batch
from ggpy.llm.layers.blocks import Linear, RmsNorm, SwiGlu, merge_heads, split_heads
from ggpy.llm.layers.decoder import Layer, Qkv, Rope, Sizes, decoder, read_sizes
from ggpy.llm.layers.delta import DeltaMemory, ShortConvolution
from ggpy.llm.layers.experts import Experts, Router
from ggpy.llm.layers.loader import Loader
from ggpy.llm.layers.network import Network


@dataclass(frozen=True)
class DeltaSizes:
    width: int
    heads: int
    key_heads: int
    head_size: int
    eps: float

    @property
    def key_width(self) -> int:
        return self.key_heads * self.head_size

    @property
    def value_width(self) -> int:
        return self.heads * self.head_size


class DeltaInputs:
    """Projects a token to its packed q, k and v, its output gate, beta, and its time step."""

    def __init__(self, file: Loader, name: str, sizes: DeltaSizes) -> None:
        # Value head h reads key head h % key_heads, unless Ollama says that it left them in groups.
        self.grouped = not file.settings.get("ssm.v_head_reordered", bool, True)
        outputs = {
            "attn_qkv": 2 * sizes.key_width + sizes.value_width,
            "attn_gate": sizes.value_width,
            "ssm_beta": sizes.heads,
            "ssm_alpha": sizes.heads,
        }
        self.parts = [Linear(file, f"{name}.{part}", sizes.width, n) for part, n in outputs.items()]

    def __call__(self, x: Tensor) -> list[Tensor]:
        return [part(x) for part in self.parts]


class GatedDeltaNet:
    def __init__(
        self, file: Loader, name: str, sizes: DeltaSizes, inputs: type[DeltaInputs]
    ) -> None:
        self.sizes = sizes
        self.inputs = inputs(file, name, sizes)
        channels = 2 * sizes.key_width + sizes.value_width
        self.convolution = ShortConvolution(file, f"{name}.ssm_conv1d", channels)
        self.step_bias = file.vector(f"{name}.ssm_dt.bias", sizes.heads)
        self.rate = file.vector(f"{name}.ssm_a", sizes.heads)  # -exp(A_log)
        heads, size = sizes.heads, sizes.head_size
        self.memory = DeltaMemory(file, name, heads, size, sizes.eps, self.inputs.grouped)
        self.output = Linear(file, f"{name}.ssm_out", sizes.value_width, sizes.width)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        size, keys = self.sizes.head_size, self.sizes.key_heads
        qkv, gate, beta, step = self.inputs(x)
        qkv = split_heads(self.convolution(qkv, batch), size)
        q, k, v = qkv[:, :, :keys], qkv[:, :, keys : 2 * keys], qkv[:, :, 2 * keys :]
        log_decay = gg.softplus(step + self.step_bias) * self.rate
        out = self.memory(q, k, v, log_decay[..., None], gg.sigmoid(beta)[..., None], batch)
        return self.output(merge_heads(out) * gg.silu(gate))


class GatedAttention:
    def __init__(self, file: Loader, name: str, sizes: Sizes, rope: Rope) -> None:
        query_width, kv_width = sizes.heads * sizes.head_size, sizes.kv_heads * sizes.head_size
        self.head_size = sizes.head_size
        self.rope = rope
        self.qkv = Qkv(file, name, sizes.width, 2 * query_width, kv_width)
        self.query_norm = RmsNorm(file, f"{name}_q_norm", sizes.head_size, sizes.eps)
        self.key_norm = RmsNorm(file, f"{name}_k_norm", sizes.head_size, sizes.eps)
        self.output = Linear(file, f"{name}_output", query_width, sizes.width)
        self.keys = file.cache(f"{name}_keys", kv_width)
        self.values = file.cache(f"{name}_values", kv_width)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        both, k, v = (split_heads(each, self.head_size) for each in self.qkv(x))
        q, gate = both[:, :, 0::2], both[:, :, 1::2]  # each head has its query and then its gate
        q = self.rope(self.query_norm(q), batch.positions)
        k = self.rope(self.key_norm(k), batch.positions)
        out = batch.attend(self.keys, self.values, q, k, v)
        return self.output(merge_heads(out * gg.sigmoid(gate)))


class SparseFeedForward:
    """Routed experts, and a shared one with a gate of its own."""

    def __init__(self, file: Loader, name: str, width: int) -> None:
        self.experts = Experts(file, name, width, Router(file, name, width))
        self.shared = SwiGlu(file, f"{name}.ffn", width, None, suffix="_shexp")
        self.shared_gate = file.vector(f"{name}.ffn_gate_inp_shexp.weight", 1, width)

    def __call__(self, x: Tensor) -> Tensor:
        return self.experts(x, self.shared(x) * gg.sigmoid(gg.mul_mat(self.shared_gate, x)))


def read_delta_sizes(file: Loader, sizes: Sizes) -> DeltaSizes:
    settings = file.settings  # GGUF keeps these under Mamba's names
    heads, key_heads = settings.size("ssm.time_step_rank"), settings.size("ssm.group_count")
    if heads % key_heads:
        raise settings.error("ssm.group_count", f"it must divide the {heads} value heads")
    head_size = settings.size("ssm.state_size")
    settings.allow_only("ssm.inner_size", heads * head_size)
    return DeltaSizes(sizes.width, heads, key_heads, head_size, sizes.eps)


def is_recurrent(file: Loader, index: int) -> bool:
    settings, key = file.settings, "attention.recurrent_layers"
    if key in settings:
        return bool(settings.of_layer(key, index))
    return (index + 1) % settings.size("full_attention_interval", 4) != 0


def build(file: Loader, inputs: type[DeltaInputs] = DeltaInputs) -> Network:
    settings, sizes = file.settings, read_sizes(file)
    delta_sizes = read_delta_sizes(file, sizes)
    # RoPE's sections tell an image's axes apart. In text, all have the token's position.
    rope = Rope(file, sizes.head_size, "neox")

    def layer(index: int) -> Layer:
        name = f"blk.{index}"
        return Layer(
            RmsNorm(file, f"{name}.attn_norm", sizes.width, sizes.eps),
            GatedDeltaNet(file, name, delta_sizes, inputs)
            if is_recurrent(file, index)
            else GatedAttention(file, f"{name}.attn", sizes, rope),
            RmsNorm(file, f"{name}.post_attention_norm", sizes.width, sizes.eps),
            SparseFeedForward(file, name, sizes.width)
            if settings.get("expert_count", int, 0)
            else SwiGlu(file, f"{name}.ffn", sizes.width, settings.size("feed_forward_length")),
        )

    return decoder(file, layer, sizes.width, sizes.eps)
