"""A matmul program for many rows: a kernel for the prologues, and one for tiles of the rest."""

import functools
import math
from typing import NamedTuple

from ggpy.codegen.gpu.products import Product, in_whole_pieces, products_of
from ggpy.codegen.gpu.scratch import SCALES, STEP, Planes
from ggpy.codegen.gpu.templates import branches
from ggpy.codegen.gpu.writer import Team
from ggpy.codegen.ir.lower import Lowered
from ggpy.codegen.ir.program import PERIOD, ROWS, Program, RowProgram
from ggpy.graph.const import Const
from ggpy.rounding import ceil_div
from ggpy_vulkan.groups import Groups
from ggpy_vulkan.launch import Argument, Card, Code, Counters, Field, Launch, Scratch
from ggpy_vulkan.prologues import SCRATCH, Prologues, plane_address
from ggpy_vulkan.shares import joined, use_shares
from ggpy_vulkan.source import RUN, GlslWriter, Shader, filled, weights_slots

BAND = 16
"""The rows of a cooperative matrix."""
LINE_FLOATS = 36
"""The shared memory that a row of a tile takes, with a gap so that rows start in other banks."""
WIDE = 4096
"""From this many columns on, or this depth, the tallest tiles still give every processor work."""
SHORT = 64
"""Up to this many rows for each matrix, reading it takes the time, and small tiles do that best."""
PROCESSOR_THREADS = 256
"""What one processor runs of this kernel at once; more shares than fit would only queue."""
LEAST_STEPS = 4
"""In a share of the depth, for each of a thread's rows; fewer would not pay for the joining."""
MOST_SHARES = 8
LONG_K = 16 << 10
"""Past this, a plain sum in f32 could drift by 1e-4. Rounding to f16 costs more than that."""


class Tile(NamedTuple):
    """A block has `down` x `across` groups. A group has 16 teams, one for each row of a band."""

    team: int
    down: int
    across: int
    own_rows: int  # a thread has a row in each of so many bands
    own_quads: int

    @property
    def threads(self) -> int:
        return self.team * BAND * self.down * self.across

    @property
    def rows(self) -> int:
        return self.down * BAND * self.own_rows

    @property
    def columns(self) -> int:
        return self.across * self.team * RUN * self.own_quads


def _most_dots(program: Program) -> int:
    return max(len(part.find("dot")) for part in program.parts)


def _tile(program: Program, card: Card, matrices: bool, short: bool) -> Tile:
    """The largest that fits. With cooperative matrices a group is a subgroup, 32 columns wide."""
    most_dots = _most_dots(program)
    if matrices:
        team = card.subgroup // BAND
        depth = min(prologue.width for prologue in program.prologues)
        tall = most_dots == 1 and max(sum(part.width for part in program.parts), depth) >= WIDE
        shapes = [(2, 1)] if short else [(4, 4)] * tall + [(4, 2), (2, 2), (2, 1)]
        tiles = [Tile(team, 2, across, own_rows, 8 // team) for across, own_rows in shapes]
    else:
        large = [Tile(4, 1, 4, 4, 2)] * (most_dots == 1) + [Tile(4, 1, 4, 4, 1)]
        tiles = [
            *([Tile(4, 1, 4, 2, 1)] if short else large),
            Tile(4, 1, 2, 2, 1),
            Tile(4, 1, 1, 1, 1),
        ]
        tiles = tiles[-1:] if card.software else tiles

    def fits(tile: Tile) -> bool:
        nbytes = (tile.rows + tile.columns) * LINE_FLOATS * 4
        return tile.threads <= card.most_threads and nbytes <= card.shared_bytes

    return next(filter(fits, tiles), tiles[-1])


def gemm_launches(lowered: Lowered, groups: Groups | None, fast: bool, card: Card) -> list[Launch]:
    rows, period = lowered.sizes[ROWS], lowered.sizes[PERIOD]
    short = (rows // groups.experts if groups else period) <= SHORT
    matrices = fast and card.matrices and _scales_hold(lowered)
    gemm = _generated(lowered.program, matrices, short, bool(groups), card)
    tile = gemm.tile
    row_tiles = groups.tiles(tile.rows) if groups else ceil_div(period, tile.rows)
    tiles = row_tiles * gemm.column_tiles * (1 if groups else rows // period)
    most = min(gemm.most_shares, PROCESSOR_THREADS * card.processors // (tiles * tile.threads))
    shares = max(most, 1)
    shared_tiles = tiles * (shares > 1)
    tile_bytes = 4 * tile.rows * tile.columns * _most_dots(lowered.program)
    parts = Scratch(shared_tiles * shares * tile_bytes, rows * gemm.planes.row_bytes)
    more: dict[str, Argument] = {"row_tiles": row_tiles, "shares": shares, "parts": parts}
    more["counters"] = Counters(shared_tiles)
    if groups:
        more |= groups.lists(tile.rows, parts.stop)
    *launches, last = gemm.prologues.before(gemm.tiles, lowered, tiles * shares, **more)
    launches += joined(last, shares, card)
    return [groups.launch(card, tile.rows, parts.stop), *launches] if groups else launches


class _Gemm:
    def __init__(
        self, program: Program, matrices: bool, short: bool, grouped: bool, card: Card
    ) -> None:
        self.program, self.card, self.planes = program, card, Planes()
        products = [x for part in program.parts for x in products_of(program, part).values()]
        self.matrices = matrices and any(map(_fits_f16, products))
        self.tile = _tile(program, card, self.matrices, short)
        steps = max(product.dot.k for product in products) // STEP
        shares = min(steps // (LEAST_STEPS * self.tile.own_rows), MOST_SHARES)
        self.most_shares = 1 if card.software else shares
        self.column_tiles = 0
        self.tiles = self._tiles_kernel(grouped)
        self.prologues = Prologues(program, self.planes, card)

    def _tiles_kernel(self, grouped: bool) -> Code:
        tile, bodies = self.tile, []
        shader = Shader(self.card, tile.threads)
        shader.fields += [SCRATCH, Field("row_tiles", "int")]
        shader.fields += [Field("order", "address"), Field("ranges", "address")] * grouped
        shader.take((tile.rows + tile.columns) * LINE_FLOATS)
        shader.headers.append(filled("tile.comp", **tile._asdict()))
        if self.most_shares > 1:
            shader.fields += [Field("shares", "int"), Field("parts", "address")]
            shader.fields.append(Field("counters", "address"))
            use_shares(shader)
            shader.headers.append(filled("tile_shares.comp", most_dots=_most_dots(self.program)))
        if self.matrices:
            shader.use_matrices()
        for part in self.program.parts:
            source = self._part(shader, part)
            self.column_tiles += ceil_div(part.width, tile.columns)
            bodies.append((self.column_tiles, source))
        source = filled(
            "tiles.comp",
            column_tiles=self.column_tiles,
            shares="shares" if self.most_shares > 1 else 1,
            joining="JOINING" if self.most_shares > 1 else False,
            grouped=int(grouped),
            parts=branches("tile", bodies),
        )
        return shader.finish_program("gemm", self.program, source)

    def _part(self, shader: Shader, part: RowProgram) -> str:
        team = Team(self.tile.team, RUN, self.tile.own_quads, "first")
        offsets = GlslWriter(shader, self.program, part, team, "w")
        epilogue = GlslWriter(shader, self.program, part, team)
        products = products_of(self.program, part)
        starts = offsets.compute([part.values[at].args[0] for at in products])
        multiply, results = [], []
        for at, product in products.items():
            slots = weights_slots(product) | {"sums": f"sums{at}", "width": part.width}
            slots["offset"] = offsets.name(part.values[at].args[0])
            source, unscaled = self._product(shader, product, slots)
            multiply.append(source)
            results.append(f"vec4 own{at}[OWN_QUADS] = picked(sums{at}, r);")
            results.append(epilogue.supply(at, unscaled.format(f"own{at}[i / 4][i % 4]")))
        return filled(
            "gemm.comp",
            first_tile=self.column_tiles,
            starts=starts,
            multiply="\n".join(multiply),
            shares=int(self.most_shares > 1),
            each_matmul=" ".join(f"DO(sums{at}, {dot})" for dot, at in enumerate(products)),
            epilogue="\n".join([*results, epilogue.compute(part.stored, epilogue.stores)]),
        )

    def _product(
        self, shader: Shader, product: Product, slots: dict[str, object]
    ) -> tuple[str, str]:
        """The code that multiplies, and the format of a sum with its scaling undone."""
        dot = product.dot
        if not self.matrices or not _fits_f16(product):
            plane = plane_address(self.planes.start(dot, "f32", 4))
            long_sum = int(dot.k > LONG_K)
            return filled("multiply_exactly.comp", plane=plane, long_sum=long_sum, **slots), "{}"
        scale = "1.0" if product.dtype == "f16" else f"p{dot.weights.buffer}_scale"
        if product.dtype != "f16" and Field(scale, "float") not in shader.fields:
            shader.fields.append(Field(scale, "float"))
        source = filled(
            "multiply_matrices.comp",
            plane=plane_address(self.planes.start(dot, "f16", 2)),
            scale=scale,
            direct=int(product.dtype == "f16" and in_whole_pieces(dot)),
            ahead=2 if self.tile.own_rows < 4 and dot.k > 2 * STEP else 1,
            **slots,
        )
        scales = plane_address(self.planes.start(dot, SCALES, 4))
        if product.dtype == "f16":
            return source, f"{{}} * read_f32({scales}, row)"
        return source, f"times_powers({{}}, read_f32({scales}, row), inverse_power({scale}))"


_generated = functools.lru_cache(1024)(_Gemm)


def _scales_hold(lowered: Lowered) -> bool:
    """A const's scale suits its whole rows. A part of a row may be too small for it."""
    program = lowered.program
    dots = (part.values[at].data for part in program.parts for at in part.find("dot"))
    weights = ((dot.k, lowered.tensors[dot.weights.buffer]) for dot in dots)
    scaled = ((depth, w) for depth, w in weights if isinstance(w, Const) and w.dtype != "f16")
    return all(depth % math.prod(w.shape[-1:]) == 0 for depth, w in scaled)


def _fits_f16(product: Product) -> bool:
    """Weights of another type need a scale, which is known only for a const."""
    return product.dtype == "f16" or product.program.parameters[product.dot.weights.buffer].constant
