"""The kernel of a recurrence program."""

import functools

from ggpy import Span
from ggpy.codegen.lower import lower
from ggpy.codegen.products import FLOAT_PIECE, Product
from ggpy.codegen.program import PERIOD, ROWS, Program
from ggpy.codegen.writer import Team
from ggpy.rounding import ceil_div, round_up
from ggpy_cuda.launch import Code, Launches
from ggpy_cuda.matvec import matvec_type
from ggpy_cuda.source import CudaWriter, filled, program_kernel, program_launch

LANES = 4
"""Threads for each row of the state, and of a matmul's weights."""
MOST_TOKENS = 8
VECTORS = 7
HELD_BYTES = 512
"""The weights of its matmuls that a thread keeps in registers."""


def recurrence_launches(span: Span) -> Launches:
    lowered = lower(span)
    tokens = lowered.sizes[PERIOD]
    code = _generated(lowered.program, single_token=tokens == 1)
    return lambda card: [program_launch(code, lowered, lowered.sizes[ROWS] // tokens)]


@functools.lru_cache(1024)
def _generated(program: Program, single_token: bool) -> Code:
    (part,) = program.parts
    (recur,) = part.find("recur")
    rule, (state, length, *vectors) = part.values[recur].data, part.values[recur].args
    padded = round_up(part.width, 16)
    threads = padded * LANES
    tile = 1 if single_token else min(threads // 32, MOST_TOKENS)
    team = Team(32, 1, ceil_div(padded, 32), "lane")
    head = CudaWriter(part, program.parameters, team, "h")
    token = head if single_token else CudaWriter(part, program.parameters, team)

    dots = {at: part.values[at] for at in part.find("dot")}
    places = [arg for value in dots.values() for arg in value.args]
    early, multiply = [head.early(places)], []
    ready: list[str] = []
    for number, (at, value) in enumerate(dots.items()):
        dot, (start, vector) = value.data, value.args
        product = Product(program, dot)
        share = product.row_bytes / sum(Product(program, v.data).row_bytes for v in dots.values())
        early.append(
            f"{matvec_type(product, part.width, LANES, 1, HELD_BYTES * share, False)} m{at};"
        )
        buffer = dot.weights.buffer
        ahead = start in head.done and program.parameters[buffer].constant
        fetch = f"m{at}.start(p{buffer}, {head.name(start)}, {dot.weights.stride}, 0);"
        (early if ahead else ready).append(fetch)
        aligned = str(dot.vector.alignment % 4 == dot.depth % FLOAT_PIECE == 0).lower()
        activations = f"p{dot.vector.buffer} + {head.name(vector)}"
        multiply.append(
            f"m{at}.multiply_global<{aligned}>(partials + {number * padded}, {activations});"
        )
    if single_token:
        early.append(head.early(part.stored + vectors))
    ready.insert(0, head.compute([state, length, *places]))

    before = [token.ready(part.stored + vectors), *multiply, "__syncthreads();" if dots else ""]
    for number, at in enumerate(dots):
        before.append(token.supply(at, f"partials[{number * padded} + {token.safe_column}]"))
    shares = (token.padded(at, padded, f"own[{number}] + k") for number, at in enumerate(vectors))
    before.append(token.compute(vectors, lambda: "if (live) {\n" + "\n".join(shares) + "\n}"))
    out = f"done + warp < length ? own[Rule::OUT][{token.safe_column}] : 0.0f"
    after = [token.supply(recur, out), token.compute(part.stored, token.stores)]
    source = filled(
        "recurrence.cu",
        size=part.width,
        delta=rule.delta,
        key_major=rule.key_major,
        lagged=rule.lagged,
        heads=rule.heads,
        tile=tile,
        tokens=1 if single_token else "period",
        state=f"p{rule.state} + {head.name(state)}",
        length=head.name(length),
        early="\n".join(early),
        ready="\n".join(ready),
        before="\n".join(before),
        after="\n".join(after),
    )
    name, shared = (
        "recur_once" if single_token else "recur",
        4 * padded * (tile * VECTORS + len(dots)),
    )
    headers = ["matvec.cuh", "recurrence.cuh"]
    code = program_kernel(
        name, program, source, headers=headers, threads=threads, shared_bytes=shared
    )
    return code._replace(starts_early=single_token)
