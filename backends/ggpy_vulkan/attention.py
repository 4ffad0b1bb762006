"""The kernel of FLASH_ATTN_EXT: tiles of queries that share their keys, against tiles of keys."""

from typing import NamedTuple

from ggpy import Span, Tensor
from ggpy.codegen.gpu.arguments import attention_arguments, attention_options, in_runs
from ggpy.codegen.gpu.templates import float_literal
from ggpy.rounding import ceil_div
from ggpy_vulkan.launch import Argument, Card, Counters, Launch, Launches, Scratch
from ggpy_vulkan.shares import joined, use_shares
from ggpy_vulkan.source import RUN, Shader, filled

FEW_QUERIES = 16
MOST_SUMS = 64
"""The floats of its results that a thread keeps in registers."""
HALF_PITCH = 36
"""The words in a line of 64 values of f16, with its gap."""
MOST_SHARES = 64
"""One block adds up the parts, so larger tiles are shared among fewer."""


class Tile(NamedTuple):
    lanes: int
    own_rows: int
    tile_keys: int
    matrices: bool = False

    def rows(self, card: Card) -> int:
        return card.threads // self.lanes * self.own_rows

    def shared_floats(self, card: Card) -> int:
        rows = self.rows(card)
        lines, pitch = rows + self.tile_keys, (self.lanes + 1) * RUN
        return lines * HALF_PITCH + rows * pitch if self.matrices else lines * pitch


def _tile(card: Card, few: bool, matrices: bool, size: int, value_size: int) -> Tile:
    """The largest that fits. Few queries get wider teams, which take a key in fewer slices."""
    if card.software:
        return Tile(8, 1, 16)
    if few:
        tiles = [Tile(32, 1, 64)] * (size > 64) + [Tile(16, 1, 64)]
    else:
        tiles = [Tile(16, 4, 64, matrices), Tile(16, 2, 64, matrices), Tile(16, 1, 64)]

    def fits(tile: Tile) -> bool:
        folds = 2 * (card.threads // card.subgroup + RUN)
        room = 4 * (tile.shared_floats(card) + folds) <= card.shared_bytes
        return room and tile.own_rows * value_size <= MOST_SUMS * tile.lanes

    return next(filter(fits, tiles), Tile(8, 1, 32))


def _readers(name: str, x: Tensor) -> dict[str, str]:
    aligned = in_runs(x, RUN)
    return {
        f"fetch_{name}": f"fetch_{'run' if aligned else 'any'}_{x.dtype}",
        f"widen_{name}": f"widen_run_{x.dtype if aligned else 'f32'}",
    }


def attention_launches(span: Span) -> Launches:
    node = span.node
    q, k, v = node.inputs[:3]
    sequences, tokens, heads, value_size = node.shape
    _, key_heads, keys, size = k.shape
    queries = tokens * heads // key_heads
    few = tokens == 1 or queries <= FEW_QUERIES
    halves = all(x.dtype == "f16" and in_runs(x, RUN) for x in (k, v))
    rounds = halves and span.options.precision == "fast"

    def launches(card: Card) -> list[Launch]:
        tile = _tile(card, few, rounds and card.matrices, size, value_size)
        own_quads = tile.own_rows * (ceil_div(value_size, RUN * tile.lanes) + 1)
        shader = Shader(card)
        shader.take(tile.shared_floats(card))
        if tile.matrices:
            shader.use_matrices()
        slots: dict[str, object] = {**tile._asdict(), "matrices": int(tile.matrices)}
        slots |= _readers("q", q) | _readers("k", k) | _readers("v", v)
        scale = float_literal(node.params["scale"])
        slots["masked"] = "mask" in node.operands
        use_shares(shader)
        shader.headers += [
            filled("attention_tile.comp", size=size, value_size=value_size, scale=scale, **slots),
            filled("attend_matrices.comp" if tile.matrices else "attend_exactly.comp"),
        ]
        source = filled(
            "attention.comp",
            unrolling="dont_unroll" if card.software else "unroll",
            joins=not card.software,
            together=max(16 // own_quads, 1),
            team_largest=shader.fold("largest", "best", tile.lanes),
            team_total=shader.fold("sum", "total[r]", tile.lanes),
            **slots,
            **attention_options(node, "read_{dtype}({buffer}, {at})"),
        )
        tiles = sequences * key_heads * ceil_div(queries, tile.rows(card))
        most = min(ceil_div(keys, tile.tile_keys), MOST_SHARES // tile.own_rows**2)
        shares = 1 if card.software else max(min(2 * card.processors // tiles, most), 1)
        shared_tiles = tiles * (shares > 1)
        arguments: dict[str, Argument] = {
            **attention_arguments(node),
            "shares": shares,
            "scratch": Scratch(shared_tiles * shares * own_quads * shader.threads * 16),
            "counters": Counters(shared_tiles),
        }
        return joined(shader.launch("attention", source, arguments, tiles * shares), shares, card)

    return launches
