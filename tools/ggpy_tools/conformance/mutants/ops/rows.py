"""Faults of reductions, norms, softmax and sorts."""

from collections.abc import Callable
from typing import Any

import numpy as np

import ggpy as gg
from ggpy_tools.conformance.mutants.listed import fault, has
from ggpy_tools.conformance.mutants.mutant import Launch, extent, through


def _wider_than(limit: int) -> Callable[[gg.Tensor], bool]:
    return lambda node: extent(node.inputs[0], -1) > limit


def _over_a_prefix(limit: int) -> None:
    """Faults of kernels that keep a row in registers or shared memory, or scan it in blocks."""
    wide: dict[str, Any] = {"when": _wider_than(limit), "kind": "cut off", "width": limit + 2}

    @fault((gg.norm, gg.rms_norm, gg.l2_norm), f"measures only the first {limit} of a row", **wide)
    def statistics(launch: Launch) -> np.ndarray:
        x, op, eps = launch.first, launch.node.op, launch.params["eps"]
        x = x - x[..., :limit].mean(-1, keepdims=True) if op is gg.norm else x
        squares = np.square(x[..., :limit]).sum(-1, keepdims=True)
        if op is gg.l2_norm:
            return x / np.maximum(np.sqrt(squares), eps)
        return x / np.sqrt(squares / x.shape[-1] + eps)

    @fault(gg.soft_max, f"takes the largest of the first {limit}", **wide)
    def early_maximum(launch: Launch) -> np.ndarray:
        scores = launch.first * launch.params["scale"] + launch.operands.get("mask", 0)
        gap = scores.max(-1, keepdims=True) - scores[..., :limit].max(-1, keepdims=True)
        return np.where((gap > 89) & np.isfinite(gap), np.nan, launch.right()[0])

    @fault(gg.soft_max, f"sums only the first {limit}", **wide)
    def early_sum(launch: Launch) -> np.ndarray:
        (out,) = launch.right()
        return out / (1 - out[..., limit:].sum(-1, keepdims=True))

    @fault(gg.cumsum, f"carries nothing past {limit}", **wide)
    def lost_carry(launch: Launch) -> np.ndarray:
        (out,) = launch.right()
        out[..., limit:] -= out[..., limit - 1 : limit].copy()
        return out

    @fault(gg.argsort, f"does not merge runs of {limit}", **wide)
    def unmerged(launch: Launch) -> np.ndarray:
        (order,) = launch.right()
        return np.take_along_axis(order, np.argsort(order // limit, kind="stable"), -1)

    @fault(
        (gg.argmax, gg.top_k, gg.argsort), f"breaks ties between blocks of {limit} wrongly", **wide
    )
    def late_tie(launch: Launch) -> np.ndarray:
        x = launch.first
        order = np.argsort(-(np.arange(x.shape[-1]) // limit), kind="stable")
        return order[launch.reference(x=x[..., order])[0]]


for _limit in (32, 256, 1024, 4096, 32768):
    _over_a_prefix(_limit)

_ORDERS = (gg.argmax, gg.top_k, gg.argsort)
_NORMS = (gg.norm, gg.rms_norm, gg.l2_norm, gg.group_norm)

for _bits in (15, 16):
    fault(
        _ORDERS, f"keeps {_bits} bits of an index", _wider_than(2**_bits), "narrow index",
        width=2**_bits + 1,
    )(lambda launch, bits=_bits: launch.right()[0] % 2**bits)  # type: ignore[misc]  # fmt: skip

fault(_NORMS, "leaves eps out", kind="dropped parameter")(lambda launch: launch.reference(eps=0.0))
fault(gg.rms_norm, "adds eps after the root")(
    lambda x: x.first / (np.sqrt(np.square(x.first).mean(-1, keepdims=True)) + x.params["eps"])
)
fault(gg.l2_norm, "adds eps under the root")(
    lambda x: x.first / np.sqrt(np.square(x.first).sum(-1, keepdims=True) + x.params["eps"])
)
fault(gg.max_rows, "starts from 0")(lambda launch: np.maximum(launch.right()[0], 0))
fault(gg.max_rows, "lets NaN through", kind="special value")(
    lambda launch: launch.first.max(-1, keepdims=True)
)
fault((gg.argmax, gg.top_k), "starts from 0")(lambda x: x.reference(x=np.maximum(x.first, 0)))
fault((gg.argmax, gg.top_k), "takes NaN for the largest", kind="special value")(
    lambda launch: launch.reference(x=np.nan_to_num(launch.first, nan=np.inf))
)
fault(gg.top_k, "leaves its indices unsorted")(lambda launch: np.sort(launch.right()[0]))
fault(_ORDERS, "compares in f16", kind="precision")(
    lambda x: x.reference(x=through("f16", x.first))
)


@fault(_ORDERS, "puts the last of equal values first")
def _reversed_ties(launch: Launch) -> np.ndarray:
    x = launch.first
    return x.shape[-1] - 1 - launch.reference(x=x[..., ::-1])[0]


@fault(
    (gg.top_k, gg.argsort),
    "sorts -0 before 0, as a radix sort does",
    kind="special value",
    width=16,
    k=16,
)
def _signed_zeros(launch: Launch) -> Any:
    x = launch.first
    return launch.reference(x=np.where((x == 0) & np.signbit(x), -1e-300, x))


@fault(gg.norm, "takes the variance in one pass of f32", kind="precision")
def _one_pass(launch: Launch) -> np.ndarray:
    x = launch.first
    mean, square = (through("f32", y.mean(-1, keepdims=True)) for y in (x, x * x))
    return (x - mean) / np.sqrt(square - through("f32", mean * mean) + launch.params["eps"])


@fault(gg.norm, "divides the variance by one less", _wider_than(1))
def _bessel(launch: Launch) -> np.ndarray:
    x = launch.first - launch.first.mean(-1, keepdims=True)
    return x / np.sqrt(x.var(-1, ddof=1, keepdims=True) + launch.params["eps"])


@fault((gg.norm, gg.rms_norm, gg.l2_norm), "squares in f16, which overflows", kind="special value")
def _overflowing_squares(launch: Launch) -> np.ndarray:
    return np.where((abs(launch.first) > 256).any(-1, keepdims=True), 0, launch.right()[0])


@fault(gg.mean, "divides by the width rounded up to 32")
def _padded_mean(launch: Launch) -> np.ndarray:
    width = launch.first.shape[-1]
    return launch.right()[0] * width / (width + -width % 32)


@fault(gg.group_norm, "gives the spare channels to the first group", channels=5)
def _spare_first(launch: Launch) -> np.ndarray:
    return launch.reference(x=launch.first[..., ::-1, :, :])[0][..., ::-1, :, :]


@fault(gg.soft_max, "subtracts no maximum", kind="special value")
def _unshifted(launch: Launch) -> np.ndarray:
    top = (launch.first * launch.params["scale"]).max(-1, keepdims=True)
    return np.where((abs(top) > 89) & np.isfinite(top), np.nan, launch.right()[0])


@fault((gg.soft_max, gg.flash_attn_ext), "scales the mask too", has("mask"))
def _scaled_mask(launch: Launch) -> Any:
    return launch.reference(mask=launch.operands["mask"] * np.float64(abs(launch.params["scale"])))


@fault((gg.soft_max, gg.flash_attn_ext), "uses the mask only to hide", has("mask"))
def _boolean_mask(launch: Launch) -> Any:
    return launch.reference(mask=np.where(launch.operands["mask"] == -np.inf, -np.inf, 0))


@fault((gg.soft_max, gg.flash_attn_ext), "gives every head the first sink", has("sinks"))
def _first_sink(launch: Launch) -> Any:
    sinks = launch.operands["sinks"]
    return launch.reference(sinks=np.broadcast_to(sinks[:1], sinks.shape))


@fault(gg.soft_max, "adds -inf to a masked NaN", has("mask"), "special value")
def _leaking_score(launch: Launch) -> np.ndarray:
    leaks = np.isnan(launch.first + launch.operands["mask"]).any(-1, keepdims=True)
    return np.where(leaks, np.nan, launch.right()[0])


@fault(
    gg.soft_max,
    "has one series of ALiBi slopes for any number of heads",
    lambda node: "mask" in node.operands and node.params["max_bias"],
    heads=6,
)
def _one_series(launch: Launch) -> Any:
    heads = launch.node.shape[-3]
    slopes = 2 ** (-launch.params["max_bias"] * np.arange(1, heads + 1) / heads)
    return launch.reference(mask=launch.operands["mask"] * slopes[:, None, None], max_bias=0.0)
