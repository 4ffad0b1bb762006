"""The GEMM, for a matmul program with many rows: a prologue kernel, and then a tiled kernel."""

import functools
from collections.abc import Iterator, Mapping

from ggpy.codegen.gpu.matmul import matmuls_of
from ggpy.codegen.gpu.scratch import SCALES
from ggpy.codegen.gpu.writer import ThreadGroup
from ggpy.codegen.ir.program import Program, RowProgram
from ggpy.quant.decoders import FORMATS
from ggpy.rounding import ceil_div
from ggpy_cuda.kernels.source import CudaWriter, header, program_kernel, render, weights_type
from ggpy_cuda.kernels.wgmma import wgmma_instruction
from ggpy_cuda.ops.matmul import mainloop
from ggpy_cuda.ops.matmul.activations import Activations
from ggpy_cuda.ops.matmul.tiles import Tiles, staging_floats
from ggpy_cuda.runtime.launch import Code, Gpu

TENSOR_CORE_HEADERS = ["pipeline.cuh", "mainloop.cuh", "weight_streams.cuh"]


class Gemm:
    """The two kernels for these tiles. Both take `activations_at`, an offset in scratch memory.
    The tiled kernel also takes `row_tiles`, `split_tiles`, and each part's split-K factor."""

    def __init__(self, program: Program, gpu: Gpu, tiles: Tiles, grouped: bool) -> None:
        self._program, self._gpu, self._tiles, self._grouped = program, gpu, tiles, grouped
        self._activations = Activations(program, grouped)
        own = TENSOR_CORE_HEADERS if tiles.tensor_cores else ["f32_product.cuh"]
        self._headers = dict.fromkeys(map(header, ["encodings.cuh", "tile.cuh", *own]))
        self.block_floats = max(
            staging_floats(part, tiles.rows, columns)
            for part, columns in zip(program.parts, tiles.columns)
        )
        self._shared_bytes = max(4 * self.block_floats, tiles.least_shared_bytes(gpu))
        self.tiles = self._tiled_kernel()
        self.prologue, self.bodies = self._activations.kernel()
        self.row_bytes = self._activations.layout.row_bytes

    def _tiled_kernel(self) -> Code:
        splits = [f"splits{at}" for at in range(len(self._program.parts))]
        lines = ["word block = blockIdx.x, slot = 0;", "pdl_wait();" if self._grouped else ""]
        lines += map(self._part, self._program.parts, self._tiles.columns, splits)
        code = program_kernel(
            "gemm",
            self._program,
            "\n".join(lines),
            headers=list(self._headers),
            threads=self._tiles.threads,
            shared_bytes=self._shared_bytes,
            blocks_per_sm=self._tiles.blocks_per_sm,
            own=["activations_at", "row_tiles", "split_tiles", *splits],
        )
        return code._replace(pdl=self._tiles.tensor_cores)

    def _part(self, part: RowProgram, columns: int, splits: str) -> str:
        rows, lanes = self._tiles.rows, self._tiles.epilogue_lanes(columns)
        group = ThreadGroup(lanes, 4, columns // (4 * lanes), "first")
        offsets, epilogue = (CudaWriter(part, self._program.parameters, group) for _ in range(2))
        matmuls = matmuls_of(self._program, part)
        starts = {at: part.values[at].args[0] for at in matmuls}
        multiply = [offsets.early(starts.values())]
        buffers = [self._program.parameters[x.dot.weights.buffer] for x in matmuls.values()]
        if not (offsets.done.issuperset(starts.values()) and all(x.settled for x in buffers)):
            multiply += ["pdl_wait();", offsets.compute(list(starts.values()))]
        weights = {
            at: f"p{x.dot.weights.buffer}, (index){offsets.name(starts[at])}"
            for at, x in matmuls.items()
        }
        products = self._on_tensor_cores if self._tiles.tensor_cores else self._in_f32
        multiply += products(part, columns, weights)
        results = [epilogue.ready(part.stored)]
        for number, (at, matmul) in enumerate(matmuls.items()):
            staged = f"staged + {number} * Own::FLOATS"
            multiply += [f"{x}.stage_sums(tile, {staged});" for x in self._names(at, columns)]
            scaled = self._tiles.tensor_cores and mainloop.stream_of(matmul.dtype).type == "f16"
            scale = f" * {self._activations.pointer(matmul.dot, SCALES)}[row]" if scaled else ""
            results += [
                f"float total{at}[{group.count}];",
                f"tile.total(total{at}, {staged}, BLOCK_FLOATS, r);",
                epilogue.supply(at, f"total{at}[i]{scale}"),
            ]
        in_place = "Rows::in_place(row_tile, Own::ROWS, period)"
        return render(
            "gemm.cu",
            rows=rows,
            columns=columns,
            width=part.width,
            lanes=lanes,
            splits=splits,
            column_tiles=ceil_div(part.width, columns),
            block_floats=self.block_floats,
            tile_rows="Rows::sorted(row_tile, scratch, rows)" if self._grouped else in_place,
            multiply="\n".join(multiply),
            epilogue="\n".join([*results, epilogue.compute_stores()]),
        )

    def _names(self, at: int, columns: int) -> list[str]:
        """The products of one matmul: one for each band of columns that the warps cover."""
        bands = columns // self._tiles.band if self._tiles.tensor_cores else 1
        return [f"product{at}_{band}" for band in range(bands)]

    def _in_f32(self, part: RowProgram, columns: int, weights: Mapping[int, str]) -> Iterator[str]:
        self._shared_bytes = max(self._shared_bytes, 4 * 36 * (self._tiles.rows + columns))
        for at, matmul in matmuls_of(self._program, part).items():
            (name,) = self._names(at, columns)
            type = f"F32Product<Own, {weights_type(matmul)}, {matmul.dot.k}>"
            yield f"{type} {name}{{{weights[at]}, {matmul.dot.weights.stride}}};"
            yield f"{name}.multiply(tile, {self._activations.pointer(matmul.dot, 'f32')});"

    def _on_tensor_cores(
        self, part: RowProgram, columns: int, weights: Mapping[int, str]
    ) -> Iterator[str]:
        tiles, tma = self._tiles, self._gpu.wgmma
        wgmma = tiles.use_wgmma(self._gpu)
        for loop in mainloop.loops_of(self._program, part):
            matmuls, products = list(loop.values()), []
            stream = mainloop.stream_of(matmuls[0].dtype)
            for at, matmul in loop.items():
                type = mainloop.stream_type(matmul, part.width, tiles.spare(part, columns))
                for band, name in enumerate(self._names(at, columns)):
                    yield f"Product<Own, {type}, {band}> {name}(tile, {weights[at]});"
                    products.append(name)
                if matmul.dtype in FORMATS:
                    self._headers[mainloop.staged_format(matmul.dtype)] = None
            if wgmma:
                self._headers[wgmma_instruction(tiles.rows, stream.type)] = None
            rings = mainloop.rings_of(matmuls, tiles, columns, self._gpu)
            self._shared_bytes = max(self._shared_bytes, rings.shared_bytes)
            cores = f"{'Wgmma' if wgmma else 'MmaSync'}<{tiles.rows}>"
            sizes = f"{tiles.rows}, {rings.slices}, {rings.slice_stages}"
            ring = f"ActivationRing<{sizes}, {str(tma).lower()}>"
            x = self._activations.pointer(matmuls[0].dot, stream.encoding)
            yield (
                f"mainloop<{cores}, {ring}, {rings.weight_stages}, {rings.throttle}>"
                f"(tile, {x}, rows, {', '.join(products)});"
            )


gemm_kernels = functools.lru_cache(1024)(Gemm)
