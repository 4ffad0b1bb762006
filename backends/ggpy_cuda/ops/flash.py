"""The shape of the flash attention kernel for one node: its warpgroups, tiles and ring buffers."""

from collections.abc import Iterator
from typing import NamedTuple

from ggpy.codegen.gpu.arguments import vectorised
from ggpy.codegen.ir.attention import Attention
from ggpy.graph.dims import upper
from ggpy.rounding import ceil_div, power_above, round_up
from ggpy_cuda.kernels.source import header, render
from ggpy_cuda.kernels.wgmma import wgmma_instruction
from ggpy_cuda.runtime.launch import SM_REGISTERS, Gpu

WARPGROUP, WARPGROUP_QUERIES = 128, 64
MAX_VALUES = 256
"""The most columns of V whose accumulators a warp can hold."""
MAX_STAGES = 4
KEY_TILES = (128, 96, 64, 32, 16)
DECODE_KEYS = 64
WGMMA_REGISTERS, MMA_SYNC_REGISTERS = 52, 80
"""What a consumer needs beside its sums, scores and weights."""
HOPPER_REGISTERS = {1: (216, 40), 2: (232, 40), 3: (160, 32)}
"""Of a consumer and of a producer, by the number of consumers. One consumer leaves half an SM."""
Q8_REGISTERS = {1: (184, 72), 2: (208, 88), 3: (144, 72)}
"""The same for a producer that decodes."""


class FlashShape(NamedTuple):
    size: int
    value_size: int
    values: int  # the columns of V that a warpgroup covers
    values_in_keys: bool  # whether V is the start of K, as in MLA, so that one copy serves both
    q8: bool  # whether the producer decodes the cache
    wgmma: bool
    consumers: int  # warpgroups of 64 queries
    sharers: int  # of those, how many take the same queries, and different columns of V
    query_rows: int  # those of a warpgroup that shared memory has room for
    keys: int  # in a tile
    stages: int

    @property
    def threads(self) -> int:
        return WARPGROUP * (self.consumers + 1)

    @property
    def rows(self) -> int:
        """The queries in an item of work."""
        return WARPGROUP_QUERIES * self.consumers // self.sharers

    @property
    def blocks_per_sm(self) -> int:
        """As far as registers go."""
        return 2 if self.wgmma and self.consumers == 1 else 1

    @property
    def key_bytes(self) -> int:
        """What a key and its value take in shared memory."""
        own_values = 0 if self.values_in_keys else round_up(self.values, 64)
        return 2 * (round_up(self.size, 64) + own_values)

    @property
    def shared_bytes(self) -> int:
        queries = 2 * self.consumers // self.sharers * self.query_rows * round_up(self.size, 64)
        return queries + self.stages * self.keys * self.key_bytes

    @property
    def registers(self) -> tuple[int, int]:
        """On Hopper, those of a consumer and of a producer."""
        is_roomy = self.q8 and self.values < MAX_VALUES
        return (Q8_REGISTERS if is_roomy else HOPPER_REGISTERS)[self.consumers]

    @property
    def fits_registers(self) -> bool:
        held = round_up(self.values, 64) // 2 + self.keys * 3 // 4
        if self.wgmma:
            return held + WGMMA_REGISTERS <= self.registers[0]
        return held + MMA_SYNC_REGISTERS <= min(SM_REGISTERS // self.threads, 255)

    def headers(self) -> list[str]:
        sizes = render("flash_shape.cu", **self._asdict())
        common = [header("encodings.cuh"), header("pipeline.cuh"), sizes, header("flash.cuh")]
        if not self.wgmma:
            return [*common, header("flash_mma.cuh")]
        width, (consumer, producer) = round_up(self.values, 64), self.registers
        return [
            *common,
            wgmma_instruction(self.keys, "f16", a_in_registers=False),
            wgmma_instruction(128 if width == 256 else width, "f16", transposed=True),
            render("flash_wgmma.cu", consumer_registers=consumer, producer_registers=producer),
        ]


def flash_shape(attention: Attention, tokens: int, gpu: Gpu) -> FlashShape | None:
    """For sequences of up to so many tokens. None if the tensor cores cannot take the node."""
    size, value_size, operands = attention.size, attention.value_size, attention.node.operands
    value_tiles, q8 = ceil_div(value_size, MAX_VALUES), attention.block("k") > 0
    if q8 and any(attention.block(x) < 16 or not vectorised(operands[x], 4) for x in "kv"):
        return None
    if not q8 and any(operands[x].dtype != "f16" or not vectorised(operands[x], 8) for x in "kv"):
        return None
    step = max(16, attention.block("v")) * value_tiles
    if size % 16 or value_size % step or attention.page_size % 16:
        return None
    if not _counts_in_32_bits(attention):
        return None
    values, queries = value_size // value_tiles, tokens * attention.group
    shared = values % 64 == 0 and _values_start_the_keys(attention)
    rows = min(max(power_above(queries), 16), WARPGROUP_QUERIES)
    shape = FlashShape(size, value_size, values, shared, q8, gpu.wgmma, 1, 1, rows, 0, 0)
    consumers = _consumers(attention, shape, queries, gpu)
    return next(_fitting(shape, consumers, queries, gpu), None)


def _consumers(attention: Attention, shape: FlashShape, queries: int, gpu: Gpu) -> int:
    """With small heads the softmax takes longest, and a third warpgroup hides more of it, but
    leaves no registers for a mask. Too few queries to fill the GPU get smaller blocks."""
    most = 3 if shape.wgmma and shape.values <= 64 and "mask" not in attention.node.operands else 2
    if attention.page_size or not shape.wgmma or shape.size > 128 or shape.values > 128:
        return most
    tiles = upper(attention.sequences * attention.kv_heads) * ceil_div(queries, WARPGROUP_QUERIES)
    return min(ceil_div(tiles, gpu.sm_count), most)


def _counts_in_32_bits(attention: Attention) -> bool:
    counts = [attention.keys, attention.node.size // 16]
    if attention.page_size:
        pools = (x for name, x in attention.node.operands.items() if name[0] in "kv")
        counts += [
            sign * 4 * x for pool in pools for x in pool.layout.strides[:2] for sign in (1, -1)
        ]
    if attention.ragged:  # each sequence may have an empty tile
        counts += [attention.sequences * attention.kv_heads * 4 * WARPGROUP_QUERIES]
    return max(map(upper, counts)) < 2**30


def _values_start_the_keys(attention: Attention) -> bool:
    operands = attention.node.operands
    pairs = [(operands[f"k{x}"], operands[f"v{x}"]) for x in ("", "_scales") if f"k{x}" in operands]
    is_shorter = attention.value_size < attention.size and attention.block("k") == attention.block(
        "v"
    )
    return is_shorter and all(v.base is k.base and v.layout[1:] == k.layout[1:] for k, v in pairs)


def _fitting(shape: FlashShape, consumers: int, queries: int, gpu: Gpu) -> Iterator[FlashShape]:
    """The best first."""
    decodes, whole = queries <= WARPGROUP_QUERIES, gpu.shared_bytes
    if decodes:  # it takes half an SM, as its neighbours do
        best = shape, whole // 2
    elif shape.values_in_keys and shape.value_size == 2 * shape.values:
        best = shape._replace(consumers=2, sharers=2), whole
    else:
        best = shape._replace(consumers=consumers), whole
    for (warpgroups, budget), fewest_keys in [(best, 32), ((shape, whole), 16)]:
        for keys in KEY_TILES:
            if keys < fewest_keys or (decodes and keys > DECODE_KEYS):
                continue
            # A tile is read while the next is, so one that holds both keys and values stays longer.
            # So does one that is decoded.
            for stages in range(MAX_STAGES, 1 + (shape.values_in_keys or shape.q8), -1):
                own = warpgroups._replace(keys=keys, stages=stages)
                if own.fits_registers and own.shared_bytes <= budget:
                    yield own
