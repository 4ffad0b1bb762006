"""The three kernels of a chunked recurrence, which `ggpy.codegen.gpu.recurrence` describes.

They compute in f32: cooperative matrices take only f16, and a state can exceed its range.
"""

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
from ggpy.rounding import ceil_div, power_below, round_up
from ggpy_vulkan.kernels.source import GlslWriter, Shader, program_launch, render
from ggpy_vulkan.ops.recurrence import recurrent_code
from ggpy_vulkan.runtime.launch import Code, Field, Gpu, Launch

CHUNKS = (16, 8, 4)
"""The chunk lengths to try. The longest that fits in shared memory is used."""
PASS_ROWS = 8
"""The rows of a state that a block takes through the chunks."""
PASS_THREADS = 256
LARGE_PASS_ROWS, LARGE_PASS_THREADS, LARGE_HEAD = 32, 512, 128
"""Each block reads all of a head's records, so large heads get fewer, if those fill the GPU."""
THRESHOLDS = {"tokens": CHUNKS, "size": [PASS_ROWS, VEC * LANES, MAX_CHUNKED_HEAD]}


def recurrent_seconds(span: Span) -> float:
    """An estimate for an H100: the longer of one head's serial time and all the heads' work."""
    sequences, tokens, heads, size = span.node.shape
    per_token = 2e-7 + 8e-11 * size * size
    return (
        4e-6
        + other_states_seconds(span.node)
        + tokens * per_token * max(sequences * heads / 200, 1)
    )


def chunked_seconds(span: Span) -> float:
    sequences, tokens, heads, size = span.node.shape
    rows = sequences * heads * max(size, VEC * LANES)  # a smaller head is padded
    fixed = 16e-6 + other_states_seconds(span.node)
    return fixed + ceil_div(tokens, CHUNKS[0]) * (max(1.5e-6, 6e-12 * rows * size) + 7e-10 * rows)


def chunked_launches(span: Span, gpu: Gpu) -> list[Launch]:
    lowered = lower(span)
    return _Kernels(lowered.program, gpu).launches(lowered, program_launch)


@functools.lru_cache(1024)
class _Kernels(ChunkedKernels):
    def __init__(self, program: Program, gpu: Gpu) -> None:
        self._program, self._gpu = program, gpu
        chunked = self.parts = RecurrenceParts.of(program)
        padded = self._padded = round_up(chunked.part.width, max(VEC * LANES, gpu.subgroup))
        vectors = 2 + chunked.rule.delta + chunked.rewrites - chunked.one_decay
        self._token_floats = vectors * padded + 1
        space = gpu.shared_bytes * 7 // 8 // 4  # the rest is for reductions
        self.chunk = next((x for x in CHUNKS if x * self._token_floats <= space), CHUNKS[-1])
        matrices = 4 + chunked.rewrites
        self.record_floats = padded * (matrices * self.chunk + 1) + 2 * self.chunk**2
        blocks = chunked.rule.heads * ceil_div(chunked.part.width, LARGE_PASS_ROWS)
        room = gpu.max_threads >= LARGE_PASS_THREADS and gpu.shared_bytes >= 32 << 10
        large = (
            padded == LARGE_HEAD and room and 4 * blocks >= 3 * gpu.sm_count and not gpu.software
        )
        self._pass = (LARGE_PASS_ROWS, LARGE_PASS_THREADS) if large else (PASS_ROWS, PASS_THREADS)
        self.blocks_per_head = ceil_div(chunked.part.width, self._pass[0])
        self.codes = self._before(), self._state_pass(), self._after()

    def recurrent(self) -> Code:
        return recurrent_code(self._program, self._gpu, only_short=self.parts.ragged)

    def _writer(self, threads: int, shared_floats: int) -> GlslWriter:
        gpu, chunked = self._gpu, self.parts
        shader = Shader(gpu, round_up(threads, gpu.subgroup))
        shader.take(shared_floats)
        shader.fields.append(Field("scratch", "address"))
        header = render(
            "chunks.comp",
            size=chunked.part.width,
            padded=self._padded,
            chunk=self.chunk,
            rewrites=chunked.rewrites,
            one_decay=chunked.one_decay,
            unrolling="dont_unroll" if gpu.software else "unroll",
            **chunked.rule._asdict(),
        )
        shader.headers += [
            header,
            render("ragged.comp"),
            render("ragged_chunks.comp", fewest=FEWEST),
        ]
        return GlslWriter(shader, self._program, chunked.part, token_group(self._padded))

    def _before(self) -> Code:
        chunked = self.parts
        writer = self._writer(self.chunk * LANES, self.chunk * self._token_floats)
        ready = writer.compute([chunked.length])
        dots = [f"by_{name}.{kind}" for name in "kb"[: 1 + chunked.rewrites] for kind in "xy"]
        sums = "\n".join(f"{x} = {writer.shader.reduce('sum', x, LANES)};" for x in dots)
        body = render("chunk_before.comp", operands="\n".join(chunked.operands(writer)), sums=sums)
        return self._rows("chunk_before", writer, ready, body)

    def _after(self) -> Code:
        chunked, writer = self.parts, self._writer(self.chunk * LANES, 0)
        ready = writer.compute([chunked.length])
        found = f"read_quad_f32(record, VALUES + own_token * PADDED + {writer.start})"
        body = [
            f"vec4 found[VECS]; EACH(c, VECS) found[c] = real ? {found} : vec4(0);",
            writer.supply(chunked.recur, "found[i / 4][i % 4]"),
            writer.compute_stores(),
        ]
        return self._rows("chunk_after", writer, ready, "\n".join(body))

    def _rows(self, name: str, writer: GlslWriter, ready: str, body: str) -> Code:
        source = render("chunk_rows.comp", ready=ready, body=body, **self.parts.slots(writer))
        return writer.shader.finish_program(name, self._program, source)

    def _state_pass(self) -> Code:
        chunked, (rows, threads) = self.parts, self._pass
        most = self._padded if self._gpu.software else min(threads, self._gpu.max_threads)
        groups = min(power_below(max(most // self._padded, 1)), rows // VEC)
        writer = self._writer(groups * self._padded, rows * (self._padded + 2 * self.chunk))
        state = f"p{chunked.rule.state} + address({writer.name(chunked.state)}) * 4"
        source = render(
            "chunk_pass.comp",
            own_rows=rows // groups,
            advance=render("chunk_advance.comp", state=state),
            ready=writer.compute([chunked.state, chunked.length]),
            most_shares=self.most_shares,
            **chunked.slots(writer),
        )
        return writer.shader.finish_program("chunk_pass", self._program, source)
