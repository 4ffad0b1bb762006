"""The cases that `perf` times: the sizes of a model of a few billion weights."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import ggpy as gg
from ggpy.graph import dtypes
from ggpy_patterns import matmul_program, recurrence_program, row_program
from ggpy_tools.conformance import values
from ggpy_tools.conformance.case import Case, call, graph
from ggpy_tools.conformance.cases import paged, programs, recurrence
from ggpy_tools.conformance.operands import Data, indices, weights

WIDTH = 4096
TOKENS = [1, 512]


def elements(case: Case) -> int:
    return sum(x.size for x in case.operands.values())


def is_flat(case: Case) -> bool:
    return all(len(x.shape) == 2 for x in case.operands.values())


def enlarged(case: Case) -> Iterator[Case]:
    """An elementwise op's or a template's case, with the rows of a token and of a prompt."""
    rank = max(len(x.shape) for x in case.operands.values())
    for count in TOKENS:
        operands = {}
        for name, x in case.operands.items():
            shape = (count, *x.shape[1:]) if len(x.shape) == rank > 1 else x.shape
            if rank == 2 and shape:
                shape = (*shape[:-1], WIDTH)
            operands[name] = replace(x, shape=shape)
        yield replace(case, arguments={**case.arguments, **operands})


def cases() -> Iterator[Case]:
    for dtype, count in product([x for x in dtypes.BLOCKS if x != "i32"], [1, 8, 512]):
        yield call(gg.mul_mat, w=weights((WIDTH, WIDTH), dtype), x=Data((count, WIDTH)))
    for count in TOKENS:
        yield from _for_tokens(count)
    for (count, keys), dtype in product([(1, 512), (1, 8192), (512, 512)], ["f16", "f32"]):
        q, cache = Data((1, 32, count, 128)), Data((1, 8, keys, 128), dtype)
        yield call(gg.flash_attn_ext, q=q, k=cache, v=cache)
        sizes = {"kv_heads": 8, "group": 4, "size": 128, "pool": keys // 16}
        case = paged.paged(False, dtype, sequences=1, tokens=count, keys=keys, **sizes)
        yield case.changed(
            pages=indices((1, keys // 16), values.distinct(keys // 16)),
            positions=indices((1, count), values.between(keys - count, keys)),
        )


def _for_tokens(count: int) -> Iterator[Case]:
    x, gain = Data((count, WIDTH)), weights((WIDTH,))
    for norm in (gg.norm, gg.rms_norm, gg.l2_norm):
        yield call(norm, x=x, eps=1e-6)
    yield call(gg.soft_max, x=x)
    yield call(gg.sum_rows, x=x)
    yield call(gg.cast, x=x, dtype="f16")
    yield call(gg.cont, x=replace(x, view="transposed"))
    yield call(gg.concat, a=x, b=x)
    ids = indices((count,), values.distinct(1024))
    yield call(gg.rope, x=Data((count, 32, 128)), positions=ids)
    yield call(gg.set_rows, table=Data((1024, WIDTH), "f16", role="state"), rows=x, ids=ids)
    yield graph(row_program, programs.residual_and_norm, x=x, y=x, gain=gain)
    for dtype in ("f16", "q4_0"):
        w = weights((WIDTH, WIDTH), dtype)
        yield call(gg.get_rows, table=w, ids=ids)
        yield graph(matmul_program, programs.gated_pair, x=x, gain=gain, gate=w, up=w)
    experts, chosen = weights((32, 768, 2048), "q4_0"), indices((count, 4), values.distinct(32))
    yield call(gg.mul_mat_id, experts=experts, x=Data((count, 1, 2048)), ids=chosen)
    for op in recurrence.VECTORS:
        yield recurrence.recurrence(op, (1, count, 64, 64))
    heads, state = Data((1, count, 64, 64)), Data((1, 64, 64, 64), role="state")
    vectors = dict.fromkeys(["r", "k", "v", "decay"], heads)
    yield graph(
        recurrence_program, programs.time_mix, **vectors, gain=weights((64, 64)), state=state
    )
