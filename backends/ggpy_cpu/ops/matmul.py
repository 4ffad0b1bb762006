"""Turns a `matmul_program` span into kernel calls, in two phases.

The first phase runs the prologues, which prepare the activations, and sorts the rows of a
`mul_mat_id` by expert. The second runs each part: the matmuls that share an epilogue.
"""

from ggpy import Span, Tensor, mul_mat_id
from ggpy.codegen.ir.lower import lower
from ggpy.codegen.ir.program import PERIOD, ROWS, Dot, RowProgram
from ggpy.graph.dims import computed, upper
from ggpy.graph.dtypes import QUANTISED
from ggpy.graph.op import Kind
from ggpy.quant.decoders import GROUP, INTEGER_FORMATS
from ggpy.rounding import ceil_div, round_up
from ggpy_cpu.kernels import gemm_amx, gemm_f32, gemm_q8, matmul
from ggpy_cpu.kernels.activations import Q8Layout, quantise
from ggpy_cpu.kernels.matmul import Operand
from ggpy_cpu.kernels.row_program import Slot
from ggpy_cpu.kernels.vector.code import CACHE_LINE
from ggpy_cpu.ops.rows import program_fields, work_of
from ggpy_cpu.runtime.compiler import native, routine_address
from ggpy_cpu.runtime.launch import Call, Fields, Launch, Workspace
from ggpy_cpu.target import Target

SORTED_BLOCKS = 256
"""Rows that are sorted by expert are cut into this many bands or more, for threads to share."""
THRESHOLDS = {
    "rows": [
        gemm_q8.FEW_ROWS,
        matmul.FEW_ROWS,
        gemm_amx.FEW_ROWS,
        gemm_f32.BATCH_ROWS,
        matmul.BLOCK_ROWS,
    ],
    "outputs": [matmul.MATVEC_COLUMNS, matmul.BLOCK_COLUMNS, matmul.BLOCK_RUN, matmul.MATVEC_RUN],
    "k": sorted({gemm_f32.K_BLOCK, gemm_f32.K_RUN, gemm_q8.K_GROUPS * GROUP}),
    "tokens": [SORTED_BLOCKS // 2, SORTED_BLOCKS * matmul.FEW_ROWS // 2],
}
"""Tokens are counted for two experts each."""


def whole_quantised_rows(span: Span) -> str | None:
    for node in span.nodes_of(Kind.MATMUL):
        w = node.inputs[0]
        if w.dtype in QUANTISED and w.size:
            k_size, (*batch, stride, _) = w.base.shape[-1], w.layout.strides
            strides = [each for each, size in zip(batch, w.shape) if size != 1]
            whole = w.shape[-1] == k_size and not any(
                x % k_size for x in (w.layout.offset, *strides)
            )
            if not whole or (w.shape[-2] != 1 and stride != k_size):
                return "its quantised weights are not whole, consecutive rows of their const"
    return None


def launch(span: Span, target: Target) -> Launch:
    return _Calls(span, target).launch()


def _choices(span: Span) -> Tensor | None:
    """The ids by which all the span's matmuls choose their matrices, if they lie in memory."""
    matmuls = span.nodes_of(Kind.MATMUL)
    if any(node.op is not mul_mat_id or not node.inputs[2].whole for node in matmuls):
        return None
    ids, *others = {node.inputs[2].base for node in matmuls}
    return ids if not others and ids in set(span.inputs) else None


def _input_in_memory(span: Span) -> Tensor | None:
    """The f32 rows that all the span's matmuls multiply, if they need no prologue."""
    matmuls = span.nodes_of(Kind.MATMUL)
    x, *others = {node.inputs[1].base for node in matmuls}
    is_dense = all(node.inputs[1].whole and node.op is not mul_mat_id for node in matmuls)
    is_stored = x.dtype == "f32" and x.literal is None and x in set(span.inputs)
    return x if is_dense and is_stored and not others else None


def _height(rows: int, fewest_blocks: int) -> int:
    """The rows of a block. Blocks are even, so that one more row never makes one of its own."""
    blocks = max(ceil_div(rows, matmul.BLOCK_ROWS), fewest_blocks)
    return max(ceil_div(rows, blocks), 1)


def _by_height(height: int, few_rows: int, few: int, many: int) -> int:
    return few if height <= few_rows else many


class _Calls:
    """The kernel calls of one span, and the workspace buffers that pass values between them."""

    def __init__(self, span: Span, target: Target) -> None:
        lowered = lower(span)
        self._program = lowered.program
        self._rows, self._period = lowered.sizes[ROWS], lowered.sizes[PERIOD]
        self._target = target
        self._rounds = span.options.precision == "fast"
        self._ids = _choices(span)
        self._matmul, *_ = span.nodes_of(Kind.MATMUL)
        self._input = _input_in_memory(span)
        has_windows = any(node.op.rereads for node in span.nodes)
        self._banded = self._prologue_for_bands() if has_windows else None
        self._fields = dict(program_fields(lowered, target))
        self._places: dict[Operand, Workspace] = {}
        self._workspace_bytes = 0

    def launch(self) -> Launch:
        first = [] if self._ids is None else [self._sort(self._ids)]
        parts = [self._part(part) for part in self._program.parts]  # these find the operands
        needed = {operand.prologue for operand in self._places}
        prologues = enumerate(self._program.prologues)
        first += [self._prologue(at) for at, x in prologues if at in needed or x.stores]
        return Launch([first, parts] if first else [parts], self._workspace_bytes)

    def _prologue_for_bands(self) -> Slot | None:
        program = self._program
        (prologue, *others), (part, *more) = program.prologues, program.parts
        is_plain = not any(x.dtype in QUANTISED for x in program.parameters)
        if others or more or self._ids is not None or self._input is not None or not is_plain:
            return None
        is_small = part.width <= matmul.BANDED_COLUMNS and prologue.width <= matmul.BANDED_K
        is_simple = len(prologue.results) == 1 and not prologue.stores
        is_tall = upper(self._rows) > matmul.BLOCK_ROWS
        return Slot.of(program, prologue) if is_small and is_simple and is_tall else None

    def _reserve(self, nbytes: int) -> Workspace:
        place = Workspace(self._workspace_bytes)
        self._workspace_bytes += round_up(upper(nbytes), CACHE_LINE)
        return place

    def _sort(self, ids: Tensor) -> Call:
        experts = self._matmul.inputs[0].shape[0]
        self._fields.update(ids=ids, order=self._reserve(4 * ids.size))
        own: Fields = {"period": ids.size, "experts": experts, "places": self._reserve(8 * experts)}
        kernel = native(self._target, matmul.sort_by_expert)
        return Call(kernel, {**self._fields, **own}, 1, 4 * ids.size + experts)

    def _dot_fields(self, at: int, dot: Dot) -> Fields:
        dtype, q8 = self._program.parameters[dot.weights.buffer].dtype, None
        routine = gemm_f32.decoding_gemm if dtype in QUANTISED else gemm_f32.plain_gemm
        if dtype in INTEGER_FORMATS and self._rounds:
            q8 = Q8Layout.of(dtype, self._target)
            routine = gemm_amx.tiled_gemm if q8.bf16 else gemm_q8.integer_gemm
        assert dot.operand
        operand = Operand(*dot.operand, dot.k, q8)
        fields = {
            f"routine{at}": routine_address(self._target, routine, dtype),
            f"pitch{at}": operand.pitch,
        }
        if self._input is not None and not q8:
            return {**fields, f"x{at}": self._input, f"pitch{at}": dot.k}
        if self._banded:
            return fields
        if operand not in self._places:
            spare = gemm_amx.SIDE if q8 and q8.bf16 else 0
            self._places[operand] = self._reserve(4 * (self._rows + spare) * operand.pitch)
        return {**fields, f"x{at}": self._places[operand]}

    def _part(self, part: RowProgram) -> Call:
        slot, fields = Slot.of(self._program, part), dict(self._fields)
        for at, dot in slot.dots.items():
            fields.update(self._dot_fields(at, dot))
        period, blocks = (self._period, 1) if self._ids is None else (self._rows, SORTED_BLOCKS)
        height = computed(_height, period, blocks, low=1, high=matmul.BLOCK_ROWS)
        few_rows = self._few_rows(slot)

        def by_height(few: int, many: int) -> int:
            low, high = sorted((few, many))
            return computed(_by_height, height, few_rows, few, many, low=low, high=high)

        widths = matmul.MATVEC_COLUMNS, matmul.BLOCK_COLUMNS
        across = by_height(*(ceil_div(part.width, columns) for columns in widths))
        down = ceil_div(period, height)
        fields.update(period=period, height=height, down=down)
        fields.update(columns=by_height(*widths), across=across)
        work = self._rows * part.width * sum(dot.k for dot in slot.dots.values())
        kernel = native(self._target, matmul.run_part, slot, self._ids is not None, self._banded)
        return Call(kernel, fields, self._rows // period * down * across, work)

    def _few_rows(self, slot: Slot) -> int:
        """Up to here, items are narrow. They may not be narrower than a register tile."""
        dtypes = {self._program.parameters[dot.weights.buffer].dtype for dot in slot.dots.values()}
        is_wide = self._target.integer_tile.vectors * self._target.lanes > matmul.MATVEC_COLUMNS
        return gemm_q8.FEW_ROWS if is_wide and dtypes & INTEGER_FORMATS else matmul.FEW_ROWS

    def _prologue(self, number: int) -> Call:
        prologue = self._program.prologues[number]
        operands = [operand for operand in self._places if operand.prologue == number]
        places = {f"x{at}": self._places[operand] for at, operand in enumerate(operands)}
        routines = {
            f"quantise{at}": routine_address(self._target, quantise, operand.q8)
            for at, operand in enumerate(operands)
            if operand.q8
        }
        slot = Slot.of(self._program, prologue)
        kernel = native(self._target, matmul.run_prologue, slot, operands)
        fields: Fields = {**self._fields, **places, **routines}
        return Call(kernel, fields, self._rows, work_of(prologue, self._rows))
