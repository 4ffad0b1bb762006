"""The kernels of the ops that are no program: sorts, scans and substitution."""

from ggpy import Span
from ggpy.codegen.gpu.arguments import (
    Arguments,
    solve_tri_arguments,
    sort_arguments,
    ssm_scan_arguments,
    wkv4_arguments,
)
from ggpy.codegen.gpu.templates import float_literal
from ggpy.graph.ops.recurrence import EMPTY_MAXIMUM
from ggpy.rounding import ceil_div, power_above, power_below
from ggpy_vulkan.launch import Card, Launch, Launches, Scratch
from ggpy_vulkan.source import Shader, filled

SHARED_KEYS = 2048
KEY_BYTES = 8
WKV4_THREADS = 128
"""A sequence has few channels, and small blocks spread them over more of the device."""


def cumsum_launches(span: Span) -> Launches:
    out, (x,) = span.node, span.node.inputs
    arguments: Arguments = {"out": out, "x": x, "width": x.shape[-1]}

    def launches(card: Card) -> list[Launch]:
        shader = Shader(card)
        shader.take(2 * shader.threads)
        return [shader.launch("cumsum", filled("cumsum.comp"), arguments, x.size // x.shape[-1])]

    return launches


def sort_launches(span: Span) -> Launches:
    (x,) = span.node.inputs
    rows, padded = x.size // x.shape[-1], power_above(x.shape[-1])
    in_shared = padded <= SHARED_KEYS
    scratch = Scratch(0 if in_shared else KEY_BYTES * rows * padded)
    arguments = {**sort_arguments(span.node), "scratch": scratch}

    def launches(card: Card) -> list[Launch]:
        shader = Shader(card, None if in_shared else min(power_below(card.most_threads), 1024))
        shader.take(in_shared * SHARED_KEYS * KEY_BYTES // 4)
        source = filled("sort.comp", in_shared=int(in_shared))
        return [shader.launch("sort", source, arguments, rows)]

    return launches


def solve_tri_launches(span: Span) -> Launches:
    arguments, sides = solve_tri_arguments(span.node), span.node.size // span.node.shape[-2]
    source = filled("solve_tri.comp")
    return lambda card: [
        Shader(card).launch("solve_tri", source, arguments, ceil_div(sides, card.threads))
    ]


def _slot_and_length(span: Span) -> dict[str, str]:
    operands = span.node.operands
    return {
        "slot": "read_i32(slots, sequence)" if "slots" in operands else "sequence",
        "length": "read_i32(lengths, sequence)" if "lengths" in operands else "tokens",
    }


def wkv4_launches(span: Span) -> Launches:
    sequences, _, width = span.node.shape
    source = filled("wkv4.comp", empty=float_literal(EMPTY_MAXIMUM), **_slot_and_length(span))
    blocks = ceil_div(sequences * width, WKV4_THREADS)
    return lambda card: [
        Shader(card, WKV4_THREADS).launch("wkv4", source, wkv4_arguments(span), blocks)
    ]


def ssm_scan_launches(span: Span) -> Launches:
    out, state = span.outputs
    width, teams = state.shape[-1], out.size // out.shape[1]

    def launches(card: Card) -> list[Launch]:
        shader = Shader(card)
        lanes = min(power_above(ceil_div(width, 4)), shader.threads if card.software else 32)
        source = filled(
            "ssm_scan.comp",
            width=width,
            lanes=lanes,
            total=shader.fold("sum", "sum", lanes),
            **_slot_and_length(span),
        )
        blocks = ceil_div(teams * lanes, shader.threads)
        return [shader.launch("ssm_scan", source, ssm_scan_arguments(span), blocks)]

    return launches
