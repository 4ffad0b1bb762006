"""Reads LoRA adapters from PEFT folders and GGUF files, and adds them to a checkpoint.

An adapter's matrices and scales become tensors and settings of the checkpoint, and so part of its
identity. The base weights stay as they are stored.
"""

import math
import os
import re
import reprlib
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from ggpy.errors import Error, FileError
from ggpy.formats import gguf
from ggpy.formats.files import read_json
from ggpy.formats.settings import Settings
from ggpy.formats.tensors import StoredTensor, Tensors
from ggpy.llm.checkpoint import hub, hub_names, translation, weight_files
from ggpy.llm.checkpoint.base import Checkpoint
from ggpy.llm.checkpoint.transformers import ADAPTER
from ggpy.system.files import user_path

Source = str | os.PathLike[str]
Sources = Source | list[Source] | tuple[Source, ...] | Mapping[Any, float] | None
Scaled = tuple[tuple[str, float], ...]
"""Each adapter's source, and the user's scale for it."""

_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_PEFT_NAME = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_LAYER = re.compile(
    translation.WRAPPERS + r"(?:(?:backbone\.)?layers|(?:transformer\.)?h)\.(\d{1,9})\.(.+)"
)
_OTHER_PART = re.compile(translation.WRAPPERS + f"(?:{'|'.join(translation.TOWERS)})")
# Options that change the arithmetic, and may bring no tensor of their own.
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "arrow_config"),
    *("alora_invocation_tokens", "layer_replication", "target_parameters"),
)


class Pair(NamedTuple):
    """It adds `scale * b @ a` to a weight."""

    a: StoredTensor
    b: StoredTensor
    scale: float


class Adapter(NamedTuple):
    pairs: dict[str, Pair]  # by the GGUF name of the weight
    is_gguf: bool


def check_sources(lora: Sources) -> Scaled:
    listed: Any = [] if lora is None else lora if isinstance(lora, list | tuple) else [lora]
    scaled = list(lora.items()) if isinstance(lora, Mapping) else [(x, 1.0) for x in listed]
    for source, scale in scaled:
        is_source = isinstance(source, str | os.PathLike) and os.fspath(source)
        if not is_source or not isinstance(scale, Real) or not abs(scale) <= 1e30:
            raise Error(
                "lora: expected a path or a Hugging Face name, a list of them, or a dict of "
                f"their scales; got {reprlib.repr(lora)}"
            )
    return tuple((_located(source), float(scale)) for source, scale in scaled)


def _located(source: Source) -> str:
    """So that it means the same in a worker's process."""
    return str(source) if hub_names.parse(source) else os.path.abspath(user_path(source))


def read(source: str, base: Checkpoint, modules: Mapping[str, str]) -> Adapter:
    """`modules` gives transformers' name for each of a block's matrices that PEFT may adapt."""
    if remote := hub_names.parse(source):
        path = hub.fetch_gguf(remote) or hub.fetch_adapter(remote, _WEIGHTS)
    else:
        path = Path(source)
    is_gguf = not os.path.isdir(path) and path.name not in (ADAPTER, *_WEIGHTS)
    if not modules and not (is_gguf and base.is_gguf):
        raise FileError(
            f"{path}: for a {base.architecture}, the model and its adapter must both be GGUF files"
        )
    if is_gguf:
        pairs = _read_gguf(path, base.architecture)
    else:
        pairs = _read_peft(path if os.path.isdir(path) else path.parent, modules)
    if not pairs:
        raise FileError(f"{path}: the adapter changes no weight of the model")
    return Adapter(pairs, is_gguf)


def added(checkpoint: Checkpoint, adapter: Adapter, scale: float) -> Checkpoint:
    tensors, settings = dict(checkpoint.tensors), {}
    for weight, pair in adapter.pairs.items():
        scales = checkpoint.settings.get(scales_key(weight), list, [])
        tensors |= zip(pair_names(weight, len(scales)), (pair.a, pair.b))
        settings[scales_key(weight)] = [*scales, scale * pair.scale]
    return checkpoint.with_settings(settings, tensors=tensors)


def scales_key(weight: str) -> str:
    """The setting that lists a scale for each adapter of this weight."""
    return f"lora.{weight}"


def pair_names(weight: str, index: int) -> tuple[str, str]:
    return f"{weight}.lora_a.{index}", f"{weight}.lora_b.{index}"


def _read_gguf(path: Path, architecture: str) -> dict[str, Pair]:
    metadata, tensors = gguf.read(path)
    wanted = {"general.type": "adapter", "adapter.type": "lora"}
    for key, value in (wanted | {"general.architecture": architecture}).items():
        if metadata.get(key, str, "") != value:
            raise metadata.error(key, f"an adapter of this model has {value!r}")
    metadata.allow_only("adapter.alora.invocation_tokens")
    alpha = metadata.get("adapter.lora.alpha", float, 0.0) and metadata.positive(
        "adapter.lora.alpha"
    )
    pairs = _paired(tensors, re.compile(r"(.+\.weight)\.lora_([ab])"))
    return {name: Pair(a, b, alpha / a.shape[0] or 1.0) for name, (a, b) in pairs.items()}


def _read_peft(folder: Path, modules: Mapping[str, str]) -> dict[str, Pair]:
    config = Settings(folder / ADAPTER, read_json(folder / ADAPTER))
    config.allow_only("peft_type", "LORA")
    for key in _VARIANTS:
        config.allow_only(key, False, [])
    # The others, such as PiSSA, change the base weights as they start.
    config.allow_only("init_lora_weights", True, False, "gaussian", "eva", "orthogonal")
    file = next((folder / x for x in _WEIGHTS if (folder / x).exists()), folder / _WEIGHTS[0])
    stems, pairs = {own: stem for stem, own in modules.items()}, dict[str, Pair]()
    for module, (a, b) in _paired(weight_files.read(file), _PEFT_NAME).items():
        if _OTHER_PART.match(module):
            continue
        layer = _LAYER.fullmatch(module)
        if layer is None or layer[2] not in stems:
            raise a.error(f"adapts none of {', '.join(stems)}; merge the adapter into its model")
        divisor = math.sqrt(a.shape[0]) if config.get("use_rslora", bool, False) else a.shape[0]
        name = f"blk.{int(layer[1])}.{stems[layer[2]]}.weight"
        if name in pairs:
            raise a.error(f"has the same place as {pairs[name].a.name!r}")
        pairs[name] = Pair(a, b, _alpha(config, module) / divisor)
    return pairs


def _alpha(config: Settings, module: str) -> float:
    """PEFT's patterns are regular expressions. Only plain names are run, as any may hang."""
    alphas = config.section("alpha_pattern")
    for key in config.get("alpha_pattern", dict, {}):
        if not re.fullmatch(r"\^?(\w|\\?\.)+", key):
            raise config.error("alpha_pattern", "ggpy supports only the names of modules")
        if re.fullmatch(rf"(.*\.)?{key}", module):
            return alphas.positive(key)
    return config.positive("lora_alpha", 8.0)


def _paired(
    tensors: Tensors, form: re.Pattern[str]
) -> dict[str, tuple[StoredTensor, StoredTensor]]:
    halves: dict[str, Tensors] = {}
    for name, tensor in tensors.items():
        found = form.fullmatch(name)
        if found is None or len(tensor.shape) != 2 or not all(tensor.shape):
            raise tensor.error(
                "is no LoRA matrix of a linear layer; merge the adapter into its model"
            )
        halves.setdefault(found[1], {})[found[2].lower()] = tensor
    for own in halves.values():
        if len(own) == 1:
            raise next(iter(own.values())).error("lacks the other matrix of its pair")
    return {name: (own["a"], own["b"]) for name, own in halves.items()}
