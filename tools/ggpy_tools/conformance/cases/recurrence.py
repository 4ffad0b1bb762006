"""The cases of the recurrences."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import ggpy as gg
from ggpy.graph.op import AnyOp
from ggpy.graph.ops.recurrence import RULES
from ggpy.schedule.forms import FORMS
from ggpy_tools.conformance import values
from ggpy_tools.conformance.case import Case, call
from ggpy_tools.conformance.operands import Data, indices, weights
from ggpy_tools.conformance.sizes.axis import HIDDEN, Axis
from ggpy_tools.conformance.sizes.family import Family, family
from ggpy_tools.conformance.sizes.inferred import SPARSE
from ggpy_tools.conformance.values import Values

Heads = tuple[int, int, int, int]  # sequences, tokens, heads, size
Vectors = Callable[[Heads, Values], dict[str, Any]]
"""An op's arguments, but for its state, given their shape and the decays."""

SLOW = values.uniform(0.7, 1)
DECAYS = [
    values.uniform(0.999, 1),
    values.uniform(1e-9, 1e-3),
    values.one_of("all_or_none", 1e-30, 1),
]
"""A form that divides by a running product of decays fails on the last two."""

POOL = 5

RAGGED = [
    (1,),
    (0, 0, 1, 0),
    (1, 1, 1),
    (130,),
    (0, 1, 1, 3, 7, 8, 9, 15, 16, 17, 0, 63, 64, 65, 97),
    (200, *[1] * 40),
    (8, 9, 17) * 13,
]
"""The lengths of ragged batches: on both sides of each tile and chunk, a prompt beside single
tokens, and more long sequences than a kernel takes at once."""
RAGGED_AXES = {"sequences": Axis(5, SPARSE, most=1025), "tokens": Axis(35, SPARSE, most=4097)}


def ragged(
    lengths: tuple[int, ...], *cells: int, pooled: bool = True, **state: Any
) -> dict[str, Data]:
    """The offsets of a ragged batch, its state, and its slots."""
    sequences, slots = len(lengths), len(lengths) + 2 * pooled
    given = {"offsets": indices((sequences + 1,), values.offsets_of(lengths))}
    given["state"] = Data((slots, *cells), role="state", **state)
    return given | ({"slots": indices((sequences,), values.distinct(slots))} if pooled else {})


def _wkv7(shape: Heads, decay: Values) -> dict[str, Any]:
    x, a = Data(shape), Data(shape, values=values.UNIT_ROWS)
    b = Data(shape, values=values.normal(0.04))
    return {"r": x, "w": Data(shape, values=decay), "k": x, "v": x, "a": a, "b": b}


def _wkv6(shape: Heads, decay: Values) -> dict[str, Any]:
    x = Data(shape)
    return {"k": x, "v": x, "r": x, "tf": weights(shape[2:]), "td": Data(shape, values=decay)}


def _linear_attention(shape: Heads, decay: Values) -> dict[str, Any]:
    x = Data(shape)
    return {"k": x, "v": x, "q": x, "g": Data(shape, values=decay), "scale": 0.125}


def _delta_net(shape: Heads, decay: Values) -> dict[str, Any]:
    unit, each = Data(shape, values=values.UNIT_ROWS), (*shape[:3], 1)
    g, beta = Data(each, values=values.logarithms(decay)), Data(each, values=values.uniform(0, 1))
    return {"q": unit, "k": unit, "v": Data(shape), "g": g, "beta": beta}


def _scan(shape: Heads, decay: Values) -> dict[str, Any]:
    shared, A = (
        Data((*shape[:2], 1, shape[3])),
        weights((shape[2], 1), values=values.logarithms(decay)),
    )
    return {"x": Data(shape), "dt": Data(shape[:3]), "A": A, "B": shared, "C": shared}


VECTORS: dict[AnyOp, Vectors] = {
    gg.rwkv_wkv6: _wkv6,
    gg.rwkv_wkv7: _wkv7,
    gg.gated_linear_attn: _linear_attention,
    gg.gated_delta_net: _delta_net,
    gg.ssm_scan: _scan,
}


def recurrence(op: AnyOp, shape: Heads, decay: Values = SLOW, /, **changes: Any) -> Case:
    sequences, _, heads, size = shape
    state = Data((POOL if "slots" in changes else sequences, heads, size, size), role="state")
    return call(op, **{**VECTORS[op](shape, decay), "state": state, **changes})


def cases() -> Iterator[Case]:
    for op in VECTORS:
        yield from _in_common(op)
        yield from _in_each_form(op)
        yield from _ragged(op)
    for tokens in (1, 2, 17, 65):
        yield from _delta_nets((2, tokens, 6, 32))
        yield from _scans((2, tokens, 4, 24))
    # Steps whose exponential would overflow in a naive softplus.
    yield recurrence(gg.ssm_scan, (2, 7, 2, 64), dt=Data((2, 7, 2), values=values.LATE_OUTLIERS))
    yield from _averages()


def _average(shape: tuple[int, int, int], /, **changes: Any) -> Case:
    sequences, _, width = shape
    cells = (POOL if "slots" in changes else sequences, 3, width)
    given = {"k": Data(shape), "v": Data(shape), "tf": weights((width,))}
    given["td"] = weights((width,), values=values.logarithms(SLOW))
    given["state"] = Data(cells, values=values.POSITIVE, role="state")
    return call(gg.rwkv_wkv4, **given | changes)


def _averages() -> Iterator[Case]:
    """RWKV_WKV4, with keys whose exponentials overflow and underflow, from an empty state too."""
    for sequences, tokens in product([1, 3], [1, 2, 7, 16, 65]):
        for width in (1, 20, 128, 777):
            yield _average((sequences, tokens, width))
        slots = indices((sequences,), values.distinct(POOL))
        lengths = indices((sequences,), values.below(tokens + 1))
        yield _average((sequences, tokens, 128), slots=slots)
        yield _average((sequences, tokens, 128), slots=slots, lengths=lengths)
    for tokens in (1, 9):
        shape, empty = (2, tokens, 128), Data((2, 3, 128), values=values.ZEROS, role="state")
        for keys in (values.NORMAL, values.normal(80), values.normal(1, -150)):
            yield _average(shape, k=Data(shape, values=keys), state=empty)
        for decay in DECAYS:
            yield _average(shape, td=weights((128,), values=values.logarithms(decay)))
        for view in ("packed", "misaligned", "permuted"):
            yield _average(shape, k=Data(shape, view=view))
        yield _average(shape, v=Data(shape, "f16"))
        yield _average(shape, lengths=indices((2,), values.below(tokens + 1)), state=empty)
        yield _average(shape, state=Data((2, 3, 128), values=values.POSITIVE))
        yield replace(_average(shape), threads=8)
    for at, counts in enumerate(RAGGED):
        width = (128, 20, 777)[at % 3]
        given = ragged(counts, 3, width, pooled=at % 2 == 0, values=values.POSITIVE)
        yield replace(_average((1, sum(counts), width), **given), threads=8)
    yield _average((2, 0, 128))
    yield _average((1, 65, 128)).exact()


def _delta_nets(shape: Heads) -> Iterator[Case]:
    """Fewer key heads in either order, and a gate for each channel."""
    keys = Data((*shape[:2], 2, shape[3]), values=values.UNIT_ROWS)
    for decay, grouped in zip([SLOW, DECAYS[2]], [False, True]):
        gates = Data(shape, values=values.logarithms(decay))
        yield recurrence(gg.gated_delta_net, shape, g=gates)
        yield recurrence(gg.gated_delta_net, shape, q=keys, k=keys, grouped=grouped)
        yield recurrence(gg.gated_delta_net, shape, q=keys, k=keys, g=gates, grouped=grouped)


def _scans(shape: Heads) -> Iterator[Case]:
    """Groups of heads, a state that is not square, a decay for each cell, and ggml's ids."""
    sequences, tokens, heads, size = shape
    shared, cells = Data((sequences, tokens, 2, 16)), (heads, size, 16)
    for width in (1, 16):
        given = {
            "A": weights((heads, width), values=values.logarithms(SLOW)),
            "B": shared,
            "C": shared,
        }
        yield recurrence(gg.ssm_scan, shape, state=Data((2, *cells), role="state"), **given)
        ids = indices((sequences,), values.below(POOL))
        yield recurrence(gg.ssm_scan, shape, state=Data((POOL, *cells)), ids=ids, **given)


def _in_each_form(op: AnyOp) -> Iterator[Case]:
    """The scheduler would pick by cost, and so leave some forms untested on this device."""
    for form, tokens in product(FORMS, [7, 130]):
        shape = (2, tokens, 2, 64)
        slots, lengths = indices((2,), values.distinct(POOL)), values.below(tokens + 1)
        listed = [recurrence(op, shape, decay) for decay in (SLOW, *DECAYS)]
        listed.append(recurrence(op, shape, slots=slots, lengths=indices((2,), lengths)))
        listed.append(listed[0].exact())
        yield from (replace(case, form=form) for case in listed)


def _ragged(op: AnyOp) -> Iterator[Case]:
    def case(lengths: tuple[int, ...], heads: int, size: int, pooled: bool = True) -> Case:
        given = ragged(lengths, heads, size, size, pooled=pooled)
        return recurrence(op, (1, sum(lengths), heads, size), **given)

    for form in ("recurrent", "chunked") if op in RULES else (None,):
        listed = [case(lengths, 2, 64) for lengths in RAGGED]
        listed += [case(RAGGED[4], 3, 20, pooled=False), case(RAGGED[4], 2, 128).exact()]
        listed.append(replace(case(RAGGED[6], 64, 8), threads=8))
        yield from (replace(x, form=form) for x in listed)
    yield replace(case((2, 0, 5), 2, 16), form="decomposed")


def _in_common(op: AnyOp) -> Iterator[Case]:
    case = partial(recurrence, op)
    for sequences, tokens in product([1, 3], [1, 2, 7, 16, 65]):
        for heads, size in [(3, 16), (2, 64), (2, 128)]:
            yield case((sequences, tokens, heads, size))
        shape = (sequences, tokens, 2, 64)
        slots = indices((sequences,), values.distinct(POOL))
        lengths = indices((sequences,), values.below(tokens + 1))
        yield case(shape, state=Data((sequences, 2, 64, 64)))
        yield case(shape, slots=slots)
        yield case(shape, slots=slots, lengths=lengths)
    for tokens, decay in product([1, 130], DECAYS):
        yield case((1, tokens, 2, 64), decay)
    for tokens in (1, 9):
        shape = (2, tokens, 2, 64)
        name, first = next(iter(VECTORS[op](shape, SLOW).items()))
        for view in ("packed", "misaligned", "permuted"):
            yield case(shape, **{name: replace(first, view=view)})
        yield case(shape, **{name: replace(first, dtype="f16")})
        yield case(shape, lengths=indices((2,), values.below(tokens + 1)))
        yield case((2, tokens, 2, 20))
        yield replace(case((1, tokens, 2, 64)), threads=8)
    yield case((2, 0, 2, 64))
    yield case((1, 65, 2, 64)).exact()


def families() -> Iterator[Family]:
    """GPUs compile a kernel for each number and size of heads, and any serves every length."""
    for turn, op in enumerate(VECTORS):
        forms = ["recurrent", "chunked"] if op in RULES else [None]
        for at, (form, pooled) in enumerate(product(forms, [False, True])):
            most = 1025 if form == "chunked" else None  # each head takes 10 KB or more of scratch
            yield family(
                partial(_sized, op, form, pooled),
                turn + 5 * at,
                [{"sequences": 9, "tokens": 300, "size": 64}] if not pooled else [],
                sequences=Axis(2, SPARSE, most=most, models=(300,), lean=1),
                tokens=Axis((5, 1, 35), 3, most=4097 if pooled else None, models=(3000,)),
                heads=Axis(3, SPARSE * (not pooled), most=most),
                size=Axis(8, SPARSE * (not pooled), most=513, always=(64, 128)),
                pool=Axis(3, SPARSE * pooled),
            )
    shared = {"sequences": Axis(2, 0), "tokens": Axis((5, 1, 35), 0), "size": Axis(8, 0)}
    shared |= {"groups": Axis(2, SPARSE, lean=1), "group": Axis(3, SPARSE, lean=2)}
    for turn, op in enumerate(VECTORS):
        yield family(partial(_sized_ragged, op), turn, **RAGGED_AXES)
    yield family(_shared_keys, **shared)
    yield family(_wide_scan, **shared, state=Axis(16, 4))
    for pooled in (False, True):
        yield family(
            partial(_sized_average, pooled),
            pooled,
            sequences=Axis(2, 8, models=(300,)),
            tokens=Axis(5, 4, most=4097 if pooled else None),
            width=Axis(20, 8, models=HIDDEN),
            pool=Axis(3, SPARSE * pooled),
        )
    yield family(_ragged_average, **RAGGED_AXES)


def _in_a_pool(sequences: int, tokens: int, slots: int) -> dict[str, Data]:
    return {
        "slots": indices((sequences,), values.distinct(slots)),
        "lengths": indices((sequences,), values.below(tokens + 1)),
    }


def _sized(
    op: AnyOp,
    form: str | None,
    pooled: bool,
    *,
    sequences: int,
    tokens: int,
    heads: int,
    size: int,
    pool: int,
) -> Case:
    slots = sequences + pool * pooled
    given = _in_a_pool(sequences, tokens, slots) if pooled else {}
    given["state"] = Data((slots, heads, size, size), role="state")
    return replace(recurrence(op, (sequences, tokens, heads, size), **given), form=form)


def _sized_ragged(op: AnyOp, sequences: int, tokens: int) -> Case:
    given = {"offsets": indices((sequences + 1,), values.uneven_offsets(tokens))}
    given["state"] = Data((sequences, 3, 8, 8), role="state")
    case = recurrence(op, (1, tokens, 3, 8), **given)
    return replace(case, form="chunked" if op in RULES else None)


def _shared_keys(sequences: int, tokens: int, size: int, groups: int, group: int) -> Case:
    shape = (sequences, tokens, groups * group, size)
    keys = Data((sequences, tokens, groups, size), values=values.UNIT_ROWS)
    gates = Data(shape, values=values.logarithms(SLOW))
    case = recurrence(gg.gated_delta_net, shape, q=keys, k=keys, g=gates, grouped=group % 2 == 1)
    return replace(case, form="recurrent")


def _wide_scan(sequences: int, tokens: int, size: int, groups: int, group: int, state: int) -> Case:
    heads, shared = groups * group, Data((sequences, tokens, groups, state))
    given = {"A": weights((heads, state), values=values.logarithms(SLOW)), "B": shared, "C": shared}
    given["state"] = Data((sequences, heads, size, state), role="state")
    return recurrence(gg.ssm_scan, (sequences, tokens, heads, size), **given)


def _ragged_average(sequences: int, tokens: int) -> Case:
    offsets = indices((sequences + 1,), values.uneven_offsets(tokens))
    state = Data((sequences, 3, 20), values=values.POSITIVE, role="state")
    return _average((1, tokens, 20), offsets=offsets, state=state)


def _sized_average(pooled: bool, sequences: int, tokens: int, width: int, pool: int) -> Case:
    slots = sequences + pool * pooled
    given = _in_a_pool(sequences, tokens, slots) if pooled else {}
    given["state"] = Data((slots, 3, width), values=values.POSITIVE, role="state")
    return _average((sequences, tokens, width), **given)
