"""The kernels of the ops that are no program: sorts, scans and substitution."""

import functools

from ggpy import Span
from ggpy.codegen.gpu.arguments import solve_tri_arguments, sort_arguments, ssm_scan_arguments
from ggpy.rounding import ceil_div, power_above
from ggpy_cuda.launch import THREADS, Launches, Scratch
from ggpy_cuda.source import filled, header, named_launch

SHARED_KEYS = 4096
PART = 2048
"""The keys that a block takes of a long row, when only the best few are wanted."""


def cumsum_launches(span: Span) -> Launches:
    out, (x,) = span.node, span.node.inputs
    arguments = {"out": out, "x": x, "width": x.shape[-1]}
    return named_launch("cumsum", filled("cumsum.cu"), arguments, x.size // x.shape[-1])


def sort_launches(span: Span) -> Launches:
    """ARGSORT, or TOP_K as the start of a descending order."""
    (x,) = span.node.inputs
    rows, width, kept = x.size // x.shape[-1], x.shape[-1], span.node.shape[-1]
    rounds: list[Launches] = []
    start = end = 0  # of the last round's winners, in scratch memory
    while True:
        padded = power_above(width)
        if kept <= PART // 4:
            padded = min(padded, PART)
        parts, in_shared = ceil_div(width, padded), padded <= SHARED_KEYS
        winners = rows * parts * kept if parts > 1 else 0
        arguments = {
            **sort_arguments(span.node),
            "width": width,
            "padded": padded,
            "parts": parts,
            "from": start,
            "to": end,
            "scratch": Scratch(8 * (end + winners if in_shared else rows * padded)),
        }
        source = filled("sort.cu", in_shared=in_shared, first_round=not rounds)
        threads, shared = THREADS if padded <= 2 * THREADS else 1024, 8 * SHARED_KEYS * in_shared
        sort = functools.partial(named_launch, "sort", source, headers=[header("sort.cuh")])
        rounds.append(sort(arguments, rows * parts, threads=threads, shared_bytes=shared))
        if parts == 1:
            return lambda card: [launch for each in rounds for launch in each(card)]
        width, start, end = parts * kept, end, end + winners


def solve_tri_launches(span: Span) -> Launches:
    blocks = ceil_div(span.node.size // span.node.shape[-2], THREADS)
    return named_launch("solve_tri", filled("solve_tri.cu"), solve_tri_arguments(span.node), blocks)


def ssm_scan_launches(span: Span) -> Launches:
    (out, state), operands = span.outputs, span.node.operands
    width, teams = state.shape[-1], out.size // out.shape[1]
    lanes = min(power_above(ceil_div(width, 4)), 32)
    source = filled(
        "ssm_scan.cu",
        width=width,
        lanes=lanes,
        slot="slots[sequence]" if "slots" in operands else "sequence",
        length="lengths[sequence]" if "lengths" in operands else "tokens",
    )
    blocks = ceil_div(teams * lanes, THREADS)
    return named_launch("ssm_scan", source, ssm_scan_arguments(span), blocks)
