"""Converts a model that ggpy loads to a GGUF file that llama.cpp loads."""

import dataclasses
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np

import ggpy as gg
from ggpy.formats import gguf_writer
from ggpy.formats.gguf import MAGIC
from ggpy.llm import reading, registry
from ggpy.llm.checkpoint import generation, hub_names, quantised, transformers
from ggpy.llm.checkpoint.base import Checkpoint
from ggpy.llm.checkpoint.gguf_file import STOP_LIST
from ggpy.llm.convert import importance, mixes, tensor_types
from ggpy.llm.convert.encoding import Encoder
from ggpy.llm.layers.architecture import Build, Weight, Weights
from ggpy.llm.layers.loader import Loader
from ggpy.llm.tokenizer.readers import gguf_metadata, search
from ggpy.llm.tokenizer.vocabulary import Vocabulary
from ggpy.system.files import check_replaceable, user_path

_log = logging.getLogger("ggpy.convert")

Location = str | os.PathLike[str]

_STALE_KEYS = ("split.", "general.alignment")


class Inventory(Loader):
    """Records the weights that `build` asks for, so that export needs no list of its own."""

    def __init__(self, checkpoint: Checkpoint, mtp: bool = False) -> None:
        super().__init__(checkpoint, exact=True, mtp=mtp)
        self.weights: Weights = {}

    def matrix(self, name: str, *shape: int | None) -> gg.Tensor:
        stored = self._take_matrix(name, shape)
        self.weights[name] = Weight(stored, is_matrix=True)
        return gg.input(name, stored.shape)

    def array(self, name: str, *shape: int) -> np.ndarray:
        self.weights[name] = Weight(self._take(name), is_matrix=False)
        return super().array(name, *shape)


def convert(
    source: Location,
    target: Location | None = None,
    outtype: str = "auto",
    tokenizer: Location | None = None,
    report: Callable[[int, int], None] = lambda done, total: None,
    imatrix: Location | None = None,
    backend: str | Sequence[str] | None = None,
) -> Path:
    """Returns the path written: `target`, in which "{ftype}" stands for the type."""
    if imatrix is not None and outtype not in mixes.MIXES:
        raise gg.Error(f"an importance matrix needs one of the types {', '.join(mixes.MIXES)}")
    measured = importance.read(user_path(imatrix)) if imatrix is not None else {}
    checkpoint, build = reading.open_checkpoint(source)
    if not checkpoint.is_gguf:
        checkpoint = dataclasses.replace(checkpoint, tensors=quantised.unsorted(checkpoint.tensors))
    architecture = checkpoint.architecture
    built_in = registry.built_in()
    exports = {name: each.export for name, each in built_in.items() if each.export}
    if architecture in registry.registered and not checkpoint.is_gguf:  # it keeps its own names
        exports.pop(architecture, None)
    if architecture not in exports:
        raise gg.FileError(
            f"{source}: {architecture} has no GGUF form, as its architecture declares no export; "
            f"ggpy converts {', '.join(sorted(exports))}"
        )
    inventory = Inventory(checkpoint)
    size = build(inventory).vocabulary
    inventory.finish()
    name, weights = _name(source), inventory.weights
    try:
        checkpoint, weights = _with_mtp(checkpoint, build)
    except gg.FileError as error:
        _log.warning("the file will not draft with its MTP head: %s", error)
    taken = set(map(checkpoint.stored_name, weights))
    for key, stored in checkpoint.tensors.items():
        if key not in taken:  # llama.cpp may want what ggpy skips
            weights[key] = Weight(stored, len(stored.shape) > 1 and key.endswith(".weight"))
    settings = exports[architecture](checkpoint, weights)
    values = checkpoint.settings.values
    if checkpoint.is_gguf:
        metadata = {key: values[key] for key in values if not key.startswith(_STALE_KEYS)}
    else:
        settings = {**values, "vocab_size": size, **settings}
        metadata = {"general.architecture": architecture, "general.name": name}
    of_tokenizer = {x: settings.pop(x) for x in list(settings) if x.startswith("tokenizer.")}
    metadata |= {f"{architecture}.{key}": value for key, value in settings.items()}
    if not checkpoint.is_gguf:
        metadata |= generation.metadata(checkpoint)
        metadata["general.sampling.stop_strings"] = list(generation.stop_texts(checkpoint))

    is_auto = outtype == "auto"
    f32_matrices = built_in[architecture].f32_matrices
    if outtype in mixes.MIXES:
        model = mixes.Model.of(metadata, has_imatrix=imatrix is not None)
        entries = mixes.choose_types(weights, outtype, f32_matrices, model)
    else:
        outtype, entries = tensor_types.choose_types(weights, outtype, f32_matrices)
    if not is_auto:
        metadata = {key: metadata[key] for key in metadata if not key.startswith("quantize.")}
    if imatrix is not None:
        metadata["quantize.imatrix.file"] = user_path(imatrix).name
        metadata["quantize.imatrix.entries_count"] = len(measured)
        measured = importance.of_entries(user_path(imatrix), measured, entries)
    if not is_auto or outtype in ("f16", "bf16") or "general.file_type" not in metadata:
        metadata["general.file_type"] = tensor_types.file_type(outtype)
    metadata["general.quantization_version"] = gguf.GGML_QUANT_VERSION

    path = user_path(target or ".")
    if os.path.isdir(path) or os.fspath(target or "").endswith(("/", os.sep)):
        path /= f"{name}-{{ftype}}.gguf"
    path = Path(str(path).replace("{ftype}", outtype))
    sources = {tensor.path for tensor in checkpoint.tensors.values()} | {checkpoint.path}
    sources |= {user_path(each) for each in (tokenizer, imatrix) if each}
    check_replaceable(path, "a GGUF file", MAGIC, sources)

    if tokenizer is not None or not gguf_metadata.has_tokenizer(checkpoint.settings):
        metadata = {key: metadata[key] for key in metadata if not key.startswith("tokenizer.")}
        metadata |= _tokenizer_metadata(checkpoint, tokenizer, size)
        # The roles have room for three end tokens, and a file with no tokenizer has no roles.
        metadata[STOP_LIST] = sorted(x for x in checkpoint.stop_tokens if 0 <= x < size)
    gguf_writer.write(
        path, metadata | of_tokenizer, entries, Encoder(backend, measured).chunks, report
    )
    return path


def _with_mtp(checkpoint: Checkpoint, build: Build) -> tuple[Checkpoint, Weights]:
    checkpoint = checkpoint.with_mtp()
    inventory = Inventory(checkpoint, mtp=True)
    build(inventory)
    return checkpoint, inventory.weights


def _name(source: Location) -> str:
    if remote := hub_names.parse(source):
        return Path(remote.file).stem if remote.file else Path(remote.repo).name
    path = Path(os.path.abspath(user_path(source)))
    if path.is_file() and transformers.is_weight_file(path):
        return path.parent.name
    return path.stem if path.is_file() else path.name


def _tokenizer_metadata(
    checkpoint: Checkpoint, source: Location | None, size: int
) -> dict[str, Any]:
    found = search.find_vocabulary(checkpoint, source)
    if found is None:
        _log.warning("found no tokenizer, so the file takes only token ids; --tokenizer adds one")
        return {"tokenizer.ggml.model": "none", f"{checkpoint.architecture}.vocab_size": size}
    return _with_ends(found.padded(size), checkpoint.stop_tokens).metadata()


def _with_ends(found: Vocabulary, stop_tokens: frozenset[int]) -> Vocabulary:
    """A model's configuration may name end tokens that its tokenizer does not."""
    marked = {found.roles.get(role) for role in ("eos", "eot", "eom")}
    ends = sorted(token for token in stop_tokens - marked if 0 <= token < len(found.tokens))
    free_roles = [role for role in ("eos", "eot", "eom") if role not in found.roles]
    return dataclasses.replace(found, roles=found.roles | dict(zip(free_roles, ends)))
