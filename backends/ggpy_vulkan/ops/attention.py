"""The kernel of FLASH_ATTN_EXT: tiles of queries that share their keys, against tiles of keys."""

from typing import NamedTuple

from ggpy import Span, Tensor
from ggpy.codegen.gpu.arguments import attention_arguments, attention_options, vectorised
from ggpy.codegen.gpu.conditions import MAX_ATTENTION_HEAD
from ggpy.codegen.gpu.templates import float_literal
from ggpy.rounding import ceil_div
from ggpy_vulkan.kernels.source import VEC, Shader, render
from ggpy_vulkan.ops.split_k import use_split_k, with_reduction
from ggpy_vulkan.runtime.launch import Argument, Counters, Gpu, Launch, Scratch

FEW_QUERIES = 16
MAX_SUMS = 64
"""The floats of its results that a thread keeps in registers."""
HALF_PITCH = 36
"""The words in a line of 64 values of f16, with its gap."""
MAX_SPLITS = 64
"""One block sums the splits, so larger tiles get fewer of them."""
THRESHOLDS = {
    "tokens": [FEW_QUERIES // 2, 16, 32],  # with two heads to a key head
    "group": [FEW_QUERIES],
    "keys": [16, 64, 64 * MAX_SPLITS],
    "size": [64, MAX_ATTENTION_HEAD],
    "value_size": [4 * MAX_SUMS, 8 * MAX_SUMS],
}


class Tile(NamedTuple):
    lanes: int
    own_rows: int
    tile_keys: int
    matrices: bool = False

    def rows(self, gpu: Gpu) -> int:
        return gpu.threads // self.lanes * self.own_rows

    def shared_floats(self, gpu: Gpu) -> int:
        rows = self.rows(gpu)
        lines, pitch = rows + self.tile_keys, (self.lanes + 1) * VEC
        return lines * HALF_PITCH + rows * pitch if self.matrices else lines * pitch


def _tile(gpu: Gpu, few: bool, matrices: bool, size: int, value_size: int) -> Tile:
    """The largest that fits. Few queries get wider thread groups, and so fewer slices of a key."""
    if gpu.software:
        return Tile(8, 1, 16)
    if few:
        tiles = [Tile(32, 1, 64)] * (size > 64) + [Tile(16, 1, 64)]
    else:
        tiles = [Tile(16, 4, 64, matrices), Tile(16, 2, 64, matrices), Tile(16, 1, 64)]

    def fits(tile: Tile) -> bool:
        folds = 2 * (gpu.threads // gpu.subgroup + VEC)
        space = 4 * (tile.shared_floats(gpu) + folds) <= gpu.shared_bytes
        return space and tile.own_rows * value_size <= MAX_SUMS * tile.lanes

    return next(filter(fits, tiles), Tile(8, 1, 32))


def _readers(name: str, x: Tensor) -> dict[str, str]:
    aligned = vectorised(x, VEC)
    return {
        f"fetch_{name}": f"fetch_{'vec' if aligned else 'any'}_{x.dtype}",
        f"widen_{name}": f"widen_vec_{x.dtype if aligned else 'f32'}",
    }


def attention_launches(span: Span, gpu: Gpu) -> list[Launch]:
    node = span.node
    q, k, v = node.inputs[:3]
    sequences, tokens, heads, value_size = node.shape
    _, key_heads, keys, size = k.shape
    queries = tokens * heads // key_heads
    few = tokens == 1 or queries <= FEW_QUERIES
    halves = all(x.dtype == "f16" and vectorised(x, VEC) for x in (k, v))
    rounds = halves and span.options.precision == "fast"
    tile = _tile(gpu, few, rounds and gpu.matrices, size, value_size)
    own_quads = tile.own_rows * (ceil_div(value_size, VEC * tile.lanes) + 1)
    shader = Shader(gpu)
    shader.take(tile.shared_floats(gpu))
    if tile.matrices:
        shader.use_matrices()
    slots: dict[str, object] = {**tile._asdict(), "matrices": int(tile.matrices)}
    slots |= _readers("q", q) | _readers("k", k) | _readers("v", v)
    scale = float_literal(node.params["scale"])
    slots["masked"] = "mask" in node.operands
    use_split_k(shader)
    shader.headers += [
        render("attention_tile.comp", size=size, value_size=value_size, scale=scale, **slots),
        render("attend_matrices.comp" if tile.matrices else "attend_exactly.comp"),
    ]
    source = render(
        "attention.comp",
        unrolling="dont_unroll" if gpu.software else "unroll",
        joins=not gpu.software,
        together=max(16 // own_quads, 1),
        group_max=shader.reduce("largest", "best", tile.lanes),
        group_sum=shader.reduce("sum", "total[r]", tile.lanes),
        **slots,
        **attention_options(node, "read_{dtype}({buffer}, {at})"),
    )
    tiles = sequences * key_heads * ceil_div(queries, tile.rows(gpu))
    most = min(ceil_div(keys, tile.tile_keys), MAX_SPLITS // tile.own_rows**2)
    splits = 1 if gpu.software else max(min(2 * gpu.sm_count // tiles, most), 1)
    split_tiles = tiles * (splits > 1)
    arguments: dict[str, Argument] = {
        **attention_arguments(node),
        "splits": splits,
        "scratch": Scratch(split_tiles * splits * own_quads * shader.threads * 16),
        "counters": Counters(split_tiles),
    }
    launch = shader.launch("attention", source, arguments, tiles * splits)
    return with_reduction(launch, splits, gpu)
