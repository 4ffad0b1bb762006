"""The kernel of a recurrence program."""

import functools

from ggpy import Span
from ggpy.codegen.gpu.products import Product
from ggpy.codegen.gpu.writer import Team
from ggpy.codegen.ir.lower import lower
from ggpy.codegen.ir.program import PERIOD, ROWS, Program
from ggpy.rounding import ceil_div, round_up
from ggpy_cuda.launch import Card, Code, Launches
from ggpy_cuda.source import CudaWriter, filled, header, program_kernel, program_launch
from ggpy_cuda.streams import Streams, start_streams, streamed

LANES = 4
"""Threads for each row of the state, and of a matmul's weights."""
MOST_TOKENS = 8
VECTORS = 7
HELD_STATE_BYTES = 16 << 10
"""A larger state waits in shared memory, as the kernel must fit beside the one before it."""
SPARE_BYTES = 160
"""A small block has registers to spare, for the weights that its shared memory has no room for."""


def recurrence_launches(span: Span) -> Launches:
    lowered = lower(span)
    tokens = lowered.sizes[PERIOD]
    heads = lowered.sizes[ROWS] // tokens
    return lambda card: [
        program_launch(_generated(lowered.program, tokens == 1, card), lowered, heads)
    ]


@functools.lru_cache(1024)
def _generated(program: Program, single_token: bool, card: Card) -> Code:
    (part,) = program.parts
    (recur,) = part.find("recur")
    rule, (state, length, *vectors) = part.values[recur].data, part.values[recur].args
    padded = round_up(part.width, 16)
    threads = padded * LANES
    tile = 1 if single_token else min(threads // 32, MOST_TOKENS)
    # One token's row programs are spread thin, which takes fewer registers and less time.
    lanes = padded if single_token and padded in (64, 128, 256) else 32
    team = Team(lanes, 1, ceil_div(padded, lanes), "lane")
    head = CudaWriter(part, program.parameters, team, "h")
    token = head if single_token else CudaWriter(part, program.parameters, team)

    # Its few blocks cannot crowd the memory, so they fetch all their weights at once.
    spare = SPARE_BYTES if single_token and threads <= 256 else 0
    streams = Streams(card, threads, part.width, part.width, spare_bytes=spare)
    room = streams.reserve("Rule::Token", 4 * padded * tile * VECTORS)
    state_bytes, in_runs = 4 * padded * padded, padded == part.width and not rule.key_major
    fits = HELD_STATE_BYTES < state_bytes < card.shared_bytes // 2 and card.architecture >= 80
    staged = single_token and in_runs and fits
    state_room = streams.reserve("word", state_bytes * staged)

    products = streamed(program, part)
    places = [part.values[at].args[1] for at in products]
    early = [head.early([state, length, *places, *(part.stored + vectors if single_token else ())])]
    ahead = state in head.done and program.parameters[rule.state].settled
    started, late = start_streams(head, products, "0")
    ready = [head.compute([state, length, *places]), late]
    early.append(started)
    memory = f"p{rule.state} + {head.name(state)}"
    load = f"head.stage({state_room}, {memory});" if staged else f"head.load({memory});"
    (early if ahead else ready).append(load)

    before = [token.ready(part.stored + vectors)]
    before += _small_matmuls(head, products, streams) if products else []
    shares = (
        token.padded(at, padded, f"write_run<RUN>(own[{number}] + k, run)")
        for number, at in enumerate(vectors)
    )
    before.append(token.compute(vectors, lambda: "if (live) {\n" + "\n".join(shares) + "\n}"))
    out = f"done + team < length ? own[Rule::OUT][{token.safe_column}] : 0.0f"
    after = [token.supply(recur, out), token.compute(part.stored, token.stores)]
    source = filled(
        "recurrence.cu",
        size=part.width,
        delta=rule.delta,
        key_major=rule.key_major,
        lagged=rule.lagged,
        heads=rule.heads,
        tile=tile,
        lanes=lanes,
        room=room,
        products=streams.declare(products, dict.fromkeys(products, (LANES, "float"))),
        tokens=1 if single_token else "period",
        state=memory,
        collect=f"head.collect({state_room});" if staged else "",
        length=head.name(length),
        early="\n".join(early),
        ready="\n".join(ready),
        before="\n".join(before),
        after="\n".join(after),
    )
    code = program_kernel(
        "recur_once" if single_token else "recur",
        program,
        source,
        headers=[header("matvec.cuh"), header("recurrence.cuh")],
        threads=threads,
        shared_bytes=streams.shared_bytes,
        resident=(512 if streams.holds else 1024) // threads if lanes > 32 else 1,
    )
    return code._replace(starts_early=single_token, takes_half=single_token)


def _small_matmuls(writer: CudaWriter, products: dict[int, Product], streams: Streams) -> list[str]:
    loads, shares, multiplies = [], [], []
    for at, product in products.items():
        assert product.dot.vector
        depth, place = product.dot.k, writer.name(writer.program.values[at].args[1])
        room = streams.activations("float", depth)
        loads.append(f"const Row<{depth}> x{at}(p{product.dot.vector.buffer} + {place});")
        shares.append(f"x{at}.share({room});")
        multiplies.append(f"m{at}.multiply({room});")
    results = [writer.supply(at, f"m{at}.result({writer.safe_column})") for at in products]
    return [*loads, *shares, "__syncthreads();", *multiplies, "__syncthreads();", *results]
