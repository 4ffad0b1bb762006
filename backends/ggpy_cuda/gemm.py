"""A matmul program for many rows: a kernel for the prologues, and one for tiles of the rest."""

import functools

from ggpy.codegen.gpu.products import Product, products_of
from ggpy.codegen.gpu.scratch import SCALES, STEP, Planes, with_magnitudes
from ggpy.codegen.gpu.templates import branches
from ggpy.codegen.gpu.writer import Team
from ggpy.codegen.ir.program import Program, RowProgram
from ggpy.rounding import ceil_div, power_above, round_up
from ggpy_cuda.launch import THREADS, Card, Code
from ggpy_cuda.rows import MOST_HELD, RUN, RowBody, row_body
from ggpy_cuda.source import CudaWriter, filled, header, program_kernel, weights_type
from ggpy_cuda.tiling import BATCH_ROWS, Shape, landing_floats, pipeline_of

ENCODINGS = {
    "f32": ("f32", 4, "write_run<RUN>({} + k, run)"),
    "f16": ("f16", 2, "write_run<RUN>({} + k, run)"),
    "bf16": ("bf16", 2, "write_run<RUN>({} + k, run)"),
    "split": ("bf16", 4, "write_split<RUN>({}, k, run)"),
    SCALES: ("f32", 0, ""),
}
"""The forms in which activations wait in scratch memory: the type, the bytes of each value, and the
statement that writes a run of them into a row."""
EPILOGUE_LANES = 8


class Gemm:
    """The kernels for these shapes of tile. Both take `planes_at`, where the activations lie in
    scratch memory; the tiles also take `row_tiles`, and each part's splits of the depth."""

    def __init__(
        self,
        program: Program,
        tensor_cores: bool,
        card: Card,
        shapes: tuple[Shape, ...],
        grouped: bool,
    ) -> None:
        self._program, self._tensor_cores, self._card = program, tensor_cores, card
        self._grouped = grouped
        # A row of the prologues gets more threads if rows are few, or too long for one trip.
        widest = max(prologue.width for prologue in program.prologues)
        spread = shapes[0].rows <= BATCH_ROWS or widest > THREADS * MOST_HELD
        self._threads = min(max(power_above(widest // RUN), THREADS), 1024) if spread else THREADS
        self._planes = Planes()
        self._instructions: dict[str, None] = {}
        self.block_floats = max(map(landing_floats, program.parts, shapes))
        self._shared_bytes = max(4 * self.block_floats, 4 * 36 * max(map(sum, shapes)))
        self.tiles = self._tiles(shapes)
        self.bodies = [self._prologue(which) for which in range(len(program.prologues))]
        self.prologue = self._prologues()
        self.row_bytes = self._planes.row_bytes

    def _tiles(self, shapes: tuple[Shape, ...]) -> Code:
        splits = [f"splits{at}" for at in range(len(shapes))]
        lines = ["word block = blockIdx.x;", "wait_for_earlier_steps();" if self._grouped else ""]
        lines += map(self._part, self._program.parts, shapes, splits)
        headers = ["encodings.cuh", "tile.cuh", *["pipeline.cuh"] * self._tensor_cores]
        code = program_kernel(
            "gemm",
            self._program,
            "\n".join(lines),
            headers=[*map(header, headers), *self._instructions],
            shared_bytes=self._shared_bytes,
            own=["planes_at", "row_tiles", *splits],
        )
        alone = 2 * code.shared_bytes > self._card.shared_bytes
        return code._replace(starts_early=alone or shapes[0].rows <= BATCH_ROWS)

    def _part(self, part: RowProgram, shape: Shape, splits: str) -> str:
        team = Team(EPILOGUE_LANES, 4, shape.columns // (4 * EPILOGUE_LANES), "first")
        offsets, epilogue = (CudaWriter(part, self._program.parameters, team) for _ in range(2))
        products = products_of(self._program, part)
        starts = [part.values[at].args[0] for at in products]
        multiply = [offsets.early(starts)]
        buffers = [self._program.parameters[x.dot.weights.buffer] for x in products.values()]
        if not (offsets.done.issuperset(starts) and all(x.settled for x in buffers)):
            multiply += ["wait_for_earlier_steps();", offsets.compute(starts)]
        land, results = [], [epilogue.ready(part.stored)]
        warpgroups = self._tensor_cores and self._card.warpgroups
        for number, (at, product) in enumerate(products.items()):
            call, scaled = self._product(product, shape, f"sums{at}", offsets.name(starts[number]))
            landed = f"landed + {number} * Own::FLOATS"
            multiply += [f"Own::Sums sums{at} = {{}};", call]
            land.append(f"tile.land({landed}, sums{at});")
            scale = f" * {self._plane(product, SCALES)}[row]" if scaled else ""
            results += [
                f"float total{at}[{team.count}]; tile.total(total{at}, {landed}, BLOCK_FLOATS, r);",
                epilogue.supply(at, f"total{at}[i]{scale}"),
            ]
        in_place = "Rows::in_place(row_tile, Own::ROWS, period)"
        return filled(
            "gemm.cu",
            rows=shape.rows,
            columns=shape.columns,
            warp_rows=16 if warpgroups else shape.rows // 2,
            tall=max(shape.rows, 64) // 16 if warpgroups else 2,
            width=part.width,
            splits=splits,
            column_tiles=ceil_div(part.width, shape.columns),
            block_floats=self.block_floats,
            tile_rows="Rows::sorted(row_tile, scratch, rows)" if self._grouped else in_place,
            multiply="\n".join(multiply + land),
            epilogue="\n".join([*results, epilogue.compute(part.stored, epilogue.stores)]),
        )

    def _product(self, product: Product, shape: Shape, sums: str, start: str) -> tuple[str, bool]:
        """The statement that multiplies, and whether its rows were scaled."""
        access, sizes = product.dot.weights, f"{weights_type(product)}, {product.dot.k}"
        weights = f"p{access.buffer}, (index){start}, {access.stride}"
        if not self._tensor_cores:
            x = self._plane(product, "f32")
            return f"tile.multiply_exactly<{sizes}>({sums}, {x}, {weights});", False
        type, passes, route, stages, _, pace, nbytes = pipeline_of(product, shape, self._card)
        self._shared_bytes = max(self._shared_bytes, nbytes)
        if self._card.warpgroups:
            self._instructions[_warpgroup_instruction(shape, type)] = None
        cores = "ByWarpgroups" if self._card.warpgroups else "ByWarps"
        pipeline = (
            f"Pipeline<Own, {cores}<Own, {str(type == 'bf16').lower()}>, "
            f"{type}, {sizes}, {route}, {passes}, {stages}, {pace}>"
        )
        x = self._plane(product, type if passes == 1 else "split")
        return f"{pipeline}{{tile, {weights}}}.multiply({sums}, {x});", type == "f16"

    def _plane(self, product: Product, encoding: str) -> str:
        return _pointer(encoding, self._planes.start(product.dot, encoding, ENCODINGS[encoding][1]))

    def _prologues(self) -> Code:
        bodies = [(at + 1, body.source) for at, body in enumerate(self.bodies)]
        source = filled("gemm_prologue.cu", prologues=branches("blockIdx.y", bodies))
        headers = [header("encodings.cuh")]
        return program_kernel(
            "gemm_prologue",
            self._program,
            source,
            headers=headers,
            threads=self._threads,
            resident=2 if self._threads > THREADS else 1,
            own=["planes_at"],
        )

    def _prologue(self, which: int) -> RowBody:
        planes = self._planes.of_prologue(which)
        prologue, largest = with_magnitudes(self._program.prologues[which], planes)
        reach = round_up(prologue.width, STEP)

        def use(writer: CudaWriter) -> str:
            lines = []
            for (result, encoding), start in planes.items():
                plane, (_, nbytes, store) = _pointer(encoding, start), ENCODINGS[encoding]
                scaled = encoding in ("f16", SCALES)
                scale = f"f16_scale({writer.name(largest[result])})" if scaled else "1"
                if encoding == SCALES:
                    lines.append(f"if (live && {writer.first} == 0) {plane}[row] = 1.0f / {scale};")
                else:
                    row = f"{plane} + (int64)row * {reach * nbytes} / sizeof(*{plane})"
                    at = prologue.results[result]
                    statements = writer.padded(at, reach, store.format(row), "{} * scale")
                    lines.append(f"if (live) {{ const float scale = {scale}; {statements} }}")
            return "\n".join(lines)

        targets = [*prologue.results, *largest.values()]
        return row_body(self._program, prologue, reach, targets, use, self._threads)


gemm_kernels = functools.lru_cache(1024)(Gemm)


def _pointer(encoding: str, start: int) -> str:
    """To a matmul's activations in one encoding, or to their scales."""
    return f"(({ENCODINGS[encoding][0]}*)(scratch + planes_at + (int64)rows * {start}))"


def _warpgroup_instruction(shape: Shape, type: str) -> str:
    """Inline assembly needs each of its registers spelled out."""
    columns = shape.columns * max(shape.rows, 64) // 128
    sums = [f"sums[{at // 2 % 2}][{at // 4 * 2 + at % 2}]" for at in range(columns // 2)]
    return filled(
        "warpgroup.cu",
        columns=columns,
        type=type,
        bfloat=type == "bf16",
        sums=", ".join(f"%{at}" for at in range(len(sums))),
        a=f"%{len(sums)}",
        b=f"%{len(sums) + 1}",
        operands=", ".join(f'"+f"({x})' for x in sums),
    )
