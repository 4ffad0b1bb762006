"""RWKV as it is published for transformers: by its authors, and by flash-linear-attention (fla)."""

import dataclasses
import math

from ggpy.formats import pth
from ggpy.formats.encodings import FLOATS
from ggpy.formats.settings import Settings
from ggpy.llm.checkpoint.base import Checkpoint
from ggpy.llm.checkpoint.tensor_names import WRAPPERS, renamed

ARCHITECTURES = {"rwkv": "rwkv4", "rwkv5": "rwkv5", "rwkv6": "rwkv6", "rwkv7": "rwkv7"}

# Their names -> those of training.
_NAMES = [
    (WRAPPERS + r"(rwkv\d?\.)?", ""),
    (r"^embeddings\.", "emb."),
    (r"^layers\.", "blocks."),
    (r"^(blocks\.0\.)?pre_(ln|norm)\.", "blocks.0.ln0."),
    (r"^norm\.", "ln_out."),
    (r"^lm_head\.", "head."),
    (r"\.attn_norm\.", ".ln1."),
    (r"\.ffn_norm\.", ".ln2."),
    (r"\.(attention|attn)\.", ".att."),
    (r"\.feed_forward\.", ".ffn."),
    (r"\.time_mix_([kvrg])[a-z]+$", r".time_mix_\1"),
    (r"\.g_norm\.", ".ln_x."),
    (r"\.r_proj\.", ".receptance."),
    (r"\.k_proj\.", ".key."),
    (r"\.v_proj\.", ".value."),
    (r"\.o_proj\.", ".output."),
    (r"\.x_x$", ".x_rwkvag"),
    # fla's low-rank pairs are linear layers, so with ".weight" they are not transposed again.
    (r"_lora\.lora\.0\.weight$", "1.weight"),
    (r"_lora\.lora\.2\.weight$", "2.weight"),
    (r"_lora\.lora\.2\.bias$", "0"),
]
# The config's name -> GGUF's, for sizes that the tensors tell too.
_SIZES = {
    "vocab_size": "vocab_size",
    "hidden_size": "embedding_length",
    "attention_hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "head_size": "wkv.head_size",
    "head_dim": "wkv.head_size",
}


def translate(checkpoint: Checkpoint) -> Checkpoint:
    config = checkpoint.settings
    config.allow_only("attn")  # fla's layers of softmax attention
    config.allow_only("hidden_act", "sqrelu")
    config.allow_only("norm_first", True)
    config.allow_only("norm_bias", True)
    config.allow_only("head_size_divisor", 8)
    if checkpoint.architecture == "rwkv":  # transformers would not give another to the last norm
        config.allow_only("layer_norm_epsilon", 1e-5)

    raw = renamed(checkpoint.tensors, _NAMES)
    for name, tensor in raw.items():
        if tensor.dtype not in FLOATS or not tensor.shape or 0 in tensor.shape:
            raise tensor.error(f"is {tensor.dtype} of shape {tensor.shape}, but must hold floats")
        if ".ln_x." in name:  # mlx-lm folds this norm by head, and llama.cpp wants it flat
            raw[name] = dataclasses.replace(tensor, shape=(math.prod(tensor.shape),))
    if config.get("tie_word_embeddings", bool, False):
        for name, other in (("emb.weight", "head.weight"), ("head.weight", "emb.weight")):
            if other in raw:
                raw.setdefault(name, raw[other])
    found = pth.translate(checkpoint.path, raw)

    settings = dict(found.settings.values)
    for key, name in _SIZES.items():
        if key in config and name in settings and config.size(key) != settings[name]:
            raise config.error(key, f"the tensors call for {settings[name]}")
    key = "norm_eps" if "norm_eps" in config else "layer_norm_epsilon"
    settings["attention.layer_norm_epsilon"] = config.positive(key, 1e-5)
    return dataclasses.replace(
        checkpoint,
        architecture=found.architecture,
        settings=Settings(config.path, settings),
        tensors=found.tensors,
        stop_tokens=checkpoint.stop_tokens | found.stop_tokens,
    )
