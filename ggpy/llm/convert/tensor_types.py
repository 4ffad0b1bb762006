"""What llama.cpp expects of a file: its architectures, its order of rows, each tensor's type."""

import collections
import dataclasses
import math
import re
from dataclasses import dataclass
from typing import Any

import gguf

from ggpy.errors import Error
from ggpy.formats.encodings import FLOATS
from ggpy.formats.gguf_writer import TERNARY, Entry, kind_of
from ggpy.formats.settings import Settings
from ggpy.formats.tensors import StoredTensor

# Those that both ggpy and llama.cpp have.
ARCHITECTURES = ("kimi-linear", "llama", "qwen35", "qwen35moe", "qwen3next", "rwkv6", "rwkv7")
# Matrices that llama.cpp's converter leaves in F32: routers, and RWKV's mixes and decays.
_ALWAYS_F32 = re.compile(r"\.(ffn_gate_inp|time_mix_(decay_)?w[12])\.weight$")


@dataclass(frozen=True)
class Weight:
    stored: StoredTensor
    is_matrix: bool
    rotary_heads: int = 0  # if not 0, the rows of each head go from NeoX's order to pairs

    def load(self) -> StoredTensor:
        stored, heads = self.stored, self.rotary_heads
        if not heads:
            return stored
        halves = stored.data.reshape(heads, 2, stored.shape[0] // heads // 2, -1)
        data = halves.swapaxes(1, 2).ravel()
        return StoredTensor(stored.path, stored.name, stored.dtype, stored.shape, data)


Weights = dict[str, Weight]  # by GGUF's names


def pair_rope(settings: dict[str, Any], weights: Weights) -> None:
    """Amend a Llama read from safetensors, whose RoPE turns halves: llama.cpp's turns pairs."""
    del settings["rope.mode"]
    size = settings["attention.key_length"]
    settings |= {"attention.value_length": size, "rope.dimension_count": size}
    for name, weight in weights.items():
        if re.search(r"\.attn_[qk]\.", name):
            weights[name] = dataclasses.replace(weight, rotary_heads=weight.stored.shape[0] // size)


def amend_hybrid(architecture: str, settings: Settings, weights: Weights) -> dict[str, Any]:
    """Give a hybrid model what llama.cpp insists on. Returns the settings that change."""
    if architecture == "kimi-linear":  # it cannot tie this one's head
        weights.setdefault("output.weight", weights["token_embd.weight"])
    if architecture not in ("qwen35", "qwen35moe"):
        return {}
    key = "ssm.v_head_reordered"
    has_groups = settings.size("ssm.group_count") not in (1, settings.size("ssm.time_step_rank"))
    if has_groups and not settings.get(key, bool, True):
        raise settings.error(key, "llama.cpp would read the value heads in the wrong order")
    sections = settings.get("rope.dimension_sections", list, [11, 11, 10])
    return {"rope.dimension_sections": [*sections, 0, 0, 0, 0][:4]}


def choose_types(weights: Weights, outtype: str) -> tuple[str, list[Entry]]:
    """The file's type, with "auto" settled, and its tensors. "auto" keeps a quantised model's."""
    sizes: collections.Counter[str] = collections.Counter()
    for weight in weights.values():
        sizes[weight.stored.dtype] += math.prod(weight.stored.shape) * weight.is_matrix
    types = [dtype for dtype, size in sizes.most_common() if size]
    quantised = [dtype for dtype in types if dtype not in FLOATS]
    is_kept = outtype == "auto" and bool(quantised)
    if outtype == "auto":
        outtype = quantised[0] if quantised else "bf16" if types[0] == "bf16" else "f16"
    entries = []
    for name, weight in weights.items():
        dtype = (
            weight.stored.dtype if is_kept and weight.is_matrix else _type(name, weight, outtype)
        )
        entries.append(Entry(name, weight.stored.shape, dtype, weight.load))
    if outtype in TERNARY and all(entry.dtype != outtype for entry in entries):
        raise Error(f"no matrix of this model has rows that fill {outtype}'s ternary blocks")
    return outtype, entries


def _type(name: str, weight: Weight, outtype: str) -> str:
    if not weight.is_matrix or _ALWAYS_F32.search(name):
        return "f32"
    is_table = name in ("token_embd.weight", "output.weight")
    block_values, _ = gguf.GGML_QUANT_SIZES[kind_of(outtype)]
    if weight.stored.shape[-1] % block_values or (is_table and outtype in TERNARY):
        return "f16"
    return outtype


def file_type(outtype: str) -> int | None:
    """For `general.file_type`. The mixes of K-quants have names that no one tensor tells."""
    name = "ALL_F32" if outtype == "f32" else f"MOSTLY_{outtype.upper()}"
    label = gguf.LlamaFileType.__members__.get(name)
    return None if label is None else int(label)
