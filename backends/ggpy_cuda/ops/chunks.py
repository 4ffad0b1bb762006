"""The three kernels of a chunked recurrence, which `ggpy.codegen.gpu.recurrence` describes."""

import functools

from ggpy import Span
from ggpy.codegen.gpu.conditions import MAX_CHUNKED_HEAD
from ggpy.codegen.gpu.launch import per_gpu
from ggpy.codegen.gpu.recurrence import LANES, VEC, RecurrenceParts, token_group
from ggpy.codegen.ir.lower import lower
from ggpy.codegen.ir.program import PERIOD, ROWS, Program
from ggpy.rounding import ceil_div, round_up
from ggpy_cuda.kernels.source import CudaWriter, header, program_kernel, program_launch, render
from ggpy_cuda.runtime.launch import Code, Gpu, Launch

CHUNK = 16
BLOCK = CHUNK * CHUNK
VALUE_WARPS = 2
MAX_STAGES = 4
THRESHOLDS = {"tokens": [CHUNK, CHUNK * MAX_STAGES], "size": [VEC * LANES, MAX_CHUNKED_HEAD]}


def recurrent_seconds(span: Span) -> float:
    """An estimate for an H100: the longer of one head's serial time and all the heads' work."""
    sequences, tokens, heads, size = span.node.shape
    per_token = 1.5e-7 + 8.4e-11 * size * size
    return 3e-6 + tokens * per_token * max(sequences * heads / 200, 1)


def chunked_seconds(span: Span) -> float:
    sequences, tokens, heads, size = span.node.shape
    rows = sequences * heads * max(size, VEC * LANES)  # a smaller head is padded
    return 9e-6 + ceil_div(tokens, CHUNK) * (max(1e-6, 2.4e-10 * rows) + 1.7e-10 * rows)


@per_gpu
def chunked_launches(span: Span, gpu: Gpu) -> list[Launch]:
    lowered = lower(span)
    heads = lowered.sizes[ROWS] // lowered.sizes[PERIOD]
    records = heads * ceil_div(lowered.sizes[PERIOD], CHUNK)
    kernels = _kernels(lowered.program, span.options.precision == "fast", gpu)
    scratch = 4 * records * kernels.record_floats
    blocks_per_head = kernels.padded // (VALUE_WARPS * CHUNK)
    return [
        program_launch(kernels.before, lowered, records, scratch=scratch),
        program_launch(kernels.state_pass, lowered, heads * blocks_per_head, scratch=scratch),
        program_launch(kernels.after, lowered, records, scratch=scratch),
    ]


class _Kernels:
    def __init__(self, program: Program, fast: bool, gpu: Gpu) -> None:
        self._program = program
        chunked = self._chunked = RecurrenceParts.of(program)
        rule, size = chunked.rule, chunked.part.width
        flags = [rule.delta, rule.key_major, rule.lagged, chunked.rewrites, chunked.one_decay]
        flags.append(fast and gpu.architecture >= 80)
        self._record = f"Record<{size}, {', '.join(str(flag).lower() for flag in flags)}>"
        self._matrices = 3 + rule.delta + chunked.rewrites
        self.padded = round_up(size, VEC * LANES)
        self.record_floats = self.padded * (self._matrices * CHUNK + 1) + 2 * BLOCK
        self.before = self._before()
        self.state_pass = self._state_pass(gpu)
        self.after = self._after()

    def _writer(self) -> CudaWriter:
        return CudaWriter(self._chunked.part, self._program.parameters, token_group(self.padded))

    def _code(self, name: str, template: str, threads: int, floats: int, **slots: object) -> Code:
        source = render(template, record=self._record, heads=self._chunked.rule.heads, **slots)
        headers = list(map(header, ["blocks.cuh", "ring.cuh", "chunks.cuh"]))
        return program_kernel(
            name, self._program, source, headers=headers, threads=threads, shared_bytes=4 * floats
        )

    def _before(self) -> Code:
        writer, chunked = self._writer(), self._chunked
        slots = self._slots(writer, list(chunked.vectors.values()))
        body = ["if (chunk * SIDE >= length) return;", "Chunk<R> own;"]
        body += [*chunked.operands(writer, "own."), "own.prepare(record);"]
        vectors = self._matrices - chunked.one_decay
        floats = CHUNK * (vectors * (self.padded + VEC) + 1) + 2 * BLOCK
        slots["body"] = "\n".join(body)
        return self._code("chunk_before", "chunk_rows.cu", CHUNK * LANES, floats, **slots)

    def _after(self) -> Code:
        writer, stored = self._writer(), self._chunked.part.stored
        slots = self._slots(writer, stored)
        place = f"record + R::VALUES + R::place(Chunk<R>::token(), {writer.start})"
        body = [
            f"float out[{writer.group.count}] = {{}};",
            f"if (real) EACH(c, {writer.group.vectors}) read_vector<4>(out + 4 * c, {place});",
            writer.supply(self._chunked.recur, "out[i]"),
            writer.compute_stores(),
        ]
        slots["body"] = "\n".join(body)
        return self._code("chunk_after", "chunk_rows.cu", CHUNK * LANES, 0, **slots)

    def _slots(self, writer: CudaWriter, targets: list[int]) -> dict[str, str]:
        length = self._chunked.length
        early, ready = writer.early(targets), writer.compute([length])
        return {"early": early, "ready": ready, "length": writer.name(length)}

    def _state_pass(self, gpu: Gpu) -> Code:
        writer, chunked = self._writer(), self._chunked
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
            length=writer.name(chunked.length),
        )
        return code._replace(pdl=False)


_kernels = functools.lru_cache(1024)(_Kernels)
