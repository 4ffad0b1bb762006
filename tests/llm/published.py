"""Tiny models in the layouts that their publishers save. Each maker gives the true logits too."""

import json
import re

import numpy as np
from safetensors.numpy import load_file

from tests.llm import hybrids, tiny, tiny_rwkv
from tests.llm.hybrid_logits import true_logits
from tests.llm.tiny import TOKENS

DECODERS = ["llama", *hybrids.CONFIGS]


def decoder(folder, architecture, tied=False):
    """A config, weights by transformers' names, and logits."""
    if architecture != "llama":
        config, weights = hybrids.make(architecture, tie_word_embeddings=tied)
        return config, weights, true_logits(config, weights, TOKENS)
    settings, weights = tiny.llama(tied=tied)
    saved = tiny.write_llama_folder(folder / "usual", settings, weights)
    config = json.loads((saved / "config.json").read_text())
    logits = tiny.llama_logits(settings, weights, TOKENS, neox=True)
    return config, load_file(saved / "model.safetensors"), logits


def renamed(weights, *rules):
    for pattern, replacement in rules:
        weights = {re.sub(pattern, replacement, name): x for name, x in weights.items()}
    return weights


def as_mlx(config, weights):
    """What mlx-lm's `sanitize` makes of a hybrid model's weights, which is what it saves."""
    is_kimi, saved = config["model_type"] == "kimi_linear", {}
    for name, x in weights.items():
        if expert := re.fullmatch(r"(.*)\.experts\.(\d+)\.(\w+)\.weight", name):
            part = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}.get(expert[3], expert[3])
            each = [f"{expert[1]}.experts.{n}.{expert[3]}.weight" for n in range(hybrids.EXPERTS)]
            saved[f"{expert[1]}.switch_mlp.{part}.weight"] = np.stack([weights[n] for n in each])
        elif "kv_b_proj" in name:
            by_head = x.reshape(config["num_attention_heads"], -1, x.shape[-1])
            keys, values = np.split(by_head, [config["qk_nope_head_dim"]], axis=1)
            saved[name.replace("kv_b_proj", "embed_q")] = keys.mT.copy()
            saved[name.replace("kv_b_proj", "unembed_out")] = values.copy()
        elif "conv1d" in name:
            saved[name.replace("_conv1d", "_conv.conv")] = x.mT.copy()
        else:
            is_shifted = name.endswith("norm.weight") and "linear_attn" not in name and not is_kimi
            saved[name] = x + is_shifted
    if config["model_type"].startswith("qwen3_5"):
        return renamed(saved, ("^", "language_model."))
    return renamed(saved, ("block_sparse_moe", "mlp"), (r"gate\.e_score", "e_score"))


def as_ollama(settings, tensors):
    """A layout for `hybrids.write`."""
    heads = settings["attention.head_count_kv"]
    recurrent = settings.pop("attention.recurrent_layers")
    settings["attention.head_count_kv"] = [0 if flag else heads for flag in recurrent]
    del settings["full_attention_interval"]
    if "rope.dimension_sections" in settings:
        hybrids.three_sections(settings, tensors)
        settings["ssm.v_head_reordered"] = True
    for name in [name for name in tensors if name.endswith("ssm_dt.bias")]:
        tensors[name.removesuffix(".bias")] = tensors.pop(name)
    bundled = ["v.blk.0.attn_q.weight", "mm.0.weight", "mtp.fc.weight"]
    tensors |= dict.fromkeys(bundled, np.ones((2, 32), np.float32))


def joined(settings, tensors):
    """A layout for `hybrids.write`: that of llama.cpp's current converter."""
    joins = {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }
    for block in ("blk.0", "blk.2"):
        for whole, parts in joins.items():
            each = [tensors.pop(f"{block}.{part}.weight") for part in parts]
            tensors[f"{block}.{whole}.weight"] = np.concatenate(each)


def rwkv(version):
    """RWKV 4, 5.2 or 6 as its authors publish it for transformers."""
    raw = tiny_rwkv.checkpoint(version)
    words = {"k": "key", "v": "value", "r": "receptance", "g": "gate"}
    weights = renamed(
        raw,
        (r"^emb\.", "embeddings."),
        (r"\.ln0\.", ".pre_ln."),
        (r"\.att\.", ".attention."),
        (r"\.ffn\.", ".feed_forward."),
        (r"time_mix_(.)$", lambda found: f"time_mix_{words[found[1]]}"),
        (r"^(?!head)", "rwkv."),
    )
    config = {"model_type": "rwkv" + version[0].strip("4"), "intermediate_size": 96}
    config |= {"vocab_size": tiny.VOCABULARY, "hidden_size": 64, "num_hidden_layers": 2}
    return config, weights, tiny_rwkv.logits(version, raw, TOKENS)


def fla(saver="fla"):
    """RWKV-7 as flash-linear-attention saves it ("fla", or "early fla"), or as "mlx-lm" does."""
    settings, stored = tiny.rwkv7()
    weights = renamed(
        {name: x for name, x in stored.items() if not re.match(r"blk\.0\.time_mix_v\d", name)},
        ("token_embd_norm", "model.layers.0.pre_norm"),
        ("token_embd", "model.embeddings"),
        ("output_norm", "model.norm"),
        ("^output", "lm_head"),
        ("blk", "model.layers"),
        ("attn_norm_2", "ffn_norm"),
        ("time_mix_(?:(r)eceptance|(k)ey|(v)alue|(o)utput)", r"attn.\1\2\3\4_proj"),
        (r"time_mix_(.)0\.weight", r"attn.\1_lora.lora.2.bias"),
        (r"time_mix_(.)1", r"attn.\1_lora.lora.0"),
        (r"time_mix_(.)2", r"attn.\1_lora.lora.2"),
        ("time_mix_ln", "attn.g_norm"),
        (r"time_mix_(._.)\.weight", r"attn.\1"),
        (r"channel_mix_lerp_k\.weight", "ffn.x_k"),
        ("channel_mix_", "ffn."),
    )
    for layer in ("model.layers.0", "model.layers.1"):
        for name in ["r_k"] + ["k_k", "k_a", "g_norm.weight", "g_norm.bias"] * (saver == "mlx-lm"):
            weights[f"{layer}.attn.{name}"] = weights[f"{layer}.attn.{name}"].reshape(2, 32)
        mixes = weights.pop(f"{layer}.time_mix_lerp_fused.weight")
        is_packed = saver == "early fla"
        each = {"x": mixes.reshape(6, -1)} if is_packed else dict(zip("rwkvag", mixes))
        weights |= {f"{layer}.attn.x_{letter}": x for letter, x in each.items()}
    config = {"model_type": "rwkv7", "hidden_size": 64, "num_hidden_layers": 2, "head_dim": 32}
    config |= {"attn": None, "hidden_act": "sqrelu", "norm_eps": 1e-5, "value_dim": [64, 64]}
    return config, weights, tiny.rwkv7_logits(settings, stored, TOKENS)
