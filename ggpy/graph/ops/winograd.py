"""Winograd's F(2x2, 3x3): a 3x3 convolution in 16 multiplications for 4 results, in place of 36.

Each 4x4 tile of the input is transformed, multiplied as a batch of 16 matmuls, and transformed
back. The transforms subtract, so an infinity may become NaN: a plan checks that all are finite.
"""

import math

import numpy as np

from ggpy.graph.const import Const, const
from ggpy.graph.dims import is_fixed, upper
from ggpy.graph.op import Kind, Limit, Op, Work
from ggpy.graph.ops.convolution import channels_first, channels_last, conv_dw
from ggpy.graph.ops.elementwise import add, less
from ggpy.graph.ops.matmul import mul_mat
from ggpy.graph.ops.movement import as_floats, cast, cont, get_rows
from ggpy.graph.ops.rows import sum_rows
from ggpy.graph.ops.taps import Window, chained, window_view
from ggpy.graph.tensor import Tensor
from ggpy.rounding import ceil_div

FEWEST_TILES = 32
"""With fewer, the matmuls wait for their weights, which are larger by 16 to 9."""
FEWEST_CHANNELS = 96
"""With fewer, the transforms take what the matmuls save."""

# Along one axis: the kernel's transform; the two inputs in each factor, and their signs; and the
# signs of the three neighbouring products in each result.
_KERNEL = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
_PLACES = np.array([[0, 1, 2, 1], [2, 2, 1, 3]])
_SIGNS = np.array([[1, 1, 1, 1], [-1, 1, -1, -1]])
_RESULTS = np.array([[1, 1], [1, -1], [1, -1]])


def _tiles(node: Tensor) -> tuple[int, int]:
    return ceil_div(node.shape[2], 2), ceil_div(node.shape[3], 2)


def work(node: Tensor) -> tuple[Work, Work] | None:
    """What a convolution costs in this form and in the direct one, if it can take this form."""
    (x, kernel), windows = node.inputs, node.params["windows"]
    is_plain = [(w.size, w.stride, w.dilation) for w in windows] == [(3, 1, 1)] * 2
    is_stored = isinstance(kernel.base, Const) and kernel.dtype == "f32" and kernel.whole
    if not is_plain or not is_stored or node.params["groups"] > 1 or not is_fixed(*x.shape[1:]):
        return None
    (down, across), (outputs, channels) = _tiles(node), kernel.shape[:2]
    if down * across < FEWEST_TILES or min(outputs, channels) < FEWEST_CHANNELS:
        return None
    rows, places = 16 * upper(x.shape[0]) * down * across, upper(node.size) // outputs
    moved = 2 * rows * (channels + outputs) + 16 * channels * outputs
    own = Work(
        2, 4 * moved, 8 * rows * channels + 18 * upper(node.size), 2 * rows * channels * outputs
    )
    return own, Work(
        1, kernel.nbytes + 4 * places * (channels + outputs), 0, 2 * places * kernel.size
    )


def convolved(node: Tensor) -> tuple[Tensor, Tensor]:
    """The result, and the sums over its channels."""
    (x, kernel), (down, across) = node.inputs, _tiles(node)
    batch, outputs, channels = x.shape[0], *kernel.shape[:2]
    assert isinstance(kernel.base, Const)
    mixing = tuple(map(tuple, np.kron(_KERNEL, _KERNEL).tolist()))
    by_tap = kernel.transpose(2, 3, 0, 1).layout
    weights = kernel.base.rearranged(by_tap, (16, outputs, channels), mixing)
    x = channels_last(x)
    windows = tuple(
        window._replace(size=4, stride=2, extra=window.extra + length % 2)
        for window, length in zip(node.params["windows"], node.shape[2:])
    )
    ids = const((4 * _PLACES[:, None, :, None] + _PLACES[:, None]).reshape(4, 16), "i32")
    operands = (
        x if x.layout.strides[-1] == 1 else cont(x),
        ids,
        const(np.kron(_SIGNS, _SIGNS), "f32"),
    )
    tiles = Tensor(
        WINOGRAD_TILES, (16, batch * down * across, channels), "f32", *operands, windows=windows
    )
    products = mul_mat(weights, tiles).reshape(4, 4, batch, down, across, outputs)
    signs = const(np.kron(_RESULTS, _RESULTS).reshape(9, 1, 1, 2, 1, 2, 1), "f32")
    back = tuple(map(Window, (1, 1, 3, 1, 3, 1)))
    shape = (batch, down, 2, across, 2, outputs)
    y = Tensor(conv_dw, shape, "f32", products.transpose(2, 3, 0, 4, 1, 5), signs, windows=back)
    whole = channels_first(y.reshape(batch, 2 * down, 2 * across, outputs))
    return whole[..., : node.shape[2], : node.shape[3]], sum_rows(y)


def all_finite(sums: list[Tensor]) -> Limit:
    """The limit under which the results of `convolved` are right."""
    total = chained(add, [sum_rows(x.reshape(-1)) for x in sums])
    is_finite = cast(less(abs(total), math.inf), "i32")
    return Limit("a result of Winograd's form is not finite", is_finite, 2, start=1, assumed=True)


WINOGRAD_TILES = Op(lambda: None, Kind.GATHER, name="WINOGRAD_TILES", flops=8, rereads=True)
"""The transformed tiles, as the prologue of the matmuls."""


@WINOGRAD_TILES.decomposition
def _signed_sums(node: Tensor) -> Tensor:
    x, ids, signs = node.inputs
    slid = window_view(as_floats(x), (*node.params["windows"], Window()))[..., 0]
    table = slid.transpose(4, 5, 0, 1, 2, 3).reshape(16, -1)
    a, b, c, d = (get_rows(table, ids[term]) * signs[term, :, None] for term in range(4))
    return ((a + b) + (c + d)).reshape(node.shape)
