"""Quantised safetensors: joins the tensors of each FP8, AWQ, GPTQ or compressed-tensors weight."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable

import numpy as np

from ggpy.formats import encodings
from ggpy.formats.settings import Settings
from ggpy.formats.tensors import Derived, StoredTensor, Tensors
from ggpy.llm.checkpoint import repacking
from ggpy.llm.checkpoint.repacking import nibbles
from ggpy.rounding import ceil_div

ORDER = "column_order"
"""Beside a weight whose columns were sorted into their groups: the input that each one takes."""

_KEY = "quantization_config"
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of a word in which each of eight rows lies
# ggpy keeps activations and caches more exactly than these would.
_UNUSED = re.compile(r"[._](input_scale|input_scale_ub|activation_scale)$|\.(k|v|kv|q)_scale$")
_COMPRESSED = ("float-quantized", "naive-quantized", "pack-quantized", "mxfp4-pack-quantized")


def settings_of(config: Settings) -> Settings | None:
    """The quantisation's settings, if there are any. What ggpy cannot run is refused."""
    owner = next((x for x in (config, config.section("text_config")) if _KEY in x), None)
    if owner is None:
        return None
    settings = owner.section(_KEY)
    method = settings.get("quant_method", str)
    settings.allow_only("quant_method", *_METHODS)
    if method == "awq":
        settings.allow_only("bits", 4)
        for key in ("version", "format"):
            settings.allow_only(key, "gemm", "GEMM")
        settings.allow_only("backend", "autoawq", "auto")
    elif method == "gptq":
        settings.allow_only("bits", 4, 8)
        for key in ("checkpoint_format", "format"):
            settings.allow_only(key, "gptq", "gptq_v2")
        settings.allow_only("is_marlin_format", False)
        settings.allow_only("dynamic", {})
    elif method == "compressed-tensors":
        settings.allow_only("format", *_COMPRESSED)
        settings.allow_only("transform_config", {})
        settings.section("sparsity_config").allow_only("format", "dense")
    elif method == "modelopt":
        settings.allow_only("quant_algo", "FP8")
    return settings


def joined(config: Settings, tensors: Tensors) -> Tensors:
    """The tensors, with one in place of the codes, scales and zero points of each weight."""
    if (settings := settings_of(config)) is None:
        return tensors
    left = {name: x for name, x in tensors.items() if not _UNUSED.search(name)}
    join, weights = _METHODS[settings.get("quant_method", str)], {}
    for name in list(left):
        if name in left and (weight := join(parts := _Parts(left, name), settings)):
            weights[re.sub(r"\.(qweight|weight_packed)$", ".weight", name)] = weight
            if parts.order:
                weights[f"{name.rpartition('.')[0]}.{ORDER}"] = parts.order
    for name in weights.keys() & left.keys():
        raise left[name].error("is there both as it is and quantised")
    return left | weights


def unsorted(tensors: Tensors) -> Tensors:
    """For GGUF, which has no `ORDER`: such weights as F32, with their columns back in place."""
    tensors = dict(tensors)

    def values(weight: StoredTensor, order: StoredTensor, *_: np.ndarray) -> np.ndarray:
        return encodings.to_f32(weight).take(_words(order).argsort(), 1)

    for name in [x for x in tensors if x.endswith(f".{ORDER}")]:
        order, key = tensors.pop(name), name.removesuffix(ORDER) + "weight"
        compute = functools.partial(values, tensors[key], order)
        tensors[key] = Derived(tensors[key].originals, "f32", tensors[key].shape, compute)
    return tensors


class _Parts:
    """A tensor that may hold a weight's codes, and those beside it. `take` removes them."""

    def __init__(self, tensors: Tensors, name: str) -> None:
        self._tensors, self.codes = tensors, tensors[name]
        self._module, _, self.leaf = name.rpartition(".")
        self.taken: list[StoredTensor] = []
        self.order: StoredTensor | None = None

    def get(self, leaf: str) -> StoredTensor | None:
        return self._tensors.get(f"{self._module}.{leaf}")

    def take(self, leaf: str, dtypes: tuple[str, ...], *shape: int) -> StoredTensor:
        if (tensor := self._tensors.pop(f"{self._module}.{leaf}", None)) is None:
            raise self.codes.error(f"is quantised, but its {leaf} is missing")
        if tensor.dtype not in dtypes:
            raise tensor.error(f"has type {tensor.dtype}, but must have {' or '.join(dtypes)}")
        if shape and tensor.shape != shape:
            raise tensor.error(f"has shape {tensor.shape}, but the settings call for {shape}")
        self.taken.append(tensor)
        return tensor

    def matrix(self, dtype: str) -> tuple[int, int]:
        """Take the codes, and give their shape."""
        shape = self.take(self.leaf, (dtype,)).shape
        if len(shape) != 2 or not all(shape):
            raise self.codes.error(f"has shape {shape}, but must be a matrix")
        return shape[0], shape[1]

    def take_order(self, leaf: str, columns: int, group: int) -> None:
        """With activation order (desc_act), a group's columns lie anywhere in a row."""
        if self.get(leaf) is None:
            return
        groups, usual = self.take(leaf, ("i32",), columns), np.arange(columns) // group
        if (np.sort(_words(groups)) != usual).any():
            raise groups.error(f"must give {group} columns to each group")
        if (_words(groups) != usual).any():
            order = _words(groups).argsort(kind="stable").astype(np.int32)
            self.order = dataclasses.replace(groups, data=order.view(np.uint8))

    def in_groups(self, codes: np.ndarray) -> np.ndarray:
        return codes.take(_words(self.order), 1) if self.order else codes


def _words(tensor: StoredTensor) -> np.ndarray:
    return tensor.data.view(np.int32).reshape(tensor.shape)


def _unpacked(words: np.ndarray, bits: int) -> np.ndarray:
    return nibbles(words) if bits == 4 else np.ascontiguousarray(words).view(np.uint8)


def _group(settings: Settings, columns: int) -> int:
    is_whole_row = settings.get("group_size", int, 128) == -1
    return columns if is_whole_row else settings.size("group_size", 128)


def _fp8(parts: _Parts, settings: Settings) -> StoredTensor | None:
    if parts.codes.dtype != "f8_e4m3" or len(parts.codes.shape) < 2 or "scale" in parts.leaf:
        return None
    codes = parts.take(parts.leaf, ("f8_e4m3",))
    leaf = f"{parts.leaf}_scale" + "_inv" * (parts.get(f"{parts.leaf}_scale_inv") is not None)
    scales = parts.take(leaf, (*encodings.FLOATS, "f8_e8m0"))
    *experts, rows, columns = codes.shape
    tiles = [settings.get("weight_block_size", list, [])]
    tiles += [each.get("block_structure", list, []) for each in _schemes(settings)]
    for tile in (*tiles, [rows, columns], [1, columns]):
        if len(tile) == 2 and all(type(size) is int and size > 0 for size in tile):
            grid = (*experts, ceil_div(rows, tile[0]), ceil_div(columns, tile[1]))
            if [x for x in grid if x != 1] == [x for x in scales.shape if x != 1]:
                return repacking.fp8(codes, scales, (tile[0], tile[1]))
    raise scales.error(f"has shape {scales.shape}, which fits no blocks of {codes.shape}")


def _awq(parts: _Parts, settings: Settings) -> StoredTensor | None:
    """A word holds eight rows of one column."""
    if parts.leaf != "qweight":
        return None
    columns, words = parts.matrix("i32")
    groups = ceil_div(columns, group := _group(settings, columns))
    scales = parts.take("scales", encodings.FLOATS, groups, 8 * words)
    points = parts.take("qzeros", ("i32",), groups, words)

    def rows(tensor: StoredTensor, band: slice) -> np.ndarray:
        own = _words(tensor)[:, band.start // 8 : band.stop // 8]
        return nibbles(own).T.reshape(-1, 8, len(own))[:, _AWQ_PLACES].reshape(-1, len(own))

    return repacking.integers(
        parts.taken,
        (8 * words, columns),
        4,
        group,
        lambda band: rows(parts.codes, band),
        lambda: encodings.to_f32(scales).T,
        lambda: rows(points, slice(0, 8 * words)),
    )


def _gptq(parts: _Parts, settings: Settings) -> StoredTensor | None:
    """A word holds neighbours in a row, and the matrix of words is transposed."""
    if parts.leaf != "qweight":
        return None
    (words, rows), bits = parts.matrix("i32"), settings.size("bits")
    columns = words * 32 // bits
    groups = ceil_div(columns, group := _group(settings, columns))
    scales = parts.take("scales", encodings.FLOATS, groups, rows)
    points = parts.take("qzeros", ("i32",), groups, ceil_div(rows * bits, 32))
    parts.take_order("g_idx", columns, group)
    # The first version stores each zero point less one.
    lift = settings.get("checkpoint_format", str, settings.get("format", str, "gptq")) == "gptq"
    return repacking.integers(
        parts.taken,
        (rows, columns),
        bits,
        group,
        lambda band: parts.in_groups(_unpacked(_words(parts.codes)[:, band].T, bits)),
        lambda: encodings.to_f32(scales).T,
        lambda: (_unpacked(_words(points), bits).T + lift) & 2**bits - 1,
    )


def _schemes(settings: Settings) -> list[Settings]:
    """compressed-tensors' settings for each class of weights."""
    groups = settings.section("config_groups")
    return [groups.section(x).section("weights") for x in settings.get("config_groups", dict, {})]


def _compressed(parts: _Parts, settings: Settings) -> StoredTensor | None:
    if parts.leaf != "weight_packed":
        return _fp8(parts, settings)
    if settings.get("format", str) == "mxfp4-pack-quantized":
        rows, pairs = parts.matrix("u8")
        if pairs % 16:
            raise parts.codes.error(f"has rows of {2 * pairs}, but mxfp4 blocks hold 32")
        exponents = parts.take("weight_scale", ("u8", "f8_e8m0"), rows, pairs // 16)
        return repacking.mxfp4(parts.codes, exponents, (rows, 2 * pairs))
    widths = {each.get("num_bits", int) for each in _schemes(settings)}
    if widths not in ({4}, {8}):
        raise settings.error("config_groups", "ggpy supports only all of 4 bits, or all of 8")
    (rows, words), bits = parts.matrix("i32"), widths.pop()
    columns, scales = words * 32 // bits, parts.take("weight_scale", encodings.FLOATS)
    if len(scales.shape) != 2 or scales.shape[0] != rows or columns % (scales.shape[1] or math.inf):
        raise scales.error(f"has shape {scales.shape}, which fits no groups of {(rows, columns)}")
    group, points = columns // scales.shape[1], None
    parts.take_order("weight_g_idx", columns, group)
    if parts.get("weight_shape"):
        parts.take("weight_shape", ("i64", "i32"), 2)
    if parts.get("weight_zero_point"):
        shape = (ceil_div(rows * bits, 32), scales.shape[1])
        points = parts.take("weight_zero_point", ("i32",), *shape)
    return repacking.integers(
        parts.taken,
        (rows, columns),
        bits,
        group,
        lambda band: parts.in_groups(_unpacked(_words(parts.codes)[band], bits)),
        lambda: encodings.to_f32(scales),
        (lambda: _unpacked(_words(points).T, bits).T[:rows]) if points else None,
    )


_METHODS: dict[str, Callable[[_Parts, Settings], StoredTensor | None]] = {
    "awq": _awq,
    "compressed-tensors": _compressed,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _fp8,
    "mxfp4": lambda parts, settings: None,  # experts, which their architecture reads
}
