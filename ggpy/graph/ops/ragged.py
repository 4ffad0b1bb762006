"""What the decompositions of ops with `offsets=` share.

The tokens of all sequences lie along one axis, and sequence `s` has those from `offsets[s]` to
`offsets[s + 1]`. Every index made here is in range, since not all backends clamp.
"""

from ggpy.graph.dims import upper
from ggpy.graph.ops.elementwise import less, where
from ggpy.graph.ops.movement import get_rows, zeros
from ggpy.graph.ops.positional import places
from ggpy.graph.tensor import Tensor


def sequences_of(node: Tensor) -> int:
    """How many sequences an op works on, with offsets or without."""
    offsets = node.operands.get("offsets")
    return node.shape[0] if offsets is None else offsets.shape[0] - 1


def entries(vector: Tensor, ids: Tensor) -> Tensor:
    """`vector[ids]`."""
    return get_rows(vector[:, None], ids)[..., 0]


def at_most(x: Tensor, most: int) -> Tensor:
    return where(less(x, most), x, most)


def at_least(x: Tensor, least: int) -> Tensor:
    return where(less(x, least), least, x)


def locate(offsets: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Each token's sequence, found by bisection, and its place in that sequence."""
    sequences, token = offsets.shape[0] - 1, places(tokens)
    sequence = start = zeros((tokens,), "i32")
    for power in reversed(range((upper(sequences) - 1).bit_length())):
        later = at_most(sequence + 2**power, sequences - 1)
        its_start = entries(offsets, later)
        too_far = less(token, its_start)
        sequence, start = where(too_far, sequence, later), where(too_far, start, its_start)
    return sequence, token - start


def to_batch(x: Tensor, offsets: Tensor) -> Tensor:
    """`[1, tokens, ...]` as `[sequences, tokens, ...]`. Other tokens pad each sequence."""
    tokens = x.shape[1]
    ids = at_most(offsets[:-1, None] + places(tokens), tokens - 1)
    return get_rows(x.reshape(tokens, -1), ids).reshape(*ids.shape, *x.shape[2:])


def from_batch(x: Tensor, offsets: Tensor) -> Tensor:
    """The inverse of `to_batch`."""
    sequences, tokens = x.shape[:2]
    sequence, place = locate(offsets, tokens)
    rows = get_rows(x.reshape(sequences * tokens, -1), sequence * tokens + place)
    return rows.reshape(1, *x.shape[1:])
