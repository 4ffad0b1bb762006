"""The GEMM of quantised weights on Intel's AMX, whose registers are tiles of 16 by 16 words.

Weights and inputs are both rounded to BF16, which loses less than rounding the inputs to Q8. Its
int8 products would have to leave the tiles for their scales after every group.
"""

import itertools
import math

from ggpy.quant.decoders import FORMATS, GROUP
from ggpy_cpu.kernels import gemm_q8
from ggpy_cpu.kernels.activations import Q8Layout
from ggpy_cpu.kernels.gemm import PANEL_FLOATS, Gemm
from ggpy_cpu.kernels.gemm_f32 import from_panel_start
from ggpy_cpu.kernels.packed import Panel
from ggpy_cpu.kernels.vector.code import CACHE_LINE, Code, Index, Pointer
from ggpy_cpu.kernels.vector.values import Value

SIDE = 16
"""A tile's rows, and the words in each. The GEMM reads whole tiles of inputs, past the last row."""
FEW_ROWS = 24
"""Up to here, decoding to BF16 costs more than the tiles save."""
K_GROUPS = PANEL_FLOATS // (2 * SIDE * SIDE)

_INPUTS, _WEIGHTS = (4, 5), (6, 7)  # the numbers of tiles; the first four hold sums


def tiled_gemm(code: Code, dtype: str) -> None:
    """`x` holds records, and after each row's records its inputs in BF16."""
    args, first_panel = from_panel_start(Gemm.declare(code, "i8"))
    with code.when(args.rows <= FEW_ROWS):
        gemm_q8.multiply(code, dtype, args, first_panel)
    with code.when(args.rows > FEW_ROWS):
        _configure(code)
        _by_tiles(code, dtype, args, first_panel)
        code.call("llvm.x86.tilerelease", [])


def _configure(code: Code) -> None:
    """Palette 1, and then for each of up to 16 tiles its bytes in a row, and its rows."""
    table = bytes([1, *[0] * 15, *[4 * SIDE, 0] * 8, *[0] * 16, *[SIDE] * 8, *[0] * 8])
    place = Pointer(code.on_stack(f"[{len(table)} x i8]"), "i8")
    place.store(code.vector([code.constant(byte, "i8") for byte in table]))
    code.call("llvm.x86.ldtilecfg", [place.address])


def _move(instruction: str, tile: int, place: Pointer, pitch: Index) -> None:
    """A load or a store, of rows that are so many words apart."""
    code = place.address.code
    arguments = [code.constant(tile, "i8"), place.address, code.index(pitch) * 4]
    code.call(f"llvm.x86.{instruction}", arguments)


def _stage(dtype: str, panel: Panel, number: Value, tile: Pointer) -> None:
    """A tile's row has a column in each word, for two values of k."""
    group, zero = panel.group(number), FORMATS[dtype].zero
    biases = group.biases or [scale.like(0) for scale in group.scales]
    offsets = [scale.fma(-zero, bias) for scale, bias in zip(group.scales, biases)]
    # Rounding could carry a NaN's payload into its sign, so each becomes the plain one.
    scales, offsets = (
        [x.equals(x).select(x, math.nan) for x in y] for y in (group.scales, offsets)
    )
    for at, word in enumerate(group.words):
        part = at * len(scales) // len(group.words)
        scale, offset = scales[part], offsets[part]
        for half, quants in enumerate((word, word >> 16)):
            even = (quants & 0xFF).to("float").fma(scale, offset)
            odd = (quants & 0xFF00).to("float").fma(scale / 256, offset)
            # Ties go away from zero, which takes fewer instructions than the conversion does.
            low, high = (x.view("i32") + 0x8000 for x in (even, odd))
            tile.at((2 * at + half) * SIDE).store(low >> 16 | high & 0xFFFF0000)


def _by_tiles(code: Code, dtype: str, args: Gemm, first_panel: Value) -> None:
    all_groups = args.k_size // GROUP
    x = args.x.at(Q8Layout.of(dtype, code.target).bf16_start(all_groups))
    passes = 2 + (args.rows + (2 * SIDE - 1)) // (2 * SIDE)

    def staged(at: Value, v: Index) -> Pointer:
        return args.panel.at((at * 2 + v) * (SIDE * SIDE))

    for first, count in code.blocks(all_groups, K_GROUPS):
        for column, columns in code.blocks(args.columns, 2 * SIDE):
            place = (first, K_GROUPS, column, 2)
            prefetcher = gemm_q8.next_panels(dtype, args, first_panel, *place, count * passes)
            for offset in code.loop(0, columns, SIDE):
                panel = Panel(
                    args.weights, dtype, args.k_size, first_panel + (column + offset) // SIDE
                )
                for at in code.loop(0, count):
                    prefetcher.step()
                    _stage(dtype, panel, first + at, staged(at, offset // SIDE))
            whole = (args.rows + (SIDE - 1)) // (2 * SIDE) * (2 * SIDE)
            for height, start, stop in ((2, 0, whole), (1, whole, args.rows)):
                for row in code.loop(start, stop, height * SIDE):
                    sums = [
                        args.out.at((row + r * SIDE) * args.out_pitch + column + v * SIDE)
                        for r, v in itertools.product(range(height), range(2))
                    ]
                    _begin(sums, args.out_pitch, first.equals(0))
                    for at in code.loop(0, count):
                        prefetcher.step()
                        inputs = x.at(row * args.x_pitch + (first + at) * SIDE)
                        _add_products(inputs, args.x_pitch, height, staged(at, 0))
                    for tile, out in enumerate(sums):
                        _move("tilestored64", tile, out, args.out_pitch)


def _begin(sums: list[Pointer], pitch: Value, fresh: Value) -> None:
    code = pitch.code
    with code.when(fresh):
        for tile in range(len(sums)):
            code.call("llvm.x86.tilezero", [code.constant(tile, "i8")])
    with code.when(~fresh):
        for tile, out in enumerate(sums):
            _move("tileloaddt164", tile, out, pitch)


def _add_products(inputs: Pointer, pitch: Value, height: int, weights: Pointer) -> None:
    """The inputs are marked as read once, so that the weights stay in the L1 cache."""
    code = pitch.code
    for r, v in itertools.product(range(height), range(2)):
        if not v:
            _move("tileloaddt164", _INPUTS[r], inputs.at(pitch * (r * SIDE)), pitch)
        if not r:
            _move("tileloadd64", _WEIGHTS[v], weights.at(v * SIDE * SIDE), CACHE_LINE // 4)
        tiles = (2 * r + v, _INPUTS[r], _WEIGHTS[v])
        code.call("llvm.x86.tdpbf16ps", [code.constant(tile, "i8") for tile in tiles])
