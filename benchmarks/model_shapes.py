"""The settings and tensors of the models that `random_gguf.py` writes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import gguf
from gguf import GGMLQuantizationType as Type


@dataclass(frozen=True)
class Tensor:
    """What to write: the shape is in numpy order (rows, columns)."""

    name: str
    shape: tuple[int, ...]
    type: Type
    std: float
    mean: float = 0.0  # not for the K types

    @property
    def nbytes(self) -> int:
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // block_size * block_bytes


def matrix(
    name: str, rows: int, columns: int, type: Type, gain: float = 1.0, stack: tuple[int, ...] = ()
) -> Tensor:
    """A matrix, or a stack of them, that scales the RMS of its input by `gain`."""
    if columns % gguf.GGML_QUANT_SIZES[type][0]:
        type = Type.Q8_0
    return Tensor(f"{name}.weight", (*stack, rows, columns), type, gain / math.sqrt(columns))


def finer(type: Type, layer: int, layers: int) -> Type:
    """Q4_K_M spends more bits on the first and last layers, and on every third between."""
    eighth = layers // 8
    more = layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2
    return Type.Q6_K if type == Type.Q4_K and more else type


def swiglu(
    block: str,
    width: int,
    hidden: int,
    type: Type,
    down: Type,
    gain: float,
    suffix: str = "",
    stack: tuple[int, ...] = (),
) -> Iterator[Tensor]:
    yield matrix(f"{block}.ffn_gate{suffix}", hidden, width, type, stack=stack)
    yield matrix(f"{block}.ffn_up{suffix}", hidden, width, type, stack=stack)
    yield matrix(f"{block}.ffn_down{suffix}", width, hidden, down, gain, stack)


def experts(
    block: str, width: int, hidden: int, count: int, type: Type, down: Type, gain: float
) -> Iterator[Tensor]:
    """A router, its experts, and one shared expert."""
    yield matrix(f"{block}.ffn_gate_inp", count, width, Type.F32)
    yield from swiglu(block, width, hidden, type, down, gain, "_exps", (count,))
    yield from swiglu(block, width, hidden, type, down, gain, "_shexp")


def vector(name: str, size: int, mean: float, std: float = 0.1) -> Tensor:
    return Tensor(name, (size,), Type.F32, std, mean)


def ends(vocab: int, width: int, body: Type, head: Type, tied: bool) -> Iterator[Tensor]:
    """The embedding, the last norm and the head, which a tied embedding also serves as."""
    yield matrix("token_embd", vocab, width, head if tied else body, 1 if tied else width**0.5)
    yield vector("output_norm.weight", width, 1.0)
    if not tied:
        yield matrix("output", vocab, width, head)


def add_heads(writer: gguf.GGUFWriter, heads: int, kv_heads: int, size: int) -> None:
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(size)
    writer.add_value_length(size)


def layer_norm(name: str, size: int) -> list[Tensor]:
    return [vector(f"{name}.weight", size, 1.0), vector(f"{name}.bias", size, 0.0)]


@dataclass(frozen=True)
class Rwkv7:
    """RWKV-7 with the World vocabulary. The four ranks are those of its LoRA pairs."""

    width: int
    layers: int
    decay_rank: int
    iclr_rank: int
    value_rank: int
    gate_rank: int
    lean: float = 0.0  # how far below zero the feed-forward's hidden values lie; at 0, half are off
    vocab: int = 65536
    head_size: int = 64

    arch = "rwkv7"

    def add_metadata(self, writer: gguf.GGUFWriter) -> None:
        writer.add_context_length(1048576)
        writer.add_feed_forward_length(4 * self.width)
        writer.add_head_count(0)
        writer.add_layer_norm_eps(1e-5)
        writer.add_wkv_head_size(self.head_size)
        writer.add_decay_lora_rank(self.decay_rank)
        writer.add_iclr_lora_rank(self.iclr_rank)
        writer.add_value_residual_mix_lora_rank(self.value_rank)
        writer.add_gate_lora_rank(self.gate_rank)

    def tensors(self, body: Type, head: Type) -> Iterator[Tensor]:
        width = self.width
        branch_gain = 1 / math.sqrt(self.layers)  # keeps the residual stream of order 1
        yield matrix("token_embd", self.vocab, width, body)
        yield from layer_norm("token_embd_norm", width)
        for layer in range(self.layers):
            block = f"blk.{layer}"
            time, channel = f"{block}.time_mix", f"{block}.channel_mix"
            yield from layer_norm(f"{block}.attn_norm", width)
            yield Tensor(f"{time}_lerp_fused.weight", (6, 1, 1, width), Type.F32, 0.15, 0.5)
            # LoRA pairs are never quantised. Layer 0 has an unused "v" pair shaped like "a".
            for letter, rank, type in [
                ("w", self.decay_rank, Type.F32),
                ("a", self.iclr_rank, Type.F16),
                ("v", self.value_rank if layer else self.iclr_rank, Type.F16),
                ("g", self.gate_rank, Type.F16),
            ]:
                yield matrix(f"{time}_{letter}1", rank, width, type)
                yield matrix(f"{time}_{letter}2", width, rank, type)
            yield vector(f"{time}_w0.weight", width, -2.0, 1.0)
            yield vector(f"{time}_a0.weight", width, 0.0)
            yield vector(f"{time}_v0.weight", width, 0.0)
            yield vector(f"{time}_k_k.weight", width, 0.85)
            yield vector(f"{time}_k_a.weight", width, 1.0)
            yield vector(f"{time}_r_k.weight", width, 0.0)
            for name in ("receptance", "key", "value"):
                yield matrix(f"{time}_{name}", width, width, body)
            yield from layer_norm(f"{time}_ln", width)
            yield matrix(f"{time}_output", width, width, body, branch_gain)
            yield vector(f"{block}.attn_norm_2.weight", width, 1.0)
            yield vector(f"{block}.attn_norm_2.bias", width, 0.5 if self.lean else 0.0)
            yield vector(f"{channel}_lerp_k.weight", width, 0.5, 0.15)
            yield replace(
                matrix(f"{channel}_key", 4 * width, width, body), mean=-2 * self.lean / width
            )
            yield matrix(f"{channel}_value", width, 4 * width, body, branch_gain)
        yield from layer_norm("output_norm", width)
        yield matrix("output", self.vocab, width, head)


@dataclass(frozen=True)
class Qwen35:
    """Qwen3.5's text model: gated delta net layers, with attention in every fourth."""

    width: int
    layers: int
    ffn: int
    heads: int
    kv_heads: int
    delta_key_heads: int
    delta_value_heads: int
    tied: bool = False
    experts: int = 0  # `ffn` is the width of each
    chosen: int = 8
    vocab: int = 248320
    head_size: int = 256
    delta_head_size: int = 128
    conv_kernel: int = 4
    attention_interval: int = 4
    mtp: bool = False  # whether the last of the layers is a multi-token prediction head

    @property
    def arch(self) -> str:
        return "qwen35moe" if self.experts else "qwen35"

    def add_metadata(self, writer: gguf.GGUFWriter) -> None:
        writer.add_context_length(262144)
        if self.experts:
            writer.add_expert_count(self.experts)
            writer.add_expert_used_count(self.chosen)
            writer.add_expert_feed_forward_length(self.ffn)
            writer.add_expert_shared_feed_forward_length(self.ffn)
        else:
            writer.add_feed_forward_length(self.ffn)
        add_heads(writer, self.heads, self.kv_heads, self.head_size)
        writer.add_layer_norm_rms_eps(1e-6)
        writer.add_rope_dimension_count(64)
        writer.add_rope_dimension_sections([11, 11, 10, 0])
        writer.add_rope_freq_base(1e7)
        writer.add_ssm_conv_kernel(self.conv_kernel)
        writer.add_ssm_state_size(self.delta_head_size)
        writer.add_ssm_group_count(self.delta_key_heads)
        writer.add_ssm_time_step_rank(self.delta_value_heads)
        writer.add_ssm_inner_size(self.delta_value_heads * self.delta_head_size)
        writer.add_full_attention_interval(self.attention_interval)
        if self.mtp:
            writer.add_nextn_predict_layers(1)

    def tensors(self, body: Type, head: Type) -> Iterator[Tensor]:
        width, layers = self.width, self.layers - self.mtp
        branch_gain = 1 / math.sqrt(layers)
        yield from ends(self.vocab, width, body, head, self.tied)
        for layer in range(self.layers):
            block = f"blk.{layer}"
            is_attention = (layer + 1) % self.attention_interval == 0 or layer == layers
            mixer = self.attention if is_attention else self.delta_net
            yield vector(f"{block}.attn_norm.weight", width, 1.0)
            yield from mixer(block, body, branch_gain)
            yield vector(f"{block}.post_attention_norm.weight", width, 1.0)
            down = finer(body, layer, layers)
            if self.experts:
                yield from experts(block, width, self.ffn, self.experts, body, down, branch_gain)
                yield vector(f"{block}.ffn_gate_inp_shexp.weight", width, 0.0, width**-0.5)
            else:
                yield from swiglu(block, width, self.ffn, body, down, branch_gain)
        if self.mtp:
            yield matrix(f"blk.{layers}.nextn.eh_proj", width, 2 * width, body)
            for norm in ("enorm", "hnorm", "shared_head_norm"):
                yield vector(f"blk.{layers}.nextn.{norm}.weight", width, 1.0)

    def attention(self, block: str, type: Type, gain: float) -> Iterator[Tensor]:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        yield matrix(f"{block}.attn_q", 2 * queries, self.width, type)  # query and gate
        yield matrix(f"{block}.attn_k", keys, self.width, type)
        yield matrix(f"{block}.attn_v", keys, self.width, type)
        yield vector(f"{block}.attn_q_norm.weight", self.head_size, 1.0)
        yield vector(f"{block}.attn_k_norm.weight", self.head_size, 1.0)
        yield matrix(f"{block}.attn_output", self.width, queries, type, gain)

    def delta_net(self, block: str, type: Type, gain: float) -> Iterator[Tensor]:
        heads = self.delta_value_heads
        values = heads * self.delta_head_size
        qkv = 2 * self.delta_key_heads * self.delta_head_size + values
        yield matrix(f"{block}.attn_qkv", qkv, self.width, type)
        yield matrix(f"{block}.attn_gate", values, self.width, type)
        yield matrix(f"{block}.ssm_conv1d", qkv, self.conv_kernel, Type.F32)
        yield matrix(f"{block}.ssm_alpha", heads, self.width, type)
        yield matrix(f"{block}.ssm_beta", heads, self.width, type)
        yield vector(f"{block}.ssm_dt.bias", heads, -2.0)
        yield vector(f"{block}.ssm_a", heads, -1.0)  # negative, so the state decays
        yield vector(f"{block}.ssm_norm.weight", self.delta_head_size, 1.0)
        yield matrix(f"{block}.ssm_out", self.width, values, type, gain)


@dataclass(frozen=True)
class Llama:
    """Llama 3."""

    width: int
    layers: int
    ffn: int
    tied: bool = False
    heads: int = 32
    kv_heads: int = 8
    vocab: int = 128256

    arch = "llama"

    def add_metadata(self, writer: gguf.GGUFWriter) -> None:
        writer.add_context_length(131072)
        writer.add_feed_forward_length(self.ffn)
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(self.kv_heads)
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_rope_dimension_count(self.width // self.heads)
        writer.add_rope_freq_base(5e5)

    def tensors(self, body: Type, head: Type) -> Iterator[Tensor]:
        width, keys = self.width, self.width // self.heads * self.kv_heads
        gain = 1 / math.sqrt(self.layers)
        yield from ends(self.vocab, width, body, head, self.tied)
        for layer in range(self.layers):
            block, fine = f"blk.{layer}", finer(body, layer, self.layers)
            yield vector(f"{block}.attn_norm.weight", width, 1.0)
            yield matrix(f"{block}.attn_q", width, width, body)
            yield matrix(f"{block}.attn_k", keys, width, body)
            yield matrix(f"{block}.attn_v", keys, width, fine)
            yield matrix(f"{block}.attn_output", width, width, body, gain)
            yield vector(f"{block}.ffn_norm.weight", width, 1.0)
            yield from swiglu(block, width, self.ffn, body, fine, gain)


@dataclass(frozen=True)
class Decoder:
    """What the next three have in common."""

    width: int
    layers: int
    ffn: int  # of each expert, if there are experts
    heads: int
    kv_heads: int
    head_size: int
    vocab: int

    tied = False

    def add_metadata(self, writer: gguf.GGUFWriter) -> None:
        writer.add_context_length(131072)
        writer.add_feed_forward_length(self.ffn)
        add_heads(writer, self.heads, self.kv_heads, self.head_size)
        writer.add_layer_norm_rms_eps(1e-6)

    def tensors(self, body: Type, head: Type) -> Iterator[Tensor]:
        yield from ends(self.vocab, self.width, body, head, self.tied)
        for layer in range(self.layers):
            block, gain = f"blk.{layer}", 1 / math.sqrt(self.layers)
            yield vector(f"{block}.attn_norm.weight", self.width, 1.0)
            yield from self.block(block, body, finer(body, layer, self.layers), gain)

    def block(self, block: str, type: Type, fine: Type, gain: float) -> Iterator[Tensor]:
        raise NotImplementedError

    def attention(self, block: str, type: Type, fine: Type, gain: float) -> Iterator[Tensor]:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        yield matrix(f"{block}.attn_q", queries, self.width, type)
        yield matrix(f"{block}.attn_k", keys, self.width, type)
        yield matrix(f"{block}.attn_v", keys, self.width, fine)
        yield matrix(f"{block}.attn_output", self.width, queries, type, gain)

    def norms(self, block: str, *names: str) -> Iterator[Tensor]:
        for name in names:
            size = self.head_size if name in ("attn_q", "attn_k") else self.width
            yield vector(f"{block}.{name}_norm.weight", size, 1.0)


class Qwen3Moe(Decoder):
    arch, experts, chosen = "qwen3moe", 128, 8

    def add_metadata(self, writer: gguf.GGUFWriter) -> None:
        super().add_metadata(writer)
        writer.add_rope_freq_base(1e6)
        writer.add_expert_count(self.experts)
        writer.add_expert_used_count(self.chosen)
        writer.add_expert_feed_forward_length(self.ffn)

    def block(self, block: str, type: Type, fine: Type, gain: float) -> Iterator[Tensor]:
        yield from self.attention(block, type, fine, gain)
        yield from self.norms(block, "attn_q", "attn_k", "ffn")
        yield matrix(f"{block}.ffn_gate_inp", self.experts, self.width, Type.F32)
        yield from swiglu(block, self.width, self.ffn, type, fine, gain, "_exps", (self.experts,))


class Gemma3(Decoder):
    """Five layers in six have a sliding window."""

    arch, tied = "gemma3", True

    def add_metadata(self, writer: gguf.GGUFWriter) -> None:
        super().add_metadata(writer)
        writer.add_sliding_window(1024)
        writer.add_rope_freq_base(1e6)
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(8.0)

    def block(self, block: str, type: Type, fine: Type, gain: float) -> Iterator[Tensor]:
        yield from self.attention(block, type, fine, gain)
        yield from self.norms(block, "attn_q", "attn_k", "post_attention", "ffn", "post_ffw")
        yield from swiglu(block, self.width, self.ffn, type, fine, gain)


class GptOss(Decoder):
    """Its experts are MXFP4 in every type of file, as they were trained."""

    arch, experts, chosen = "gpt-oss", 32, 4

    def add_metadata(self, writer: gguf.GGUFWriter) -> None:
        super().add_metadata(writer)
        writer.add_sliding_window(128)
        writer.add_rope_freq_base(1.5e5)
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(32.0)
        writer.add_rope_scaling_orig_ctx_len(4096)
        writer.add_expert_count(self.experts)
        writer.add_expert_used_count(self.chosen)
        writer.add_expert_feed_forward_length(self.ffn)

    def block(self, block: str, type: Type, fine: Type, gain: float) -> Iterator[Tensor]:
        stack, packed = (self.experts,), Type.MXFP4
        for weight in (
            *self.attention(block, type, fine, gain),
            matrix(f"{block}.ffn_gate_inp", self.experts, self.width, Type.F32),
            *swiglu(block, self.width, self.ffn, packed, packed, gain, "_exps", stack),
        ):
            yield weight
            yield Tensor(weight.name.replace(".weight", ".bias"), weight.shape[:-1], Type.F32, 0.02)
        yield vector(f"{block}.attn_sinks.weight", self.heads, 0.0, 1.0)
        yield from self.norms(block, "post_attention")


@dataclass(frozen=True)
class KimiLinear:
    """Kimi-Linear: KDA layers, latent attention in every fourth and the last, and experts."""

    layers: int = 27
    width: int = 2304
    heads: int = 32
    head_size: int = 128
    latent: int = 512
    shared_key: int = 64
    dense_ffn: int = 9216
    ffn: int = 1024
    experts: int = 256
    chosen: int = 8
    vocab: int = 163840

    arch = "kimi-linear"

    def attends(self, layer: int) -> bool:
        return layer % 4 == 3 or layer == self.layers - 1

    def add_metadata(self, writer: gguf.GGUFWriter) -> None:
        writer.add_context_length(1048576)
        writer.add_feed_forward_length(self.dense_ffn)
        writer.add_head_count(self.heads)
        writer.add_head_count_kv([int(self.attends(layer)) for layer in range(self.layers)])
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_kv_lora_rank(self.latent)
        writer.add_key_length(self.latent + self.shared_key)
        writer.add_value_length(self.latent)
        writer.add_key_length_mla(self.head_size + self.shared_key)
        writer.add_value_length_mla(self.head_size)
        writer.add_rope_dimension_count(self.shared_key)
        writer.add_rope_freq_base(1e4)
        writer.add_ssm_conv_kernel(4)
        writer.add_uint32(f"{self.arch}.kda.head_dim", self.head_size)
        writer.add_leading_dense_block_count(1)
        writer.add_expert_count(self.experts)
        writer.add_expert_used_count(self.chosen)
        writer.add_expert_shared_count(1)
        writer.add_expert_feed_forward_length(self.ffn)
        writer.add_expert_weights_scale(2.446)
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)

    def tensors(self, body: Type, head: Type) -> Iterator[Tensor]:
        width, gain = self.width, 1 / math.sqrt(self.layers)
        yield from ends(self.vocab, width, body, head, tied=False)
        for layer in range(self.layers):
            block, down = f"blk.{layer}", finer(body, layer, self.layers)
            yield vector(f"{block}.attn_norm.weight", width, 1.0)
            yield from (self.attention if self.attends(layer) else self.delta_net)(block, body)
            yield matrix(f"{block}.attn_output", width, self.heads * self.head_size, body, gain)
            yield vector(f"{block}.ffn_norm.weight", width, 1.0)
            if layer:
                yield from experts(block, width, self.ffn, self.experts, body, down, gain)
                yield vector(f"{block}.exp_probs_b.bias", self.experts, 0.0, 0.01)
            else:
                yield from swiglu(block, width, self.dense_ffn, body, down, gain)

    def attention(self, block: str, type: Type) -> Iterator[Tensor]:
        size, heads = self.head_size, (self.heads,)
        yield matrix(f"{block}.attn_q", self.heads * (size + self.shared_key), self.width, type)
        yield matrix(f"{block}.attn_kv_a_mqa", self.latent + self.shared_key, self.width, type)
        yield vector(f"{block}.attn_kv_a_norm.weight", self.latent, 1.0)
        yield matrix(f"{block}.attn_k_b", self.latent, size, type, 0.5, heads)
        yield matrix(f"{block}.attn_v_b", size, self.latent, type, stack=heads)

    def delta_net(self, block: str, type: Type) -> Iterator[Tensor]:
        size, inner = self.head_size, self.heads * self.head_size
        for letter in "qkv":
            yield matrix(f"{block}.attn_{letter}", inner, self.width, type)
            yield matrix(f"{block}.ssm_conv1d_{letter}", 1, 4, Type.F32, stack=(1, inner))
        for letter in "fg":
            yield matrix(f"{block}.ssm_{letter}_a", size, self.width, type)
            yield matrix(f"{block}.ssm_{letter}_b", inner, size, type)
        yield matrix(f"{block}.ssm_beta", self.heads, self.width, type)
        yield Tensor(f"{block}.ssm_a", (1, 1, self.heads, 1), Type.F32, 0.1, -1.0)
        yield vector(f"{block}.ssm_dt.bias", inner, -2.0)
        yield vector(f"{block}.ssm_norm.weight", size, 1.0)


MODELS = {
    "rwkv7-0.1b": Rwkv7(768, 12, decay_rank=64, iclr_rank=64, value_rank=32, gate_rank=128),
    "rwkv7-1.5b": Rwkv7(2048, 24, decay_rank=96, iclr_rank=96, value_rank=64, gate_rank=256),
    "rwkv7-7.2b": Rwkv7(4096, 32, decay_rank=128, iclr_rank=128, value_rank=96, gate_rank=480),
    "qwen35-0.8b": Qwen35(
        1024, 24, 3584, 8, 2, delta_key_heads=16, delta_value_heads=16, tied=True
    ),
    "qwen35-27b": Qwen35(5120, 64, 17408, 24, 4, delta_key_heads=16, delta_value_heads=48),
    "qwen35-35b-a3b": Qwen35(
        2048, 40, 512, 16, 2, delta_key_heads=16, delta_value_heads=32, experts=256
    ),
    "kimi-linear-48b-a3b": KimiLinear(),
    "llama-1b": Llama(2048, 16, 8192, tied=True),
    "llama-8b": Llama(4096, 32, 14336),
    "qwen3-30b-a3b": Qwen3Moe(2048, 48, 768, heads=32, kv_heads=4, head_size=128, vocab=151936),
    "gemma3-12b": Gemma3(3840, 48, 15360, heads=16, kv_heads=8, head_size=256, vocab=262208),
    "gpt-oss-20b": GptOss(2880, 24, 2880, heads=64, kv_heads=8, head_size=64, vocab=201088),
}
# Trained RWKV-7 models have 86 to 90% zeros after their ReLU, and so have these.
MODELS |= {f"{name}-sparse": replace(MODELS[name], lean=1.2) for name in MODELS if "rwkv" in name}
