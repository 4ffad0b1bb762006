"""One description of `flash_attn_ext` and `paged_attn`, so that one kernel serves both."""

from typing import NamedTuple

from ggpy.graph.dims import smaller
from ggpy.graph.tensor import Tensor

_BY_HEAD = ("q", "k", "v", "k_scales", "v_scales")


class Attention(NamedTuple):
    node: Tensor
    sequences: int
    tokens: int  # of each sequence, or of all together if `ragged`
    heads: int
    kv_heads: int
    size: int
    value_size: int
    pool: int  # the slots or pages of the cache
    keys: int  # the most that a sequence can have
    page_size: int  # 0 without pages

    @staticmethod
    def of(node: Tensor) -> "Attention":
        (sequences, tokens, heads, value_size), operands = node.shape, node.operands
        if "pages" in operands:
            pool, page_size, kv_heads, _ = operands["k"].shape
            sequences, width = operands["pages"].shape
            keys = width * int(page_size)
        else:
            (pool, kv_heads, keys, _), page_size = operands["k"].shape, 0
        # Code depends on these, so a dim among them gets a plan for each size.
        fixed = map(int, (heads, kv_heads, operands["q"].shape[-1], value_size))
        return Attention._make((node, sequences, tokens, *fixed, pool, keys, page_size))

    @property
    def group(self) -> int:
        """The heads that share a key head."""
        return self.heads // self.kv_heads

    @property
    def ragged(self) -> bool:
        return "offsets" in self.node.operands

    @property
    def window(self) -> int:
        return self.node.params.get("window", 0)

    @property
    def softcap(self) -> float:
        return self.node.params.get("softcap", 0.0)

    @property
    def reach(self) -> int:
        """The most keys that a token sees."""
        return smaller(self.keys, self.window) if self.window else self.keys

    def block(self, name: str) -> int:
        """How many values of `k` or `v` share a scale; 0 unless it is in Q8."""
        scales = self.node.operands.get(f"{name}_scales")
        return 0 if scales is None else 4 * self.node.operands[name].shape[-1] // scales.shape[-1]

    def strides(self) -> dict[str, int]:
        """Each operand's `_stride0` and so on, with heads before tokens and keys.

        If `ragged`, a token's index counts through all sequences, so their stride is 0.
        """
        found: dict[str, int] = {}
        for name, x in self.node.operands.items():
            strides = list(x.layout.strides)
            if self.page_size and name in _BY_HEAD:
                strides[1:3] = strides[2], strides[1]
            if self.ragged and name in ("q", "positions"):
                strides[0] = 0
            found |= {f"{name}_stride{axis}": stride for axis, stride in enumerate(strides)}
        return found

    def ragged_tiles(self, rows: int) -> int:
        """Enough tiles of so many queries for any offsets, if no two sequences share a tile.

        Sequence `s` starts at tile `(offsets[s] * group + s * (rows - 1)) // rows`. That needs no
        prefix sum, so a kernel finds a tile's sequence by bisection. Some tiles stay empty.
        """
        return (self.tokens * self.group + self.sequences * (rows - 1)) // rows
