"""The GEMM, for a matmul program with many rows: a prologue kernel, and then a tiled kernel."""

import functools

from ggpy.codegen.gpu.launch import RowBody
from ggpy.codegen.gpu.matmul import Matmul, matmuls_of
from ggpy.codegen.gpu.scratch import K_TILE, SCALES, ScratchLayout, with_magnitudes
from ggpy.codegen.gpu.templates import branches
from ggpy.codegen.gpu.writer import ThreadGroup
from ggpy.codegen.ir.program import Program, RowProgram
from ggpy.rounding import ceil_div, power_above, round_up
from ggpy_cuda.kernels.source import CudaWriter, header, program_kernel, render, weights_type
from ggpy_cuda.ops.matmul.tiling import DECODE_ROWS, Shape, pipeline_of, staging_floats
from ggpy_cuda.ops.rows import MAX_HELD, VEC, row_body
from ggpy_cuda.runtime.launch import THREADS, Code, Gpu

ENCODINGS = {
    "f32": ("f32", 4, "write_vector<VEC>({} + k, vec)"),
    "f16": ("f16", 2, "write_vector<VEC>({} + k, vec)"),
    "bf16": ("bf16", 2, "write_vector<VEC>({} + k, vec)"),
    "split": ("bf16", 4, "write_split<VEC>({}, k, vec)"),
    SCALES: ("f32", 0, ""),
}
"""The encodings of activations in scratch memory: the type, the bytes of each value, and the
statement that writes a vector of them into a row."""
EPILOGUE_LANES = 8


class Gemm:
    """The two kernels for these tile shapes. Both take `activations_at`, an offset in scratch
    memory. The tiled kernel also takes `row_tiles`, and each part's split-K factor."""

    def __init__(
        self,
        program: Program,
        tensor_cores: bool,
        gpu: Gpu,
        shapes: tuple[Shape, ...],
        grouped: bool,
    ) -> None:
        self._program, self._tensor_cores, self._gpu = program, tensor_cores, gpu
        self._grouped = grouped
        # The prologue gets larger blocks if rows are few, or too long for its registers.
        widest = max(prologue.width for prologue in program.prologues)
        spread = shapes[0].rows <= DECODE_ROWS or widest > THREADS * MAX_HELD
        self._threads = min(max(power_above(widest // VEC), THREADS), 1024) if spread else THREADS
        self._layout = ScratchLayout()
        self._instructions: dict[str, None] = {}
        self.block_floats = max(map(staging_floats, program.parts, shapes))
        self._shared_bytes = max(4 * self.block_floats, 4 * 36 * max(map(sum, shapes)))
        self.tiles = self._tiles(shapes)
        self.bodies = [self._prologue(which) for which in range(len(program.prologues))]
        self.prologue = self._prologues()
        self.row_bytes = self._layout.row_bytes

    def _tiles(self, shapes: tuple[Shape, ...]) -> Code:
        splits = [f"splits{at}" for at in range(len(shapes))]
        lines = ["word block = blockIdx.x;", "pdl_wait();" if self._grouped else ""]
        lines += map(self._part, self._program.parts, shapes, splits)
        headers = ["encodings.cuh", "tile.cuh", *["pipeline.cuh"] * self._tensor_cores]
        code = program_kernel(
            "gemm",
            self._program,
            "\n".join(lines),
            headers=[*map(header, headers), *self._instructions],
            shared_bytes=self._shared_bytes,
            own=["activations_at", "row_tiles", *splits],
        )
        alone = 2 * code.shared_bytes > self._gpu.shared_bytes
        return code._replace(pdl=alone or shapes[0].rows <= DECODE_ROWS)

    def _part(self, part: RowProgram, shape: Shape, splits: str) -> str:
        group = ThreadGroup(EPILOGUE_LANES, 4, shape.columns // (4 * EPILOGUE_LANES), "first")
        offsets, epilogue = (CudaWriter(part, self._program.parameters, group) for _ in range(2))
        matmuls = matmuls_of(self._program, part)
        starts = [part.values[at].args[0] for at in matmuls]
        multiply = [offsets.early(starts)]
        buffers = [self._program.parameters[x.dot.weights.buffer] for x in matmuls.values()]
        if not (offsets.done.issuperset(starts) and all(x.settled for x in buffers)):
            multiply += ["pdl_wait();", offsets.compute(starts)]
        stage_sums, results = [], [epilogue.ready(part.stored)]
        wgmma = self._tensor_cores and self._gpu.wgmma
        for number, (at, matmul) in enumerate(matmuls.items()):
            call, scaled = self._product(matmul, shape, f"sums{at}", offsets.name(starts[number]))
            staged = f"staged + {number} * Own::FLOATS"
            multiply += [f"Own::Sums sums{at} = {{}};", call]
            stage_sums.append(f"tile.stage_sums({staged}, sums{at});")
            scale = f" * {self._activations(matmul, SCALES)}[row]" if scaled else ""
            results += [
                f"float total{at}[{group.count}];",
                f"tile.total(total{at}, {staged}, BLOCK_FLOATS, r);",
                epilogue.supply(at, f"total{at}[i]{scale}"),
            ]
        in_place = "Rows::in_place(row_tile, Own::ROWS, period)"
        return render(
            "gemm.cu",
            rows=shape.rows,
            columns=shape.columns,
            warp_rows=16 if wgmma else shape.rows // 2,
            tall=max(shape.rows, 64) // 16 if wgmma else 2,
            width=part.width,
            splits=splits,
            column_tiles=ceil_div(part.width, shape.columns),
            block_floats=self.block_floats,
            tile_rows="Rows::sorted(row_tile, scratch, rows)" if self._grouped else in_place,
            multiply="\n".join(multiply + stage_sums),
            epilogue="\n".join([*results, epilogue.compute_stores()]),
        )

    def _product(self, matmul: Matmul, shape: Shape, sums: str, start: str) -> tuple[str, bool]:
        """The statement that multiplies, and whether its rows were scaled."""
        access, sizes = matmul.dot.weights, f"{weights_type(matmul)}, {matmul.dot.k}"
        weights = f"p{access.buffer}, (index){start}, {access.stride}"
        if not self._tensor_cores:
            x = self._activations(matmul, "f32")
            return f"tile.multiply_exactly<{sizes}>({sums}, {x}, {weights});", False
        type, passes, route, stages, _, throttle, nbytes = pipeline_of(matmul, shape, self._gpu)
        self._shared_bytes = max(self._shared_bytes, nbytes)
        if self._gpu.wgmma:
            self._instructions[_wgmma_instruction(shape, type)] = None
        cores = "Wgmma" if self._gpu.wgmma else "MmaSync"
        pipeline = (
            f"Pipeline<Own, {cores}<Own, {str(type == 'bf16').lower()}>, "
            f"{type}, {sizes}, {route}, {passes}, {stages}, {throttle}>"
        )
        x = self._activations(matmul, type if passes == 1 else "split")
        return f"{pipeline}{{tile, {weights}}}.multiply({sums}, {x});", type == "f16"

    def _activations(self, matmul: Matmul, encoding: str) -> str:
        return _pointer(encoding, self._layout.start(matmul.dot, encoding, ENCODINGS[encoding][1]))

    def _prologues(self) -> Code:
        bodies = [(at + 1, body.source) for at, body in enumerate(self.bodies)]
        source = render("gemm_prologue.cu", prologues=branches("blockIdx.y", bodies))
        headers = [header("encodings.cuh")]
        return program_kernel(
            "gemm_prologue",
            self._program,
            source,
            headers=headers,
            threads=self._threads,
            blocks_per_sm=2 if self._threads > THREADS else 1,
            own=["activations_at"],
        )

    def _prologue(self, which: int) -> RowBody:
        layout = self._layout.of_prologue(which)
        prologue, largest = with_magnitudes(self._program.prologues[which], layout)
        padded_width = round_up(prologue.width, K_TILE)

        def use(writer: CudaWriter) -> str:
            lines = []
            for (result, encoding), start in layout.items():
                array, (_, nbytes, store) = _pointer(encoding, start), ENCODINGS[encoding]
                scaled = encoding in ("f16", SCALES)
                scale = f"f16_scale({writer.name(largest[result])})" if scaled else "1"
                if encoding == SCALES:
                    lines.append(f"if (live && {writer.first} == 0) {array}[row] = 1.0f / {scale};")
                else:
                    row = f"{array} + (int64)row * {padded_width * nbytes} / sizeof(*{array})"
                    at = prologue.results[result]
                    statements = writer.padded(at, padded_width, store.format(row), "{} * scale")
                    lines.append(f"if (live) {{ const float scale = {scale}; {statements} }}")
            return "\n".join(lines)

        targets = [*prologue.results, *largest.values()]
        return row_body(self._program, prologue, padded_width, targets, use, self._threads)


gemm_kernels = functools.lru_cache(1024)(Gemm)


def _pointer(encoding: str, start: int) -> str:
    """A pointer to a matmul's activations in one encoding, or to their scales."""
    return f"(({ENCODINGS[encoding][0]}*)(scratch + activations_at + (int64)rows * {start}))"


def _wgmma_instruction(shape: Shape, type: str) -> str:
    """Inline assembly needs each of its registers spelled out."""
    columns = shape.columns * max(shape.rows, 64) // 128
    sums = [f"sums[{at // 2 % 2}][{at // 4 * 2 + at % 2}]" for at in range(columns // 2)]
    return render(
        "wgmma.cu",
        columns=columns,
        type=type,
        bfloat=type == "bf16",
        sums=", ".join(f"%{at}" for at in range(len(sums))),
        a=f"%{len(sums)}",
        b=f"%{len(sums) + 1}",
        operands=", ".join(f'"+f"({x})' for x in sums),
    )
