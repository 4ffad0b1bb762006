"""Faults of attention and recurrences."""

from typing import Any

import numpy as np

import ggpy as gg
from ggpy.graph.op import Kind, ops_of
from ggpy_tools.conformance.mutants.listed import fault, has
from ggpy_tools.conformance.mutants.mutant import Launch, Outputs, through

_ATTENTION = gg.flash_attn_ext


@fault(
    _ATTENTION, "picks a key head by the remainder", lambda x: 1 < x.inputs[1].shape[1] < x.shape[2]
)
def _head_by_remainder(launch: Launch) -> Outputs:
    k, v = (launch.operands[x].take(range(launch.node.shape[2]), 1, mode="wrap") for x in "kv")
    return launch.reference(k=k, v=v)


@fault(_ATTENTION, "hides a token's own key", has("positions"))
def _strictly_causal(launch: Launch) -> Outputs:
    return launch.reference(positions=launch.operands["positions"] - 1)


@fault(_ATTENTION, "takes positions to count up from the first", has("positions"))
def _consecutive(launch: Launch) -> Outputs:
    positions = launch.operands["positions"]
    return launch.reference(positions=positions[:, :1] + np.arange(positions.shape[1]))


@fault(_ATTENTION, "rounds lengths up to a tile of 32", has("lengths"), "lost tail")
def _rounded_lengths(launch: Launch) -> Outputs:
    return launch.reference(lengths=launch.operands["lengths"] + -launch.operands["lengths"] % 32)


@fault(_ATTENTION, "gives every sequence the first one's mask", has("mask"))
def _first_mask(launch: Launch) -> Outputs:
    mask = launch.operands["mask"]
    return launch.reference(mask=np.broadcast_to(mask[:1], mask.shape))


@fault(_ATTENTION, "gives NaN for a token that sees no key", kind="special value")
def _empty_rows(launch: Launch) -> np.ndarray:
    if "sinks" in launch.operands:
        return launch.right()[0]
    (weights,) = launch.reference(v=np.ones(launch.operands["v"].shape))
    return np.where(weights == 0, np.nan, launch.right()[0])


@fault(_ATTENTION, "multiplies a masked value by 0", has("mask"), "special value")
def _leaking_values(launch: Launch) -> Outputs:
    return launch.reference(mask=np.maximum(launch.operands["mask"].astype(np.float64), -1e300))


def _late_maximum(tile: int) -> None:
    @fault(
        _ATTENTION,
        f"keeps the maximum of the first {tile} keys",
        lambda node: node.inputs[1].shape[2] > tile,
        "cut off",
        keys=tile + 64,
    )
    def overflowing(launch: Launch) -> np.ndarray:
        """Where the first keys weigh less than exp(-89) of all, the other weights overflow."""
        early = np.zeros((*launch.operands["v"].shape[:3], 1))
        early[:, :, :tile] = 1
        (share,) = launch.reference((*launch.node.shape[:3], 1), v=early)
        (out,) = launch.right()
        return np.where((share < np.exp(-89.0)) & out.any(-1, keepdims=True), np.nan, out)


for _tile in (64, 1024):
    _late_maximum(_tile)


@fault(_ATTENTION, "rounds queries to f16 in exact precision", kind="precision")
def _rounded_queries(launch: Launch) -> Outputs:
    return launch.reference(q=through("f16", launch.first)) if launch.exact else launch.right()


def _has_a_window(node: gg.Tensor) -> bool:
    return bool(node.params["window"])


fault(gg.paged_attn, "sees one key before its window", _has_a_window)(
    lambda launch: launch.reference(window=launch.params["window"] + 1)
)
fault(gg.paged_attn, "hides a token's own key")(
    lambda launch: launch.reference(positions=launch.operands["positions"] - 1)
)


@fault(gg.paged_attn, "takes a sequence's pages to follow its first")
def _consecutive_pages(launch: Launch) -> Outputs:
    pages = launch.operands["pages"]
    return launch.reference(pages=pages[:, :1] + np.arange(pages.shape[1]))


@fault(gg.paged_attn, "reads the last page to its end", kind="lost tail")
def _whole_pages(launch: Launch) -> Outputs:
    positions, page_size = launch.operands["positions"], launch.operands["k"].shape[1]
    return launch.reference(positions=positions + (page_size - 1 - positions % page_size))


_RECURRENCES = tuple(ops_of(Kind.RECURRENCE))
_PER_HEAD = ("tf", "A")


def _tokens(launch: Launch, part: slice, **changes: Any) -> Outputs:
    """The reference on some of the tokens."""
    shape = launch.node.shape
    picked = range(shape[1])[part]
    for name, x in launch.operands.items():
        if x.ndim > 2 and name not in ("state", *_PER_HEAD):
            changes[name] = x[:, part]
    if "lengths" in launch.operands:
        changes["lengths"] = (launch.operands["lengths"] - picked.start).clip(0, len(picked))
    return launch.reference((shape[0], len(picked), *shape[2:]), **changes)


def _in_chunks(chunk: int) -> None:
    long: dict[str, Any] = {"when": lambda node: node.shape[1] > chunk, "tokens": chunk + 2}

    @fault(_RECURRENCES, f"starts again from the old state at token {chunk}", kind="stale", **long)
    def restarted(launch: Launch) -> Outputs:
        out, state = launch.right()
        out[:, chunk:], _ = _tokens(launch, slice(chunk, None))
        return [out, state]

    @fault(_RECURRENCES, f"stores the state of whole chunks of {chunk}", kind="stale", **long)
    def whole_chunks(launch: Launch) -> Outputs:
        tokens = launch.node.shape[1]
        return [launch.right()[0], _tokens(launch, slice(tokens // chunk * chunk))[1]]


for _chunk in (16, 64, 256):
    _in_chunks(_chunk)

fault(_RECURRENCES, "stores no new state", kind="stale")(
    lambda launch: [launch.right()[0], launch.operands["state"]]
)
fault(_RECURRENCES, "starts from a state of zeros", kind="stale")(
    lambda launch: launch.reference(state=np.zeros(launch.operands["state"].shape))
)
fault(_RECURRENCES, "holds the state in f16", kind="precision")(
    lambda launch: [launch.right()[0], through("f16", launch.right()[1])]
)
fault(_RECURRENCES, "lets padding tokens change the state", has("lengths"), "stale")(
    lambda launch: [launch.right()[0], launch.reference(lengths=None)[1]]
)
fault(_RECURRENCES, "computes outputs for padding tokens", has("lengths"), "lost tail")(
    lambda launch: [launch.reference(lengths=None)[0], launch.right()[1]]
)
fault(_RECURRENCES, "runs one token of a sequence that has none", has("lengths"), sequences=16)(
    lambda launch: launch.reference(lengths=np.maximum(launch.operands["lengths"], 1))
)


@fault(_RECURRENCES, "clears the slots that it is not given", has("slots"), "stale")
def _cleared_slots(launch: Launch) -> Outputs:
    out, state = launch.right()
    state[np.setdiff1d(np.arange(len(state)), launch.operands["slots"])] = 0
    return [out, state]


@fault(
    (gg.rwkv_wkv7, gg.rwkv_wkv6, gg.gated_linear_attn, gg.gated_delta_net), "transposes its state"
)
def _transposed_state(launch: Launch) -> Outputs:
    out, state = launch.reference(state=launch.operands["state"].mT)
    return [out, state.mT]


@fault(
    (gg.rwkv_wkv7, gg.rwkv_wkv6, gg.gated_linear_attn, gg.gated_delta_net),
    "divides by the decay over 16 tokens, which underflows",
    lambda node: node.shape[1] >= 16,
    "special value",
    tokens=16,
)
def _underflowing_decay(launch: Launch) -> Outputs:
    decay = next(launch.operands[x] for x in ("w", "td", "g") if x in launch.operands)[:, :16]
    logs = decay if launch.node.op is gg.gated_delta_net else np.log(abs(decay))
    out, state = launch.right()
    out[:, 15] = np.where(logs.astype(np.float64).sum(1) < -88, np.nan, out[:, 15])
    return [out, state]


@fault(gg.gated_delta_net, "reads one gate for each head")
def _scalar_gate(launch: Launch) -> Outputs:
    return launch.reference(g=launch.operands["g"][..., :1])


@fault(gg.ssm_scan, "reads one decay for each head")
def _scalar_decay(launch: Launch) -> Outputs:
    return launch.reference(A=launch.operands["A"][:, :1])


@fault(gg.ssm_scan, "picks a group by the remainder")
def _group_by_remainder(launch: Launch) -> Outputs:
    B, C = (launch.operands[x].take(range(launch.node.shape[2]), 2, mode="wrap") for x in "BC")
    return launch.reference(B=B, C=C)


@fault(gg.ssm_scan, "takes exp(dt) in its softplus, which overflows", kind="special value")
def _overflowing_softplus(launch: Launch) -> Outputs:
    dt = launch.operands["dt"]
    return launch.reference(dt=np.where(dt > 89, np.inf, dt))


@fault(gg.rwkv_wkv4, "keeps no running maximum", kind="special value")
def _unshifted_keys(launch: Launch) -> Outputs:
    out, state = launch.right()
    return [np.where(launch.operands["k"] > 89, np.nan, out), state]


@fault(gg.ssm_conv, "reverses its taps")
def _reversed_taps(launch: Launch) -> Outputs:
    return launch.reference(c=launch.operands["c"][:, ::-1])
