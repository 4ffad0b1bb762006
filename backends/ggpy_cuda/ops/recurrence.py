"""The kernel of a recurrence program."""

import functools

from ggpy import Span
from ggpy.codegen.gpu.conditions import MAX_RECURRENT_HEAD
from ggpy.codegen.gpu.matmul import Matmul
from ggpy.codegen.gpu.recurrence import RecurrenceParts
from ggpy.codegen.gpu.writer import ThreadGroup
from ggpy.codegen.ir.lower import lower
from ggpy.codegen.ir.program import PERIOD, Program
from ggpy.codegen.ir.recurrence import count_sequences
from ggpy.rounding import ceil_div, round_up
from ggpy_cuda.kernels.source import CudaWriter, header, program_kernel, program_launch, render
from ggpy_cuda.ops.matmul.block_matvecs import BlockMatvecs, matvec_matmuls, prefetch_weights
from ggpy_cuda.runtime.launch import Code, Gpu, Launch

LANES = 4
"""Threads for each row of the state, and of a matmul's weights."""
MAX_TOKENS = 8
VECTORS = 7
HELD_STATE_BYTES = 16 << 10
"""A larger state is prefetched to shared memory, so the kernel fits beside the previous one."""
SPARE_BYTES = 160
"""A small block has spare registers, for the weights that do not fit its shared memory."""
THRESHOLDS = {"tokens": [MAX_TOKENS], "size": [16, 64, MAX_RECURRENT_HEAD]}


def recurrence_launches(span: Span, gpu: Gpu) -> list[Launch]:
    lowered = lower(span)
    parts = RecurrenceParts.of(lowered.program)
    code = recurrent_code(lowered.program, gpu, lowered.sizes[PERIOD] == 1 and not parts.ragged)
    heads = count_sequences(parts.rule, lowered.sizes) * parts.rule.heads
    return [program_launch(code, lowered, heads)]


@functools.lru_cache(1024)
def recurrent_code(
    program: Program, gpu: Gpu, single_token: bool = False, only_short: bool = False
) -> Code:
    """With `only_short`, it leaves a ragged batch's long sequences to the chunked form."""
    part, recur, rule, state, length, named = parts = RecurrenceParts.of(program)
    vectors = list(named.values())
    padded = round_up(part.width, 16)
    threads = padded * LANES
    one_at_a_time = single_token or only_short  # most short sequences have one token
    tile = 1 if one_at_a_time else min(threads // 32, MAX_TOKENS)
    # One token's row programs use more lanes, which takes fewer registers and less time.
    lanes = padded if one_at_a_time and padded in (64, 128, 256) else 32
    group = ThreadGroup(lanes, 1, ceil_div(padded, lanes), "lane")
    head = CudaWriter(part, program.parameters, group, "h")
    token = head if single_token else CudaWriter(part, program.parameters, group)

    # Its few blocks cannot saturate memory, so their weight prefetch is not throttled.
    spare = SPARE_BYTES if single_token and threads <= 256 else 0
    matvecs = BlockMatvecs(gpu, threads, part.width, part.width, spare_bytes=spare)
    space = matvecs.reserve("Rule::Token", 4 * padded * tile * VECTORS)
    state_bytes, vectorised = 4 * padded * padded, padded == part.width and not rule.key_major
    fits = HELD_STATE_BYTES < state_bytes < gpu.shared_bytes // 2 and gpu.architecture >= 80
    staged = single_token and vectorised and fits
    state_room = matvecs.reserve("word", state_bytes * staged)

    matmuls = matvec_matmuls(program, part)
    offsets = [part.values[at].args[1] for at in matmuls]
    token_values = part.stored + vectors if single_token else []
    early = [head.early([state, length, *offsets, *token_values])]
    ahead = state in head.done and program.parameters[rule.state].settled
    started, late, _ = prefetch_weights(head, matmuls, "0")
    ready = [head.compute([state, length, *offsets]), late]
    early.append(started)
    memory = f"p{rule.state} + {head.name(state)}"
    load = f"head.stage({state_room}, {memory});" if staged else f"head.load({memory});"
    (early if ahead else ready).append(load)

    before = [token.ready(part.stored + vectors)]
    before += _small_matmuls(head, matmuls, matvecs) if matmuls else []
    to_shared = (
        token.padded(at, padded, f"write_vector<VEC>(own[{number}] + k, vec)")
        for number, at in enumerate(vectors)
    )
    before.append(token.compute(vectors, lambda: "if (live) {\n" + "\n".join(to_shared) + "\n}"))
    out = f"done + thread_group < length ? own[Rule::OUT][{token.safe_column}] : 0.0f"
    after = [token.supply(recur, out), token.compute_stores()]
    source = render(
        "recurrence.cu",
        size=part.width,
        delta=rule.delta,
        key_major=rule.key_major,
        lagged=rule.lagged,
        heads=rule.heads,
        tile=tile,
        lanes=lanes,
        space=space,
        matmuls=matvecs.declare(matmuls, dict.fromkeys(matmuls, (LANES, "float"))),
        tokens=1 if single_token else "period",
        state=memory,
        staged=staged,
        state_room=state_room,
        only_short=only_short,
        early="\n".join(early),
        ready="\n".join(ready),
        before="\n".join(before),
        after="\n".join(after),
        **parts.slots(head),
    )
    needs_registers = matvecs.holds or (only_short and state_bytes > HELD_STATE_BYTES)
    code = program_kernel(
        "recur_once" if single_token else "recur",
        program,
        source,
        headers=list(map(header, ["matvec.cuh", "ragged.cuh", "recurrence.cuh"])),
        threads=threads,
        shared_bytes=matvecs.shared_bytes,
        blocks_per_sm=(512 if needs_registers else 1024) // threads if lanes > 32 else 1,
    )
    return code._replace(pdl=single_token, half_sm=single_token)


def _small_matmuls(
    writer: CudaWriter, matmuls: dict[int, Matmul], matvecs: BlockMatvecs
) -> list[str]:
    loads, to_shared, multiplies = [], [], []
    for at, matmul in matmuls.items():
        assert matmul.dot.vector
        k, place = matmul.dot.k, writer.name(writer.program.values[at].args[1])
        space = matvecs.activations("float", k)
        loads.append(f"const Row<{k}> x{at}(p{matmul.dot.vector.buffer} + {place});")
        to_shared.append(f"x{at}.share({space});")
        multiplies.append(f"m{at}.multiply({space});")
    results = [writer.supply(at, f"m{at}.result({writer.safe_column})") for at in matmuls]
    return [*loads, *to_shared, "__syncthreads();", *multiplies, "__syncthreads();", *results]
