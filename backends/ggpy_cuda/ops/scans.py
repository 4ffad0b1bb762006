"""The kernels of sorts, scans and triangular solves, which need no span program."""

import functools

from ggpy import Span
from ggpy.codegen.gpu import arguments
from ggpy.codegen.gpu.conditions import WIDEST_STATE
from ggpy.graph.ops.recurrence import EMPTY_MAXIMUM
from ggpy.rounding import ceil_div, power_above
from ggpy_cuda.kernels.source import header, named_launch, render
from ggpy_cuda.runtime.launch import THREADS, Gpu, Launch, Scratch

WKV4_THREADS = 64
"""A sequence has few channels, and small blocks spread them over more SMs."""
READ_INDEX = "{}[sequence]"
SHARED_KEYS = 4096
PART = 2048
"""The keys that a block takes of a long row, when only the best few are wanted."""
SORT_THRESHOLDS = {"width": [2 * THREADS, PART, SHARED_KEYS], "k": [PART // 4]}
ROW_THRESHOLDS = {"width": [THREADS]}
SCAN_THRESHOLDS = {"state": [128, WIDEST_STATE]}
WKV4_THRESHOLDS = {"width": [WKV4_THREADS]}


def cumsum_launches(span: Span, gpu: Gpu) -> list[Launch]:
    out, width = span.node, span.node.shape[-1]
    given = {"out": out, "x": out.inputs[0], "width": width}
    return [named_launch("cumsum", render("cumsum.cu"), given, out.size // width)]


def sort_launches(span: Span, gpu: Gpu) -> list[Launch]:
    """ARGSORT, or TOP_K as the start of a descending order."""
    (x,) = span.node.inputs
    rows, width, kept = x.size // x.shape[-1], x.shape[-1], span.node.shape[-1]
    rounds: list[Launch] = []
    start = end = 0  # of the last round's winners, in scratch memory
    while True:
        padded = power_above(width)
        if kept <= PART // 4:
            padded = min(padded, PART)
        parts, in_shared = ceil_div(width, padded), padded <= SHARED_KEYS
        winners = rows * parts * kept if parts > 1 else 0
        given = {
            **arguments.sort(span.node),
            "width": width,
            "padded": padded,
            "parts": parts,
            "from": start,
            "to": end,
            "scratch": Scratch(8 * (end + winners if in_shared else rows * padded)),
        }
        source = render("sort.cu", in_shared=in_shared, first_round=not rounds)
        threads, shared = THREADS if padded <= 2 * THREADS else 1024, 8 * SHARED_KEYS * in_shared
        sort = functools.partial(named_launch, "sort", source, headers=[header("sort.cuh")])
        rounds.append(sort(given, rows * parts, threads=threads, shared_bytes=shared))
        if parts == 1:
            return rounds
        width, start, end = parts * kept, end, end + winners


def solve_tri_launches(span: Span, gpu: Gpu) -> list[Launch]:
    blocks = ceil_div(span.node.size // span.node.shape[-2], THREADS)
    source = render("solve_tri.cu")
    return [named_launch("solve_tri", source, arguments.solve_tri(span.node), blocks)]


def ssm_scan_launches(span: Span, gpu: Gpu) -> list[Launch]:
    out, state = span.outputs
    width, groups = state.shape[-1], out.size // out.shape[1]
    lanes = min(power_above(ceil_div(width, 4)), 32)
    slots = arguments.slot_and_length(span, READ_INDEX)
    source = render("ssm_scan.cu", width=width, lanes=lanes, **slots)
    blocks = ceil_div(groups * lanes, THREADS)
    return [named_launch("ssm_scan", source, arguments.ssm_scan(span), blocks)]


def wkv4_launches(span: Span, gpu: Gpu) -> list[Launch]:
    sequences, _, width = span.node.shape
    slots = arguments.slot_and_length(span, READ_INDEX)
    source = render("wkv4.cu", empty=f"{EMPTY_MAXIMUM}f", **slots)
    blocks = ceil_div(sequences * width, WKV4_THREADS)
    return [named_launch("wkv4", source, arguments.wkv4(span), blocks, threads=WKV4_THREADS)]
