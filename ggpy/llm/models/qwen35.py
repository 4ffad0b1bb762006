"""Qwen3.5, Qwen3.5-MoE and Qwen3-Next: gated delta nets, with gated attention every few layers.

Qwen3-Next is Qwen3.5-MoE with another layout of the delta nets' projections.
"""

import dataclasses
import functools
import itertools
import re
from typing import Any

import numpy as np

import ggpy as gg
from ggpy import Tensor
from ggpy.formats import encodings
from ggpy.formats.settings import Settings
from ggpy.formats.tensors import Selection, Stack, StoredTensor, Tensors
from ggpy.llm.checkpoint import decoders, translation
from ggpy.llm.checkpoint.base import Checkpoint
from ggpy.llm.checkpoint.translation import Translation
from ggpy.llm.layers.architecture import Architecture, Weights
from ggpy.llm.layers.attention import QkNormAttention, Sizes
from ggpy.llm.layers.batch import Batch
from ggpy.llm.layers.blocks import Linear, RmsNorm, SwiGlu, merge_heads, split, split_heads
from ggpy.llm.layers.convolution import ShortConvolution
from ggpy.llm.layers.decoder import Layer, decoder
from ggpy.llm.layers.delta import DeltaMemory
from ggpy.llm.layers.experts import Experts, Router
from ggpy.llm.layers.loader import Loader
from ggpy.llm.layers.network import Network
from ggpy.llm.layers.rope import Rope


class DeltaSizes:
    """The sizes of a delta net. GGUF keeps them under a state-space model's names."""

    def __init__(self, settings: Settings) -> None:
        self.width = settings.size("embedding_length")
        self.heads = settings.size("ssm.time_step_rank")
        self.key_heads = settings.size("ssm.group_count")
        if self.heads % self.key_heads:
            raise settings.error("ssm.group_count", f"it must divide the {self.heads} value heads")
        self.head_size = settings.size("ssm.state_size")
        self.value_width = self.heads * self.head_size
        self.qkv_width = 2 * self.key_heads * self.head_size + self.value_width
        settings.allow_only("ssm.inner_size", self.value_width)


class DeltaInputs:
    """Projects a token to its packed q, k and v, its output gate, beta, and dt."""

    def __init__(self, file: Loader, name: str, sizes: DeltaSizes) -> None:
        # Value head h reads key head h % key_heads, unless Ollama says that it left them in groups.
        self.grouped = not file.settings.get("ssm.v_head_reordered", bool, True)
        outputs = {
            "attn_qkv": sizes.qkv_width,
            "attn_gate": sizes.value_width,
            "ssm_beta": sizes.heads,
            "ssm_alpha": sizes.heads,
        }
        self.parts = [Linear(file, f"{name}.{part}", sizes.width, n) for part, n in outputs.items()]

    def __call__(self, x: Tensor) -> list[Tensor]:
        return [part(x) for part in self.parts]


class GroupedInputs(DeltaInputs):
    """Qwen3-Next's projections, which keep each key head's value heads together."""

    grouped = True  # value head h reads key head h // (heads / key_heads)

    def __init__(self, file: Loader, name: str, sizes: DeltaSizes) -> None:
        file.settings.allow_only("ssm.v_head_reordered", False)
        self.sizes = sizes
        self.beta_and_dt = Linear(file, f"{name}.ssm_ba", sizes.width, 2 * sizes.heads)
        # Early files have q, k, v and the gate in one matrix, also by key head.
        self.is_packed = f"{name}.ssm_in.weight" in file
        apart = {"attn_qkv": sizes.qkv_width, "attn_gate": sizes.value_width}
        outputs = {"ssm_in": sum(apart.values())} if self.is_packed else apart
        self.parts = [Linear(file, f"{name}.{part}", sizes.width, n) for part, n in outputs.items()]

    def __call__(self, x: Tensor) -> list[Tensor]:
        size, group = self.sizes.head_size, self.sizes.heads // self.sizes.key_heads
        parts = super().__call__(x)
        if self.is_packed:
            q, k, v, gate = self.ungroup(parts[0], size, size, group * size, group * size)
            parts = [gg.concat(gg.concat(q, k), v), gate]
        return parts + self.ungroup(self.beta_and_dt(x), group, group)

    def ungroup(self, x: Tensor, *widths: int) -> list[Tensor]:
        """Split each key head's channels by `widths`, and join each part across the heads."""
        return [merge_heads(part) for part in split(split_heads(x, sum(widths)), *widths)]


class GatedDeltaNet:
    def __init__(self, file: Loader, name: str, eps: float, inputs: type[DeltaInputs]) -> None:
        self.sizes = sizes = DeltaSizes(file.settings)
        self.inputs = inputs(file, name, sizes)
        self.convolution = ShortConvolution(file, f"{name}.ssm_conv1d", sizes.qkv_width)
        self.dt_bias = file.vector(f"{name}.ssm_dt.bias", sizes.heads)
        self.rate = file.vector(f"{name}.ssm_a", sizes.heads)  # -exp(A_log)
        heads, size = sizes.heads, sizes.head_size
        self.memory = DeltaMemory(file, name, heads, size, eps, self.inputs.grouped)
        self.output = Linear(file, f"{name}.ssm_out", sizes.value_width, sizes.width)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        size, keys = self.sizes.head_size, self.sizes.key_heads
        qkv, gate, beta, dt = self.inputs(x)
        qkv = split_heads(self.convolution(qkv, batch), size)
        q, k, v = qkv[:, :, :keys], qkv[:, :, keys : 2 * keys], qkv[:, :, 2 * keys :]
        log_decay = gg.softplus(dt + self.dt_bias) * self.rate
        out = self.memory(q, k, v, log_decay[..., None], gg.sigmoid(beta)[..., None], batch)
        return self.output(merge_heads(out) * gg.silu(gate))


class GatedAttention(QkNormAttention):
    query_parts = 2

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        both, k, v = self.heads(x)
        q, gate = both[:, :, 0::2], both[:, :, 1::2]  # each head has its query and then its gate
        return self.output(merge_heads(self.attend(q, k, v, batch) * gg.sigmoid(gate)))


class SparseFeedForward:
    """Routed experts, and a shared one with a gate of its own."""

    def __init__(self, file: Loader, name: str, width: int) -> None:
        self.experts = Experts(file, name, width, Router(file, name, width))
        self.shared = SwiGlu(file, f"{name}.ffn", width, None, suffix="_shexp")
        self.shared_gate = file.vector(f"{name}.ffn_gate_inp_shexp.weight", 1, width)

    def __call__(self, x: Tensor) -> Tensor:
        return self.experts(x, self.shared(x) * gg.sigmoid(gg.mul_mat(self.shared_gate, x)))


def is_recurrent(file: Loader, index: int) -> bool:
    settings, key = file.settings, "attention.recurrent_layers"
    if key in settings:
        return bool(settings.of_layer(key, index))
    return (index + 1) % settings.size("full_attention_interval", 4) != 0


def build(file: Loader, inputs: type[DeltaInputs] = DeltaInputs) -> Network:
    settings, sizes = file.settings, Sizes(file.settings)
    eps = settings.positive("attention.layer_norm_rms_epsilon")
    # RoPE's sections tell an image's axes apart. In text, all have the token's position.
    rope = Rope.read(file, sizes.head_size, "neox")

    def layer(index: int, is_mtp: bool = False) -> Layer:
        name = f"blk.{index}"
        return Layer(
            RmsNorm(file, f"{name}.attn_norm", sizes.width),
            GatedDeltaNet(file, name, eps, inputs)
            if not is_mtp and is_recurrent(file, index)
            else GatedAttention(file, f"{name}.attn", sizes, rope),
            RmsNorm(file, f"{name}.post_attention_norm", sizes.width),
            SparseFeedForward(file, name, sizes.width)
            if settings.get("expert_count", int, 0)
            else SwiGlu(file, f"{name}.ffn", sizes.width, settings.size("feed_forward_length")),
        )

    return decoder(file, layer, sizes.width, functools.partial(layer, is_mtp=True))


# Reading transformers' folders.

_ROPE_SECTIONS = [11, 11, 10]


def from_transformers(checkpoint: Checkpoint) -> Checkpoint:
    architecture, outer = checkpoint.architecture, checkpoint.settings
    config = outer.section("text_config") if "text_config" in outer else outer
    layers = translation.count_layers(config, checkpoint.tensors)
    settings = _settings(config) | _attention_settings(config, architecture)
    settings |= _layer_settings(config, layers) | _feed_forward_settings(config, architecture)

    is_tied = any(each.get("tie_word_embeddings", bool, False) for each in (outer, config))
    tensors = translation.decoder_tensors(checkpoint, is_tied)
    translation.check_biases(config, "attention_bias", tensors, "self_attn.q_proj")
    mapping, offset = Translation(checkpoint.path, tensors), _norm_offset(tensors)
    mapping.embedding_and_head(offset)
    for index, is_recurrent in enumerate(settings["attention.recurrent_layers"]):
        block, layer = f"blk.{index}", f"model.layers.{index}"
        _layer_norms(mapping, block, layer, offset)
        if is_recurrent:
            _delta_net(mapping, block, f"{layer}.linear_attn", settings, architecture)
        else:
            _attention(mapping, block, f"{layer}.self_attn", offset)
        _feed_forward(mapping, block, f"{layer}.mlp", settings.get("expert_count", 0))
    head = {name: x for name, x in tensors.items() if name.startswith("mtp.")}
    add_mtp = functools.partial(_add_mtp, head, offset) if head else None
    return checkpoint.translated(
        settings, mapping.finish("mtp.", *translation.TOWERS), add_mtp=add_mtp
    )


def _norm_offset(tensors: Tensors) -> int:
    """All norms but the delta net's store their weight minus 1, unless mlx-lm saved them.

    mlx-lm adds the 1 and also swaps the convolutions' last two axes, which identifies its files.
    """
    shapes = (x.shape for name, x in tensors.items() if name.endswith("linear_attn.conv1d.weight"))
    return 0 if any(len(shape) == 3 and shape[1] > shape[2] == 1 for shape in shapes) else 1


def _settings(config: Settings) -> dict[str, Any]:
    config.allow_only("hidden_act", "silu", "swish")
    config.allow_only("attn_output_gate", True)
    config.allow_only("output_gate_type", "silu", "swish")
    size, eps = config.size("linear_key_head_dim"), config.positive("rms_norm_eps", 1e-6)
    config.allow_only("linear_value_head_dim", size)
    heads, key_heads = config.size("linear_num_value_heads"), config.size("linear_num_key_heads")
    if heads % key_heads:
        raise config.error("linear_num_key_heads", f"it must divide the {heads} value heads")
    return translation.inner_norm_settings(eps) | {
        "vocab_size": config.size("vocab_size"),
        "context_length": config.size("max_position_embeddings", 32768),
        "embedding_length": config.size("hidden_size"),
        "attention.layer_norm_rms_epsilon": eps,
        "ssm.conv_kernel": config.size("linear_conv_kernel_dim", 4),
        "ssm.state_size": size,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * size,
    }


def _attention_settings(config: Settings, architecture: str) -> dict[str, Any]:
    rope, size = translation.rope_section(config), config.size("head_dim", 256)
    if config.get("use_sliding_window", bool, False):
        config.allow_only("sliding_window")
    rotated = translation.rope_number(config, "partial_rotary_factor", 0.25)
    settings = translation.rope_settings(config) | {
        "attention.head_count": config.size("num_attention_heads"),
        "attention.head_count_kv": config.size("num_key_value_heads"),
        "attention.key_length": size,
        "attention.value_length": size,
        "rope.dimension_count": int(size * rotated),
    }
    if architecture != "qwen3next":
        sections = rope.get("mrope_section", list, _ROPE_SECTIONS)
        if any(type(count) is not int for count in sections):
            raise rope.error("mrope_section", "expected integers")
        settings["rope.dimension_sections"] = _four(sections)
    return settings


def _four(sections: list[int]) -> list[int]:
    return [*sections, 0, 0, 0, 0][:4]


def _layer_settings(config: Settings, layers: int) -> dict[str, Any]:
    interval = config.size("full_attention_interval", 4)
    recurrent = [(index + 1) % interval != 0 for index in range(layers)]
    if "layer_types" in config:
        words = ("linear_attention", "full_attention")
        recurrent = translation.layer_flags(config, "layer_types", *words)
    # Older llama.cpp reads only the interval, which transformers does not save.
    if False in recurrent:
        interval = recurrent.index(False) + 1
    return {
        "block_count": layers,
        "full_attention_interval": interval,
        "attention.recurrent_layers": recurrent,
    }


def _feed_forward_settings(config: Settings, architecture: str) -> dict[str, Any]:
    if architecture == "qwen35":
        return {"feed_forward_length": config.size("intermediate_size")}
    config.allow_only("norm_topk_prob", True)
    config.allow_only("decoder_sparse_step", 1)
    config.allow_only("mlp_only_layers", [])
    return {
        "expert_count": config.size("num_experts"),
        "expert_used_count": config.size("num_experts_per_tok"),
        "expert_feed_forward_length": config.size("moe_intermediate_size"),
        "expert_shared_feed_forward_length": config.size("shared_expert_intermediate_size"),
    }


def _layer_norms(mapping: Translation, block: str, layer: str, offset: int) -> None:
    for name, source in (("attn", "input"), ("post_attention", "post_attention")):
        mapping.vector(f"{block}.{name}_norm.weight", f"{layer}.{source}_layernorm.weight", offset)


def _attention(mapping: Translation, block: str, source: str, offset: int) -> None:
    for name, own in {"q": "q", "k": "k", "v": "v", "output": "o"}.items():
        mapping.linear(f"{block}.attn_{name}", f"{source}.{own}_proj")
    for name in "qk":
        mapping.vector(f"{block}.attn_{name}_norm.weight", f"{source}.{name}_norm.weight", offset)


def _feed_forward(mapping: Translation, block: str, source: str, experts: int) -> None:
    if not experts:
        mapping.swiglu(block, source)
        return
    mapping.experts(block, source, experts, ("gate_proj", "up_proj", "down_proj"))
    mapping.vector(f"{block}.ffn_gate_inp_shexp.weight", f"{source}.shared_expert_gate.weight")
    mapping.swiglu(block, f"{source}.shared_expert", "_shexp")


def _delta_net(
    mapping: Translation, block: str, source: str, settings: dict[str, Any], architecture: str
) -> None:
    heads, key_heads = settings["ssm.time_step_rank"], settings["ssm.group_count"]
    size, width = settings["ssm.state_size"], settings["embedding_length"]
    channels, taps = (2 * key_heads + heads) * size, settings["ssm.conv_kernel"]
    # transformers keeps a key head's value heads together. Qwen3.5's GGUF interleaves them.
    group_size = 1 if architecture == "qwen3next" else heads // key_heads

    def move(name: str, own: str, shape: tuple[int, ...], rows: int, axis: int = 0) -> None:
        """The last `heads * rows` entries along the axis belong to the value heads."""
        take = mapping.taps if own == "conv1d.weight" else mapping.take
        tensor = take(f"{source}.{own}", *shape)
        start = shape[axis] - heads * rows
        interleaved = np.arange(start, shape[axis]).reshape(-1, group_size, rows).swapaxes(0, 1)
        order = np.append(np.arange(start), interleaved)
        if "_proj" not in own:
            values = encodings.to_f32(tensor).reshape(shape).take(order, axis)
            mapping.put(f"{block}.{name}", tensor, -np.exp(values) if own == "A_log" else values)
        elif tensor.shape != shape:
            raise tensor.error(f"has shape {tensor.shape}, but the settings call for {shape}")
        else:
            mapping.tensors[f"{block}.{name}"] = (
                Selection(tensor, order, axis) if group_size > 1 else tensor
            )

    move("ssm_conv1d.weight", "conv1d.weight", (channels, taps), size)
    move("ssm_a", "A_log", (heads,), 1)
    move("ssm_dt.bias", "dt_bias", (heads,), 1)
    move("ssm_out.weight", "out_proj.weight", (width, heads * size), size, axis=1)
    mapping.vector(f"{block}.ssm_norm.weight", f"{source}.norm.weight")
    if architecture == "qwen3next":
        mapping.linear(f"{block}.ssm_ba", f"{source}.in_proj_ba")
        _ungroup_inputs(mapping, block, source, settings)
        return
    move("attn_qkv.weight", "in_proj_qkv.weight", (channels, width), size)
    move("attn_gate.weight", "in_proj_z.weight", (heads * size, width), size)
    move("ssm_beta.weight", "in_proj_b.weight", (heads, width), 1)
    move("ssm_alpha.weight", "in_proj_a.weight", (heads, width), 1)


def _ungroup_inputs(
    mapping: Translation, block: str, source: str, settings: dict[str, Any]
) -> None:
    """Qwen3-Next has the rows of q, k, v and the gate for one key head after another."""
    key_heads, size = settings["ssm.group_count"], settings["ssm.state_size"]
    width, group = settings["embedding_length"], settings["ssm.inner_size"] // key_heads
    tensor = mapping.take(f"{source}.in_proj_qkvz.weight", key_heads * 2 * (size + group), width)
    if tensor.shape[1:] != (width,):
        raise tensor.error(f"has shape {tensor.shape}, but must have rows of {width}")
    by_head = np.arange(tensor.shape[0]).reshape(key_heads, -1)
    parts = np.split(by_head, [size, 2 * size, 2 * size + group], axis=1)
    *qkv, gate = (part.ravel() for part in parts)
    mapping.tensors[f"{block}.attn_qkv.weight"] = Selection(tensor, np.concatenate(qkv))
    mapping.tensors[f"{block}.attn_gate.weight"] = Selection(tensor, gate)


# Reading the GGUF layouts of Ollama and of llama.cpp's converters.

_BUNDLED = ("v.", "mm.", "mtp.")  # Ollama keeps the vision tower and the MTP head in the same file
_KV_HEADS = "attention.head_count_kv"


def from_gguf(checkpoint: Checkpoint) -> Checkpoint:
    """Nothing is copied: a joined matrix is cut between two rows, where no block is split."""
    settings = checkpoint.settings
    own = {name: x for name, x in checkpoint.tensors.items() if not name.startswith(_BUNDLED)}
    tensors: Tensors = {}
    for name, tensor in translation.renamed(own, [(r"\.ssm_dt$", ".ssm_dt.bias")]).items():
        for key, part in _split_joined(settings, name, tensor).items():
            if tensors.setdefault(key, part) is not part:
                raise part.error(f"has the same place as {tensors[key].name!r}")
    head = {name: x for name, x in checkpoint.tensors.items() if name.startswith("mtp.")}
    add_mtp = None
    if head and not settings.get("nextn_predict_layers", int, 0):
        add_mtp = functools.partial(_add_ollama_mtp, head)
    return checkpoint.with_settings(_ollama_settings(settings), tensors=tensors, add_mtp=add_mtp)


def _split_joined(settings: Settings, name: str, tensor: StoredTensor) -> Tensors:
    joined = re.fullmatch(r"(blk\.\d+)\.(attn_qkv_gate|ssm_beta_alpha)\.weight", name)
    if joined is None:
        return {name: tensor}
    sizes = DeltaSizes(settings)
    rows = {"ssm_beta": sizes.heads, "ssm_alpha": sizes.heads}
    if joined[2] == "attn_qkv_gate":
        rows = {"attn_qkv": sizes.qkv_width, "attn_gate": sizes.value_width}
    total = sum(rows.values())
    if tensor.shape[:-1] != (total,):
        raise tensor.error(f"has shape {tensor.shape}, but the settings call for {total} rows")
    parts, data = {}, tensor.data.reshape(total, -1)
    for part, count in rows.items():
        parts[f"{joined[1]}.{part}.weight"] = dataclasses.replace(
            tensor, shape=(count, tensor.shape[-1]), data=data[:count].reshape(-1)
        )
        data = data[count:]
    return parts


def _ollama_settings(settings: Settings) -> dict[str, Any]:
    """Ollama lists each layer's KV heads, with 0 for a delta net."""
    counts = settings.values.get(settings.prefix + _KV_HEADS)
    if not isinstance(counts, list):
        return {}
    if len(sizes := set(counts) - {0}) != 1:
        raise settings.error(_KV_HEADS, "expected one count for all the layers that attend")
    changed = {_KV_HEADS: sizes.pop()}
    if 0 in counts and "attention.recurrent_layers" not in settings:
        changed["attention.recurrent_layers"] = [count == 0 for count in counts]
        changed["full_attention_interval"] = counts.index(changed[_KV_HEADS]) + 1
    return changed


# Reading an MTP head that is stored as `mtp.*`.

_MTP_NORMS = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "shared_head_norm": "norm",
}
_MTP_MATRICES = {"embed_tokens": "embed_tokens", "shared_head_head": "shared_head.head"}


def _add_mtp(head: Tensors, offset: int, checkpoint: Checkpoint) -> Checkpoint:
    mapping, blocks = Translation(checkpoint.path, head), _mtp_blocks(head, checkpoint)
    for layer, block in blocks.items():
        _layer_norms(mapping, block, layer, offset)
        _attention(mapping, block, f"{layer}.self_attn", offset)
        _feed_forward(
            mapping, block, f"{layer}.mlp", checkpoint.settings.get("expert_count", int, 0)
        )
    return _with_mtp_blocks(checkpoint, list(blocks.values()), mapping, offset)


def _add_ollama_mtp(head: Tensors, checkpoint: Checkpoint) -> Checkpoint:
    """Ollama's first files give the parts of its blocks GGUF's names, but for separate experts.

    It added the 1 only to the norms whose names end in `_norm.weight`, which are the blocks'.
    """
    blocks = _mtp_blocks(head, checkpoint)
    experts = checkpoint.settings.get("expert_count", int, 0)
    rules = [(rf"^{re.escape(layer)}\.", f"{block}.") for layer, block in blocks.items()]
    left = translation.renamed(head, rules)
    for block, part in itertools.product(blocks.values(), ("gate", "up", "down")):
        names = [
            f"{block}.mlp.experts.{at}.{part}_proj.weight" for at in range(min(experts, len(left)))
        ]
        if names and all(name in left for name in names):
            left[f"{block}.ffn_{part}_exps.weight"] = Stack([left.pop(name) for name in names])
    mapping = Translation(checkpoint.path, left, floats_only=False)
    mapping.tensors |= {name: mapping.take(name) for name in left if name.startswith("blk.")}
    return _with_mtp_blocks(checkpoint, list(blocks.values()), mapping, 1)


def _mtp_blocks(head: Tensors, checkpoint: Checkpoint) -> dict[str, str]:
    """The block that each of the head's layers becomes."""
    layers = {found[0] for name in head if (found := re.match(r"mtp\.layers\.\d+", name))}
    first = checkpoint.settings.size("block_count")
    return {f"mtp.layers.{at}": f"blk.{first + at}" for at in range(len(layers) or 1)}


def _with_mtp_blocks(
    checkpoint: Checkpoint, blocks: list[str], mapping: Translation, offset: int
) -> Checkpoint:
    """`mapping` has translated the blocks. Each of them gets the tensors that they share."""
    mapping.linear("nextn.eh_proj", "mtp.fc")
    for name, source in _MTP_NORMS.items():
        mapping.vector(f"nextn.{name}.weight", f"mtp.{source}.weight", offset)
    for name, source in _MTP_MATRICES.items():
        if f"mtp.{source}.weight" in mapping:
            mapping.linear(f"nextn.{name}", f"mtp.{source}")
    tensors = dict(checkpoint.tensors)
    for name, tensor in mapping.finish().items():
        is_shared = name.startswith("nextn.")
        tensors |= dict.fromkeys([f"{x}.{name}" for x in blocks] if is_shared else [name], tensor)
    settings, key = checkpoint.settings, "attention.recurrent_layers"
    changed: dict[str, Any] = {"nextn_predict_layers": len(blocks)}
    changed["block_count"] = settings.size("block_count") + len(blocks)
    if key in settings:
        changed[key] = settings.get(key, list) + [False] * len(blocks)
    return checkpoint.with_settings(changed, tensors=tensors)


def export(checkpoint: Checkpoint, weights: Weights) -> dict[str, Any]:
    """For Qwen3.5, llama.cpp needs interleaved value heads and four RoPE sections."""
    settings, key = checkpoint.settings, "ssm.v_head_reordered"
    has_groups = settings.size("ssm.group_count") not in (1, settings.size("ssm.time_step_rank"))
    if has_groups and not settings.get(key, bool, True):
        raise settings.error(key, "llama.cpp would read the value heads in the wrong order")
    key = "rope.dimension_sections"
    return {key: _four(settings.get(key, list, _ROPE_SECTIONS))}


_build_next = functools.partial(build, inputs=GroupedInputs)
_variant = functools.partial(
    Architecture,
    from_transformers=from_transformers,
    from_gguf=from_gguf,
    lora_modules=decoders.MATRICES,
)
ARCHITECTURES = [
    _variant("qwen35", build, model_types=("qwen3_5", "qwen3_5_text"), export=export),
    _variant("qwen35moe", build, model_types=("qwen3_5_moe", "qwen3_5_moe_text"), export=export),
    _variant("qwen3next", _build_next, model_types=("qwen3_next",), export=lambda *_: {}),
]
