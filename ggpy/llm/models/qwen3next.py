"""Qwen3-Next: Qwen3.5 with experts, but its delta nets keep each key head's values together."""

import ggpy as gg
from ggpy import Tensor
from ggpy.llm.layers.blocks import Linear, merge_heads, split, split_heads
from ggpy.llm.layers.loader import Loader
from ggpy.llm.layers.network import Network
from ggpy.llm.models import qwen35


class GroupedInputs(qwen35.DeltaInputs):
    grouped = True  # value head h reads key head h // (heads / key_heads)

    def __init__(self, file: Loader, name: str, sizes: qwen35.DeltaSizes) -> None:
        file.settings.allow_only("ssm.v_head_reordered", False)
        self.sizes = sizes
        self.beta_and_step = Linear(file, f"{name}.ssm_ba", sizes.width, 2 * sizes.heads)
        qkv = 2 * sizes.key_width + sizes.value_width
        # Early files have q, k, v and the gate in one matrix, also by key head.
        self.is_packed = f"{name}.ssm_in.weight" in file
        apart = {"attn_qkv": qkv, "attn_gate": sizes.value_width}
        outputs = {"ssm_in": qkv + sizes.value_width} if self.is_packed else apart
        self.parts = [Linear(file, f"{name}.{part}", sizes.width, n) for part, n in outputs.items()]

    def __call__(self, x: Tensor) -> list[Tensor]:
        size, group = self.sizes.head_size, self.sizes.heads // self.sizes.key_heads
        parts = super().__call__(x)
        if self.is_packed:
            q, k, v, gate = self.ungroup(parts[0], size, size, group * size, group * size)
            parts = [gg.concat(gg.concat(q, k), v), gate]
        return parts + self.ungroup(self.beta_and_step(x), group, group)

    def ungroup(self, x: Tensor, *widths: int) -> list[Tensor]:
        """Each key head has a piece of each width; join the like pieces of all the heads."""
        return [merge_heads(piece) for piece in split(split_heads(x, sum(widths)), *widths)]


def build(file: Loader) -> Network:
    return qwen35.build(file, GroupedInputs)
