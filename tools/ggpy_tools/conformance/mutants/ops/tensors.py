"""Faults of the ops that move values, and of windows, rope and matmuls."""

from collections.abc import Callable
from typing import Any

import numpy as np

import ggpy as gg
from ggpy_numpy import evaluate
from ggpy_tools.conformance.mutants.listed import fault, has
from ggpy_tools.conformance.mutants.mutant import Launch, Outputs, extent, through


@fault(gg.repeat, "repeats each value, not the whole")
def _interleaved(launch: Launch) -> np.ndarray:
    shape = launch.node.shape
    x = launch.operands["x"][(None,) * (len(shape) - launch.first.ndim)]
    for axis, size in enumerate(shape):
        x = x.repeat(size // x.shape[axis], axis)
    return x


@fault(gg.concat, "joins flat memory, whatever the axis")
def _flat(launch: Launch) -> np.ndarray:
    parts = [x.astype(np.float64).ravel() for x in launch.operands.values()]
    return np.concatenate(parts).reshape(launch.node.shape)


@fault(gg.pad, "puts all of a margin after the values", kind="dropped parameter")
def _margins_after(launch: Launch) -> Outputs:
    return launch.reference(margins=tuple((0, sum(pair)) for pair in launch.params["margins"]))


@fault(gg.set, "takes every step to be 1", kind="dropped parameter")
def _unit_steps(launch: Launch) -> Outputs:
    ranges = tuple(range(min(x), min(x) + len(x)) for x in launch.params["ranges"])
    return launch.reference(ranges=ranges)


@fault(gg.tri, "multiplies by 0, which keeps NaN", kind="special value")
def _multiplied(launch: Launch) -> np.ndarray:
    return launch.first * launch.reference(x=np.ones(launch.node.shape))[0]


@fault(gg.tri, "measures the diagonal from the last corner", rows=3, width=5)
def _last_corner(launch: Launch) -> np.ndarray:
    part = launch.params["part"]
    other = part.replace("upper", "lower") if "upper" in part else part.replace("lower", "upper")
    return launch.reference(x=launch.first[..., ::-1, ::-1], part=other)[0][..., ::-1, ::-1]


@fault(
    gg.arange, "adds its step up in f32", lambda node: node.dtype == "f32", "precision", width=2**16
)
def _drifting(launch: Launch) -> np.ndarray:
    start, step = launch.operands.values()
    return np.cumsum(np.append(start, np.full(launch.node.size - 1, step)), dtype=np.float32)


@fault(gg.set_rows, "clears the rows that it is not given", kind="stale")
def _cleared_table(launch: Launch) -> Outputs:
    return launch.reference(table=np.zeros(launch.node.shape))


@fault(gg.set_rows, "adds to the rows that were there", kind="stale")
def _added_rows(launch: Launch) -> np.ndarray:
    return launch.first + launch.reference(table=np.zeros(launch.node.shape))[0]


def _with_windows(change: Callable[[Any], Any]) -> Callable[[Launch], np.ndarray]:
    """The windows move otherwise, over an input with zeros after it so that all of them fit."""

    def run(launch: Launch) -> np.ndarray:
        node, x = launch.node, launch.first
        windows = tuple(map(change, launch.params["windows"]))
        axes = range(x.ndim - len(windows), x.ndim)
        counts = [w.positions(x.shape[at]) for w, at in zip(launch.params["windows"], axes)]
        for window, axis, count in zip(windows, axes, counts):
            reach = (count - 1) * window.stride + window.dilation * (window.size - 1) + 1
            margins = [(0, 0)] * x.ndim
            margins[axis] = (window.padding, reach)
            x = np.pad(x, margins).take(range(reach), axis)
        unpadded = tuple(window._replace(padding=0) for window in windows)
        return launch.reference(node.shape, x=x, windows=unpadded)[0]

    return run


def _any_window(condition: Callable[[Any], Any]) -> Callable[[gg.Tensor], bool]:
    return lambda node: any(map(condition, node.params["windows"]))


for _name, _usual in (("stride", 1), ("padding", 0), ("dilation", 1)):
    fault(
        (gg.im2col, gg.pool_2d) if _name != "dilation" else gg.im2col,
        f"ignores the {_name}",
        _any_window(lambda w, name=_name, usual=_usual: getattr(w, name) != usual),  # type: ignore[misc]
        "dropped parameter",
    )(_with_windows(lambda w, change={_name: _usual}: w._replace(**change)))  # type: ignore[misc]

fault(gg.pool_2d, "reads 8 taps along an axis", _any_window(lambda w: w.size > 8), "cut off")(
    _with_windows(lambda window: window._replace(size=min(window.size, 8)))
)
fault(gg.pool_2d, "pads a maximum with 0", lambda node: node.params["mode"] == "max")(
    _with_windows(lambda window: window)
)


@fault(gg.pool_2d, "leaves the padding out of an average", lambda x: x.params["mode"] == "avg")
def _unpadded_average(launch: Launch) -> np.ndarray:
    return launch.right()[0] / launch.reference(x=np.ones(launch.first.shape))[0]


@fault(gg.rope, "scales the channels that do not rotate")
def _scaled_rest(launch: Launch) -> np.ndarray:
    (out,) = launch.right()
    out[..., 2 * launch.operands["turns"].shape[1] :] *= launch.params["gain"]
    return out


@fault(gg.rope, "does not copy the channels that do not rotate", kind="lost tail")
def _lost_rest(launch: Launch) -> np.ndarray:
    (out,) = launch.right()
    out[..., 2 * launch.operands["turns"].shape[1] :] = 0
    return out


@fault(gg.rope, "takes a token's index for its position", kind="dropped parameter")
def _counted_positions(launch: Launch) -> Outputs:
    given = launch.operands["positions"]
    return launch.reference(positions=np.broadcast_to(np.arange(given.shape[-1]), given.shape))


@fault(gg.rope, "gives all sequences the first one's positions", lambda x: not has("streams")(x))
def _shared_positions(launch: Launch) -> Outputs:
    given = launch.operands["positions"]
    return launch.reference(positions=given[(0,) * (given.ndim - 1)])


@fault(gg.rope, "reads the third stream for the fourth", has("streams"), size=8)
def _three_streams(launch: Launch) -> Outputs:
    return launch.reference(streams=launch.operands["streams"].clip(0, 2))


@fault(gg.rope, "holds its frequencies in f16", kind="precision", table=1000)
def _coarse_turns(launch: Launch) -> Outputs:
    return launch.reference(turns=through("f16", launch.operands["turns"]))


def _rope_without(name: str, usual: float) -> None:
    """The reference reads these arguments only through the frequencies that they give."""

    @fault(
        gg.rope, f"ignores {name}", lambda x: x.params[name] != usual, "dropped parameter", size=8
    )
    def rebuilt(launch: Launch) -> Outputs:
        written = {key: x for key, x in launch.params.items() if key not in ("gain", "roles")}
        written[name] = usual
        node = gg.rope(launch.node.inputs[0], launch.node.inputs[1], **written)
        return launch.reference(turns=evaluate(node.operands["turns"]), gain=node.params["gain"])


for _name, _default in (("freq_base", 1e4), ("freq_scale", 1.0), ("ext_factor", 0.0)):
    _rope_without(_name, _default)

_MATMULS = (gg.mul_mat, gg.out_prod, gg.mul_mat_id)


def _activations(launch: Launch, change: Callable[[np.ndarray], np.ndarray]) -> Outputs:
    name = list(launch.operands)[1]
    changes: dict[str, Any] = {name: change(launch.operands[name].astype(np.float64))}
    return launch.reference(**changes)


@fault(_MATMULS, "rounds activations to f16 in exact precision", kind="precision")
def _rounded_activations(launch: Launch) -> Outputs:
    return _activations(launch, lambda x: through("f16", x)) if launch.exact else launch.right()


@fault(_MATMULS, "clips activations to f16's range", kind="special value")
def _clipped_activations(launch: Launch) -> Outputs:
    return _activations(launch, lambda x: np.where(np.isinf(x), x, x.clip(-65504, 65504)))


@fault(_MATMULS, "flushes activations that f16 cannot hold", kind="special value")
def _flushed_activations(launch: Launch) -> Outputs:
    return _activations(launch, lambda x: np.where(abs(x) < 2**-14, 0, x))


@fault(
    (gg.mul_mat, gg.out_prod),
    "shares a weight among a batch by the remainder",
    lambda node: 1 < extent(node.inputs[0], -3) < extent(node, -3),
)
def _batch_by_remainder(launch: Launch) -> Outputs:
    name, w = next(iter(launch.operands.items()))
    changes: dict[str, Any] = {name: w.take(range(launch.node.shape[-3]), -3, mode="wrap")}
    return launch.reference(**changes)


def _capacity(most: int) -> None:
    @fault(
        gg.mul_mat_id,
        f"has room for {most} rows for each expert",
        lambda node: node.inputs[2].size > most,
        "cut off",
        rows=most + 1,
    )
    def overflowing(launch: Launch) -> np.ndarray:
        (out,), ids = launch.right(), launch.operands["ids"]
        for expert in np.unique(ids):
            out[tuple(at[most:] for at in np.nonzero(ids == expert))] = 0
        return out


for _most in (16, 64, 256, 1024):
    _capacity(_most)


@fault(gg.mul_mat_id, "runs an expert once for a token that chooses it twice")
def _repeated_expert(launch: Launch) -> np.ndarray:
    ids = launch.operands["ids"]
    repeats = np.tril(ids[..., :, None] == ids[..., None, :], -1).any(-1)
    return np.where(repeats[..., None], 0, launch.right()[0])


@fault(gg.mul_mat_id, "reads a token's first row for all of its experts")
def _first_row(launch: Launch) -> Outputs:
    return _activations(launch, lambda x: np.broadcast_to(x[..., :1, :], x.shape))


@fault(gg.solve_tri, "takes the diagonal to be ones")
def _unit_diagonal(launch: Launch) -> Outputs:
    return launch.reference(a=np.where(np.eye(launch.first.shape[-1]), 1, launch.first))


@fault(gg.solve_tri, "solves blocks of 32 rows apart", lambda node: node.shape[-2] > 32, rows=40)
def _blocks_apart(launch: Launch) -> Outputs:
    block = np.arange(launch.first.shape[-1]) // 32
    return launch.reference(a=np.where(block[:, None] == block, launch.first, 0))
