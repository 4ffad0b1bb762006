"""The three kernels of a chunked recurrence, which `ggpy.codegen.gpu.recurrence` describes."""

import functools

from ggpy import Span
from ggpy.codegen.gpu.conditions import MAX_CHUNKED_HEAD
from ggpy.codegen.gpu.recurrence import (
    FEWEST,
    LANES,
    VEC,
    ChunkedKernels,
    RecurrenceParts,
    other_states_seconds,
    token_group,
)
from ggpy.codegen.ir.lower import lower
from ggpy.codegen.ir.program import Program
from ggpy.rounding import ceil_div, round_up
from ggpy_cuda.kernels.source import CudaWriter, header, program_kernel, program_launch, render
from ggpy_cuda.ops.recurrence import recurrent_code
from ggpy_cuda.runtime.launch import Code, Gpu, Launch

CHUNK = 16
BLOCK = CHUNK * CHUNK
VALUE_WARPS = 2
MAX_STAGES = 4
THRESHOLDS = {
    "tokens": [FEWEST, CHUNK, CHUNK * MAX_STAGES],
    "size": [VEC * LANES, MAX_CHUNKED_HEAD],
}


def recurrent_seconds(span: Span) -> float:
    """An estimate for an H100: the longer of one head's serial time and all the heads' work."""
    sequences, tokens, heads, size = span.node.shape
    per_token = 1.5e-7 + 8.4e-11 * size * size
    return (
        3e-6
        + other_states_seconds(span.node)
        + tokens * per_token * max(sequences * heads / 200, 1)
    )


def chunked_seconds(span: Span) -> float:
    sequences, tokens, heads, size = span.node.shape
    rows = sequences * heads * max(size, VEC * LANES)  # a smaller head is padded
    fixed = 9e-6 + other_states_seconds(span.node)
    return fixed + ceil_div(tokens, CHUNK) * (max(1e-6, 2.4e-10 * rows) + 1.7e-10 * rows)


def chunked_launches(span: Span, gpu: Gpu) -> list[Launch]:
    lowered, fast = lower(span), span.options.precision == "fast"
    return _Kernels(lowered.program, fast, gpu).launches(lowered, program_launch)


@functools.lru_cache(1024)
class _Kernels(ChunkedKernels):
    def __init__(self, program: Program, fast: bool, gpu: Gpu) -> None:
        self._program, self._gpu = program, gpu
        chunked = self.parts = RecurrenceParts.of(program)
        rule, size = chunked.rule, chunked.part.width
        flags = [rule.delta, rule.key_major, rule.lagged, chunked.rewrites, chunked.one_decay]
        flags.append(fast and gpu.architecture >= 80)
        self._record = f"Record<{size}, {', '.join(str(flag).lower() for flag in flags)}>"
        self._matrices = 3 + rule.delta + chunked.rewrites
        self.padded = round_up(size, VEC * LANES)
        self.record_floats = self.padded * (self._matrices * CHUNK + 1) + 2 * BLOCK
        self.chunk, self.blocks_per_head = CHUNK, self.padded // (VALUE_WARPS * CHUNK)
        self.codes = self._before(), self._state_pass(gpu), self._after()

    def recurrent(self) -> Code:
        return recurrent_code(self._program, self._gpu, only_short=self.parts.ragged)

    def _writer(self) -> CudaWriter:
        return CudaWriter(self.parts.part, self._program.parameters, token_group(self.padded))

    def _code(self, name: str, template: str, threads: int, floats: int, **slots: object) -> Code:
        slots |= self.parts.slots(self._writer())
        source = render(template, record=self._record, heads=self.parts.rule.heads, **slots)
        headers = list(map(header, ["blocks.cuh", "ring.cuh", "ragged.cuh", "chunks.cuh"]))
        return program_kernel(
            name, self._program, source, headers=headers, threads=threads, shared_bytes=4 * floats
        )

    def _before(self) -> Code:
        writer, chunked = self._writer(), self.parts
        early, ready = writer.early(chunked.vectors.values()), writer.compute([chunked.length])
        body = ["if (chunk * SIDE >= length) return;", "Chunk<R> own;"]
        body += [*chunked.operands(writer, "own."), "own.prepare(record);"]
        vectors = self._matrices - chunked.one_decay
        floats = CHUNK * (vectors * (self.padded + VEC) + 1) + 2 * BLOCK
        return self._rows("chunk_before", floats, body, early=early, ready=ready)

    def _after(self) -> Code:
        writer, chunked = self._writer(), self.parts
        early, ready = writer.early(chunked.part.stored), writer.compute([chunked.length])
        place = f"record + R::VALUES + R::place(Chunk<R>::token(), {writer.start})"
        body = [
            f"float out[{writer.group.count}] = {{}};",
            f"if (real) EACH(c, {writer.group.vectors}) read_vector<4>(out + 4 * c, {place});",
            writer.supply(self.parts.recur, "out[i]"),
            writer.compute_stores(),
        ]
        return self._rows("chunk_after", 0, body, early=early, ready=ready)

    def _rows(self, name: str, floats: int, body: list[str], **slots: object) -> Code:
        offsets = self.parts.rule.offsets
        settled = offsets is None or self._program.parameters[offsets].settled
        slots |= {"offsets_settled": settled, "body": "\n".join(body)}
        return self._code(name, "chunk_rows.cu", CHUNK * LANES, floats, **slots)

    def _state_pass(self, gpu: Gpu) -> Code:
        writer, chunked = self._writer(), self.parts
        stage = self.record_floats - self.padded * CHUNK + VALUE_WARPS * BLOCK
        partials = 2 * VALUE_WARPS * 3 * BLOCK
        stages = min((gpu.shared_bytes // 4 - partials) // stage, MAX_STAGES)
        code = self._code(
            "chunk_pass",
            "chunk_pass.cu",
            64 * VALUE_WARPS,
            stages * stage + partials,
            value_warps=VALUE_WARPS,
            stages=stages,
            copies="TmaRing" if gpu.wgmma else "CpAsyncRing",
            ready=writer.compute([chunked.state, chunked.length]),
            state=f"p{chunked.rule.state} + {writer.name(chunked.state)}",
            most_shares=self.most_shares,
        )
        return code._replace(pdl=False)
