"""The kernels of sorts, scans and triangular solves, which need no span program."""

import functools
import math
import operator

from ggpy import Span, Tensor
from ggpy.codegen.gpu import arguments
from ggpy.codegen.gpu.conditions import WIDEST_STATE
from ggpy.codegen.gpu.ranges import by_range
from ggpy.graph.dims import upper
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
    return [named_launch("cumsum", render("cumsum.cu"), given, math.prod(out.shape[:-1]))]


def sort_launches(span: Span, gpu: Gpu) -> list[Launch]:
    """ARGSORT, or TOP_K as the start of a descending order."""
    rounds = functools.partial(_sort_rounds, span.node)
    return by_range(span.node.inputs[0].shape[-1], SORT_THRESHOLDS["width"], rounds)


def _sort_rounds(node: Tensor, most: int) -> list[Launch]:
    """For rows that are up to `most` wide."""
    rows, width, kept = math.prod(node.shape[:-1]), node.inputs[0].shape[-1], node.shape[-1]
    rounds: list[Launch] = []
    start = end = 0  # of the last round's winners, in scratch memory
    while True:
        last = most <= PART or upper(kept) > PART // 4
        padded = arguments.padded_to_a_power(width, most) if last else PART
        parts, most_parts = (1, 1) if last else (ceil_div(width, PART), ceil_div(most, PART))
        in_shared, winners = upper(padded) <= SHARED_KEYS, upper(rows * kept) * most_parts
        held = end + winners * (not last) if in_shared else upper(rows * padded)
        given = {
            **arguments.sort(node),
            "width": width,
            "padded": padded,
            "parts": parts,
            "from": start,
            "to": end,
            "scratch": Scratch(8 * held),
        }
        source = render("sort.cu", in_shared=in_shared, first_round=not rounds, last_round=last)
        threads = THREADS if upper(padded) <= 2 * THREADS else 1024
        sort = functools.partial(named_launch, "sort", source, headers=[header("sort.cuh")])
        shared = 8 * SHARED_KEYS * in_shared
        rounds.append(sort(given, rows * parts, threads=threads, shared_bytes=shared))
        if last:
            return rounds
        width, most, start, end = parts * kept, most_parts * upper(kept), end, end + winners


def solve_tri_launches(span: Span, gpu: Gpu) -> list[Launch]:
    blocks = ceil_div(span.node.size // span.node.shape[-2], THREADS)
    source = render("solve_tri.cu")
    return [named_launch("solve_tri", source, arguments.solve_tri(span.node), blocks)]


def ssm_scan_launches(span: Span, gpu: Gpu) -> list[Launch]:
    width = operator.index(span.node.operands["state"].shape[-1])
    lanes = min(power_above(ceil_div(width, 4)), 32)
    slots = arguments.sequence_slots(span, READ_INDEX)
    source = render("ssm_scan.cu", width=width, lanes=lanes, **slots)
    given, blocks = arguments.ssm_scan(span, THREADS // lanes)
    return [named_launch("ssm_scan", source, given, blocks, headers=[header("ragged.cuh")])]


def wkv4_launches(span: Span, gpu: Gpu) -> list[Launch]:
    slots = arguments.sequence_slots(span, READ_INDEX)
    source = render("wkv4.cu", empty=f"{EMPTY_MAXIMUM}f", **slots)
    (given, blocks), headers = arguments.wkv4(span, WKV4_THREADS), [header("ragged.cuh")]
    return [named_launch("wkv4", source, given, blocks, threads=WKV4_THREADS, headers=headers)]
