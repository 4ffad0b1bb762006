"""The kernels of the ops that are no program: sorts, scans and substitution."""

from ggpy import Span
from ggpy.codegen.arguments import solve_tri_arguments, sort_arguments, ssm_scan_arguments
from ggpy.rounding import ceil_div, power_above
from ggpy_cuda.launch import THREADS, Launches, Scratch
from ggpy_cuda.source import filled, named_launch

SHARED_KEYS = 4096


def cumsum_launches(span: Span) -> Launches:
    out, (x,) = span.node, span.node.inputs
    arguments = {"out": out, "x": x, "width": x.shape[-1]}
    return named_launch("cumsum", filled("cumsum.cu"), arguments, x.size // x.shape[-1])


def sort_launches(span: Span) -> Launches:
    """ARGSORT, or TOP_K as the start of a descending order."""
    (x,) = span.node.inputs
    rows, padded = x.size // x.shape[-1], power_above(x.shape[-1])
    in_shared = padded <= SHARED_KEYS
    scratch = Scratch(0 if in_shared else 8 * rows * padded)
    arguments = {**sort_arguments(span.node), "scratch": scratch}
    source, shared = filled("sort.cu", in_shared=in_shared), 8 * SHARED_KEYS * in_shared
    threads = THREADS if in_shared else 1024
    return named_launch("sort", source, arguments, rows, threads=threads, shared_bytes=shared)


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
