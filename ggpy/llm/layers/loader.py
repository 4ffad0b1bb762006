"""`Loader`, the argument of `build`: the file's settings and weights, and new pools."""

import math
import re

import numpy as np

import ggpy as gg
from ggpy.formats import encodings
from ggpy.formats.tensors import StoredTensor, tensor_error
from ggpy.llm.cache.pools import Pool
from ggpy.llm.checkpoint import lora, quantised
from ggpy.llm.checkpoint.base import Checkpoint


class Loader:
    """Hands out weights as consts, checking each against the shape that the model expects."""

    def __init__(
        self, checkpoint: Checkpoint, exact: bool, mtp: bool = False, context: int | None = None
    ) -> None:
        self.settings = checkpoint.settings
        self.context = context  # the one that the user asked for
        self.wants_mtp = mtp  # whether to build the multi-token prediction head, if there is one
        self.pools: list[Pool] = []
        self.consts: list[gg.Tensor] = []
        self._checkpoint = checkpoint
        self._exact = exact
        self._unused = dict(checkpoint.tensors)

    def __contains__(self, name: str) -> bool:
        return self._checkpoint.stored_name(name) in self._checkpoint.tensors

    def matrix(self, name: str, *shape: int | None) -> gg.Tensor:
        """A weight for `mul_mat` or `get_rows`, in its stored type. `None` accepts any size."""
        self.consts.append(self._matrix(name, self._take_matrix(name, shape)))
        return self.consts[-1]

    def _matrix(self, name: str, stored: StoredTensor) -> gg.Tensor:
        """A lazy const: its data is joined or converted only when a device needs it."""
        if stored.dtype not in encodings.WEIGHTS:
            raise stored.error(f"has type {stored.dtype}, which ggpy cannot decode")
        if stored.dtype == "f64":
            return gg.const(lambda: encodings.to_f32(stored), "f32", stored.shape, name)
        return gg.const(lambda: stored.data, stored.dtype, stored.shape, name)

    def column_order(self, stem: str, inputs: int) -> gg.Tensor | None:
        """The input that each column of this layer's weight takes, if not its own."""
        if (name := f"{stem}.{quantised.ORDER}") not in self:
            return None
        stored = self._take_matrix(name, (inputs,))
        if stored.dtype != "i32":
            raise stored.error(f"has type {stored.dtype}, but must have i32")
        self.consts.append(gg.const(stored.data.view(np.int32), name=name))
        return self.consts[-1]

    def adapters(
        self, name: str, outputs: int, inputs: int
    ) -> list[tuple[gg.Tensor, gg.Tensor, float]]:
        """The matrices A and B and the scale of each LoRA adapter of this weight."""
        found = []
        for index, scale in enumerate(self.settings.get(lora.scales_key(name), list, [])):
            first, second = lora.pair_names(name, index)
            a = self.matrix(first, None, inputs)
            found.append((a, self.matrix(second, outputs, a.shape[0]), scale))
        return found

    def vector(self, name: str, *shape: int) -> gg.Tensor:
        """A weight for elementwise ops, as F32. Files differ in these tensors' shapes."""
        self.consts.append(gg.const(self.array(name, *shape), name=name))
        return self.consts[-1]

    def array(self, name: str, *shape: int) -> np.ndarray:
        """The values of a `vector`, to rearrange before they become a const."""
        stored = self._take(name)
        if math.prod(stored.shape) != math.prod(shape) or (
            len(shape) > 1 and stored.shape[-1] % shape[-1]
        ):
            raise _shape_error(stored, shape)
        return encodings.to_f32(stored).reshape(shape)

    def skip(self, name: str) -> None:
        """Let the file hold a tensor that the model has no use for."""
        self._unused.pop(self._checkpoint.stored_name(name), None)

    def skip_blocks(self, indices: range) -> None:
        """`skip` all the tensors of these blocks."""
        for name in list(self._unused):
            if (block := re.match(r"blk\.(\d{1,9})\.", name)) and int(block[1]) in indices:
                del self._unused[name]

    def state(self, name: str, *shape: int) -> Pool:
        """A recurrent state of this shape for each sequence, starting at zero."""
        self.pools.append(Pool(name, shape, per_token=False))
        return self.pools[-1]

    def cache(self, name: str, width: int, window: int | None = None) -> Pool:
        """A row of `width` values for each token. A token attends to the last `window` rows."""
        if window is not None and not (isinstance(window, int) and 0 < window <= 2**30):
            raise gg.Error(f"cache: expected a window of 1 to 2**30 tokens, got {window!r}")
        dtype = "f32" if self._exact else "f16"
        self.pools.append(Pool(name, (width,), per_token=True, dtype=dtype, window=window))
        return self.pools[-1]

    def finish(self) -> None:
        """Refuse an unused weight: it shows a variant that would run and give wrong numbers."""
        for stored in self._unused.values():
            raise stored.error(
                f"has no place in ggpy's {self._checkpoint.architecture} with these settings"
            )

    def _take(self, name: str) -> StoredTensor:
        stored_name = self._checkpoint.stored_name(name)
        if name not in self:
            raise tensor_error(self._checkpoint.path, stored_name, "is missing")
        self.skip(name)
        return self._checkpoint.tensors[stored_name]

    def _take_matrix(self, name: str, shape: tuple[int | None, ...]) -> StoredTensor:
        stored = self._take(name)
        if len(shape) != len(stored.shape) or not all(
            size > 0 and wanted in (None, size) for wanted, size in zip(shape, stored.shape)
        ):
            raise _shape_error(stored, shape)
        return stored


def _shape_error(stored: StoredTensor, shape: tuple[int | None, ...]) -> gg.FileError:
    wanted = str(shape).replace("None", "any")
    return stored.error(f"has shape {stored.shape}, but the model's settings call for {wanted}")
