"""Renames tensors by rules, and removes the prefixes that differ between programs."""

import re
from collections.abc import Mapping, Sequence

from ggpy.formats.tensors import StoredTensor, Tensors, tensor_error
from ggpy.llm.checkpoint.base import Checkpoint

Rules = Sequence[tuple[str, str]]
"""Regular expressions and their replacements. They apply in turn."""

# What a name may begin with: the modules of a multimodal model, and PyTorch's own wrappers.
WRAPPERS = r"^(?:(?:model|language_model|module|_orig_mod)\.)*"

_DECODER = [
    (WRAPPERS + r"(?=(?:embed_tokens|layers|norm|rotary_emb)\.)", "model."),
    (WRAPPERS + r"(?=(?:lm_head|mtp|visual|vision_tower)\.)", ""),
]
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def renamed(stored: Mapping[str, StoredTensor], rules: Rules) -> Tensors:
    """The tensors under other keys. Each keeps its file's name for it, which errors give."""
    compiled = [(re.compile(pattern), replacement) for pattern, replacement in rules]
    tensors: Tensors = {}
    for name, tensor in stored.items():
        for pattern, replacement in compiled:
            name = pattern.sub(replacement, name)
        if tensors.setdefault(name, tensor) is not tensor:
            raise tensor.error(f"has the same place as {tensors[name].name!r}")
    return tensors


def of_decoder(checkpoint: Checkpoint, is_tied: bool, rules: Rules = ()) -> Tensors:
    """As a causal model of transformers names them. With no head, the embedding serves as one."""
    tensors = {
        name: tensor
        for name, tensor in renamed(checkpoint.tensors, [*_DECODER, *rules]).items()
        if not re.search(r"rotary_emb\.((original_)?inv_freq|(cos|sin)_cached)$", name)
    }  # transformers computes these buffers afresh too
    embedding, head = tensors.get(_EMBEDDING), tensors.get(_HEAD)
    if head is None:
        if not is_tied:
            problem = "is missing, but tie_word_embeddings is False"
            raise tensor_error(checkpoint.path, _HEAD, problem)
    elif embedding is None and is_tied:
        tensors[_EMBEDDING] = tensors.pop(_HEAD)
    elif embedding is not None and _storage(embedding) == _storage(head):
        del tensors[_HEAD]  # a PyTorch archive gives tied weights two names and one storage
    return tensors


def _storage(tensor: StoredTensor) -> tuple[object, ...]:
    return tensor.data.ctypes.data, tensor.dtype, tensor.shape
