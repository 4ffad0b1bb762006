#!/usr/bin/env python3
"""Write a random-weight GGUF with the shapes of a real model, for speed tests.

    random_gguf.py rwkv7-1.5b f16 out.gguf

The file loads in llama.cpp. It has no tokenizer, so feed it token ids. Every
tensor has the type that llama.cpp's converter (f16) and then llama-quantize
(q8_0, q4_0) would give it. Matrices have variance 1/fan_in or less, which
keeps activations of order 1. They are cut from a small pool of ready-encoded
blocks, so the script runs at about the speed of the disk.

Needs numpy and gguf.
"""

import argparse
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

# File type -> (label in the header, type of the large matrices, type of the output head).
FILE_TYPES = {
    "f16": (gguf.LlamaFileType.MOSTLY_F16, Type.F16, Type.F16),
    "q8_0": (gguf.LlamaFileType.MOSTLY_Q8_0, Type.Q8_0, Type.Q8_0),
    "q4_0": (gguf.LlamaFileType.MOSTLY_Q4_0, Type.Q4_0, Type.Q6_K),
}

# A prime above the largest row count, so no two rows of a matrix are equal.
POOL_BLOCKS = 262147


@dataclass(frozen=True)
class Tensor:
    """What to write: the shape is in numpy order (rows, columns)."""

    name: str
    shape: tuple[int, ...]
    type: Type
    std: float
    mean: float = 0.0  # F32 tensors only

    @property
    def nbytes(self) -> int:
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // block_size * block_bytes


def matrix(name: str, rows: int, columns: int, type: Type, gain: float = 1.0) -> Tensor:
    """A matrix that scales the RMS of its input by `gain`."""
    return Tensor(f"{name}.weight", (rows, columns), type, gain / math.sqrt(columns))


def vector(name: str, size: int, mean: float, std: float = 0.1) -> Tensor:
    return Tensor(name, (size,), Type.F32, std, mean)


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
            yield from layer_norm(f"{block}.attn_norm_2", width)
            yield vector(f"{channel}_lerp_k.weight", width, 0.5, 0.15)
            yield matrix(f"{channel}_key", 4 * width, width, body)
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
    vocab: int = 248320
    head_size: int = 256
    delta_head_size: int = 128
    conv_kernel: int = 4
    attention_interval: int = 4

    arch = "qwen35"

    def add_metadata(self, writer: gguf.GGUFWriter) -> None:
        writer.add_context_length(262144)
        writer.add_feed_forward_length(self.ffn)
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(self.kv_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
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

    def tensors(self, body: Type, head: Type) -> Iterator[Tensor]:
        width = self.width
        branch_gain = 1 / math.sqrt(self.layers)
        yield matrix("token_embd", self.vocab, width, head)  # also the output head
        for layer in range(self.layers):
            block = f"blk.{layer}"
            is_attention = (layer + 1) % self.attention_interval == 0
            mixer = self.attention if is_attention else self.delta_net
            yield vector(f"{block}.attn_norm.weight", width, 1.0)
            yield from mixer(block, body, branch_gain)
            yield vector(f"{block}.post_attention_norm.weight", width, 1.0)
            yield matrix(f"{block}.ffn_gate", self.ffn, width, body)
            yield matrix(f"{block}.ffn_up", self.ffn, width, body)
            yield matrix(f"{block}.ffn_down", width, self.ffn, body, branch_gain)
        yield vector("output_norm.weight", width, 1.0)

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
        branch_gain = 1 / math.sqrt(self.layers)
        yield matrix("token_embd", self.vocab, width, body, math.sqrt(width))
        for layer in range(self.layers):
            block = f"blk.{layer}"
            yield vector(f"{block}.attn_norm.weight", width, 1.0)
            for name, rows in {"q": width, "k": keys, "v": keys}.items():
                yield matrix(f"{block}.attn_{name}", rows, width, body)
            yield matrix(f"{block}.attn_output", width, width, body, branch_gain)
            yield vector(f"{block}.ffn_norm.weight", width, 1.0)
            yield matrix(f"{block}.ffn_gate", self.ffn, width, body)
            yield matrix(f"{block}.ffn_up", self.ffn, width, body)
            yield matrix(f"{block}.ffn_down", width, self.ffn, body, branch_gain)
        yield vector("output_norm.weight", width, 1.0)
        yield matrix("output", self.vocab, width, head)


MODELS: dict[str, Rwkv7 | Qwen35 | Llama] = {
    "llama-8b": Llama(4096, 32, ffn=14336),
    "rwkv7-0.1b": Rwkv7(768, 12, decay_rank=64, iclr_rank=64, value_rank=32, gate_rank=128),
    "rwkv7-1.5b": Rwkv7(2048, 24, decay_rank=96, iclr_rank=96, value_rank=64, gate_rank=256),
    "rwkv7-7.2b": Rwkv7(4096, 32, decay_rank=128, iclr_rank=128, value_rank=96, gate_rank=480),
    "qwen35-0.8b": Qwen35(
        1024, 24, ffn=3584, heads=8, kv_heads=2, delta_key_heads=16, delta_value_heads=16
    ),
}


@functools.cache
def block_pool(type: Type, std: float) -> np.ndarray:
    """POOL_BLOCKS encoded blocks, one a row, whose values have mean 0 and deviation `std`."""
    rng = np.random.default_rng(int(type))
    if type == Type.F16:
        values = std * rng.standard_normal((POOL_BLOCKS, 32), dtype=np.float32)
        return values.astype("<f2").view(np.uint8)

    # Random bytes are valid, uniformly spread quants. Only the scales need choosing.
    _, block_bytes = gguf.GGML_QUANT_SIZES[type]
    blocks = rng.integers(0, 256, (POOL_BLOCKS, block_bytes), dtype=np.uint8)
    levels = {Type.Q8_0: 256, Type.Q4_0: 16, Type.Q6_K: 64}[type]
    # The quants average -0.5; a random sign on the scale cancels that.
    scale = std / (levels / math.sqrt(12)) * rng.choice([-1.0, 1.0], (POOL_BLOCKS, 1))
    if type == Type.Q6_K:  # ends with 16 int8 sub-block scales and the f16 scale
        blocks[:, -18:-2] = 1
        blocks[:, -2:] = scale.astype("<f2").view(np.uint8)
    else:  # begins with the f16 scale
        blocks[:, :2] = scale.astype("<f2").view(np.uint8)
    return blocks


def random_data(tensor: Tensor, rng: np.random.Generator) -> np.ndarray:
    if tensor.type == Type.F32:
        return tensor.mean + tensor.std * rng.standard_normal(tensor.shape, dtype=np.float32)
    pool = block_pool(tensor.type, tensor.std)
    blocks = rng.integers(POOL_BLOCKS) + np.arange(tensor.nbytes // pool.shape[1])
    return pool.take(blocks % POOL_BLOCKS, axis=0)


def write_model(name: str, file_type: str, path: str) -> list[Tensor]:
    """Write the file, one tensor in memory at a time, and return its tensors."""
    model = MODELS[name]
    label, body, head = FILE_TYPES[file_type]
    tensors = list(model.tensors(body, head))

    writer = gguf.GGUFWriter(path, model.arch)
    writer.add_name(f"{name} (random weights)")
    writer.add_file_type(label)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(model.vocab)
    writer.add_embedding_length(model.width)
    writer.add_block_count(model.layers)
    model.add_metadata(writer)
    for tensor in tensors:
        writer.add_tensor_info(
            tensor.name, tensor.shape, np.dtype("f4"), tensor.nbytes, tensor.type
        )

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    rng = np.random.default_rng(0)
    for tensor in tensors:
        writer.write_tensor_data(random_data(tensor, rng))
    writer.close()
    return tensors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("type", choices=FILE_TYPES)
    parser.add_argument("output")
    args = parser.parse_args()
    tensors = write_model(args.model, args.type, args.output)
    parameters = sum(math.prod(tensor.shape) for tensor in tensors)
    size = sum(tensor.nbytes for tensor in tensors)
    print(f"{args.output}: {parameters / 1e6:.1f} M parameters, {size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
