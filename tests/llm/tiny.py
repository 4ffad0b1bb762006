"""Tiny random models, and their logits from plain float64 NumPy."""

import json

import numpy as np

from tests.formats.writers import write_folder, write_gguf

VOCABULARY = 264  # the bytes, and eight more
TOKENS = np.random.default_rng(5).integers(0, 256, 40).tolist()
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


class Weights(dict):
    """At a scale that keeps activations near 1, so that every branch reaches the logits."""

    def __init__(self):
        self.random = np.random.default_rng(0)

    def add_matrix(self, name, rows, columns):
        self[f"{name}.weight"] = self.normal((rows, columns), 0, columns**-0.5)

    def add_head(self, width):
        self.add_matrix("output", VOCABULARY, width)
        self["output.weight"][128:256] = 0  # so that it writes ASCII, and not broken UTF-8

    def add_vector(self, name, shape, mean=0.0):
        self[name] = self.normal(shape, mean, 0.3)

    def normal(self, shape, mean, deviation):
        return self.random.normal(mean, deviation, shape).astype(np.float32)


def llama(heads=4, kv_heads=2, head_size=16, tied=False, biases=False, **changes):
    """GGUF's settings and tensors."""
    width, hidden = 64, 96
    settings = {
        "context_length": 2048,
        "block_count": 2,
        "embedding_length": width,
        "feed_forward_length": hidden,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_size,
        "attention.layer_norm_rms_epsilon": 1e-3,
        "rope.freq_base": 500.0,
    }
    weights = Weights()
    weights.add_matrix("token_embd", VOCABULARY, width)
    weights.add_vector("output_norm.weight", width, 1)
    if not tied:
        weights.add_head(width)
    for block in ("blk.0", "blk.1"):
        weights.add_vector(f"{block}.attn_norm.weight", width, 1)
        weights.add_vector(f"{block}.ffn_norm.weight", width, 1)
        for name, rows, columns in [
            ("attn_q", heads * head_size, width),
            ("attn_k", kv_heads * head_size, width),
            ("attn_v", kv_heads * head_size, width),
            ("attn_output", width, heads * head_size),
            ("ffn_gate", hidden, width),
            ("ffn_up", hidden, width),
            ("ffn_down", width, hidden),
        ]:
            weights.add_matrix(f"{block}.{name}", rows, columns)
            if biases:
                weights.add_vector(f"{block}.{name}.bias", rows)
    return settings | changes, weights


def llama_logits(settings, weights, tokens, neox=False):
    size, count = settings["attention.key_length"], len(tokens)
    group = settings["attention.head_count"] // settings["attention.head_count_kv"]
    turned = settings.get("rope.dimension_count", size)
    frequencies = settings["rope.freq_base"] ** -(np.arange(0, turned, 2) / turned)
    frequencies /= weights.get("rope_freqs.weight", 1) * settings.get("rope.scaling.factor", 1)
    rotation = np.exp(1j * np.arange(count)[:, None, None] * frequencies)
    real = np.arange(turned // 2) * (1 if neox else 2)
    imaginary = real + (turned // 2 if neox else 1)

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(name, x):
        mean = np.mean(x * x, -1, keepdims=True) + settings["attention.layer_norm_rms_epsilon"]
        return x / np.sqrt(mean) * weights[f"{name}.weight"]

    x = weights["token_embd.weight"][tokens].astype(np.float64)
    for block in ("blk.0", "blk.1"):
        y = norm(f"{block}.attn_norm", x)
        q, k, v = (linear(f"{block}.attn_{n}", y).reshape(count, -1, size) for n in "qkv")
        for each in (q, k):
            pairs = (each[..., real] + 1j * each[..., imaginary]) * rotation
            each[..., real], each[..., imaginary] = pairs.real, pairs.imag
        k, v = (each.repeat(group, 1).transpose(1, 0, 2) for each in (k, v))
        odds = np.tril(np.exp(q.transpose(1, 0, 2) @ k.transpose(0, 2, 1) / np.sqrt(size)))
        mixed = odds / odds.sum(-1, keepdims=True) @ v
        x = x + linear(f"{block}.attn_output", mixed.transpose(1, 0, 2).reshape(count, -1))
        y = norm(f"{block}.ffn_norm", x)
        gate, up = linear(f"{block}.ffn_gate", y), linear(f"{block}.ffn_up", y)
        x = x + linear(f"{block}.ffn_down", gate / (1 + np.exp(-gate)) * up)
    return linear("output" if "output.weight" in weights else "token_embd", norm("output_norm", x))


def rwkv7(head_size=32):
    width = 64
    settings = {"block_count": 2, "embedding_length": width, "wkv.head_size": head_size}
    weights = Weights()
    weights.add_matrix("token_embd", VOCABULARY, width)
    weights.add_head(width)
    norms = ["token_embd_norm", "output_norm"]
    for block in ("blk.0", "blk.1"):
        time, channel = f"{block}.time_mix", f"{block}.channel_mix"
        norms += [f"{block}.attn_norm", f"{block}.attn_norm_2", f"{time}_ln"]
        weights.add_vector(f"{time}_lerp_fused.weight", (6, 1, 1, width), 0.5)
        weights.add_vector(f"{channel}_lerp_k.weight", width, 0.5)
        for name, mean in {"w0": -2, "a0": 0, "v0": 0, "k_k": 1, "k_a": 1, "r_k": 0}.items():
            weights.add_vector(f"{time}_{name}.weight", width, mean)
        for name, rank in {"w": 8, "a": 16, "v": 12, "g": 32}.items():
            weights.add_matrix(f"{time}_{name}1", rank, width)
            weights.add_matrix(f"{time}_{name}2", width, rank)
        for name in ("receptance", "key", "value", "output"):
            weights.add_matrix(f"{time}_{name}", width, width)
        weights.add_matrix(f"{channel}_key", 96, width)
        weights.add_matrix(f"{channel}_value", width, 96)
    for name in norms:
        weights.add_vector(f"{name}.weight", width, 1)
        weights.add_vector(f"{name}.bias", width)
    return settings, weights


def rwkv7_logits(settings, weights, tokens):
    size = settings["wkv.head_size"]

    def weight(name):
        return weights[f"{name}.weight"].astype(np.float64).squeeze()

    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    def norm(name, x, eps=1e-5):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)
        return x.ravel() * weight(name) + weights[f"{name}.bias"]

    def low_rank(name, x, activation=np.positive):
        return weight(f"{name}2") @ activation(weight(f"{name}1") @ x)

    memory, logits = {}, []
    for token in tokens:
        x, first_value = norm("token_embd_norm", weight("token_embd")[token]), None
        for block in ("blk.0", "blk.1"):
            time, channel = f"{block}.time_mix", f"{block}.channel_mix"
            y, mixes = norm(f"{block}.attn_norm", x), weight(f"{time}_lerp_fused")
            xr, xw, xk, xv, xa, xg = (1 - mixes) * y + mixes * memory.get(time, 0)
            memory[time] = y
            r = weight(f"{time}_receptance") @ xr
            k, v = weight(f"{time}_key") @ xk, weight(f"{time}_value") @ xv
            w = weight(f"{time}_w0") + low_rank(f"{time}_w", xw, np.tanh)
            w = np.exp(-sigmoid(w) / np.sqrt(np.e))
            a = sigmoid(weight(f"{time}_a0") + low_rank(f"{time}_a", xa))
            if first_value is None:
                first_value = v
            v = v + (first_value - v) * sigmoid(weight(f"{time}_v0") + low_rank(f"{time}_v", xv))
            removal = k * weight(f"{time}_k_k")
            k = k * (1 + (a - 1) * weight(f"{time}_k_a"))
            bonus = (r * k * weight(f"{time}_r_k")).reshape(-1, size).sum(-1).repeat(size) * v
            r, w, k, v, a, removal = (e.reshape(-1, size, 1) for e in (r, w, k, v, a, removal))
            removal = removal / np.linalg.norm(removal, axis=1, keepdims=True)
            state = memory.get(block, np.zeros((len(r), size, size)))
            memory[block] = state * w.mT - state @ removal @ (removal * a).mT + v @ k.mT
            out = norm(f"{time}_ln", (memory[block] @ r)[..., 0], 64e-5) + bonus
            x = x + weight(f"{time}_output") @ (out * low_rank(f"{time}_g", xg, sigmoid))

            y, mix = norm(f"{block}.attn_norm_2", x), weight(f"{channel}_lerp_k")
            hidden = weight(f"{channel}_key") @ ((1 - mix) * y + mix * memory.get(channel, 0))
            memory[channel] = y
            x = x + weight(f"{channel}_value") @ np.maximum(hidden, 0) ** 2
        logits.append(weight("output") @ norm("output_norm", x))
    return np.array(logits)


def write(folder, architecture):
    """The path of a GGUF file, and a function from tokens to its true logits."""
    make, logits = {"llama": (llama, llama_logits), "rwkv7": (rwkv7, rwkv7_logits)}[architecture]
    settings, weights = make()
    path = write_gguf(folder / f"{architecture}.gguf", architecture, settings, weights)
    return path, lambda tokens: logits(settings, weights, tokens)


def write_llama_folder(folder, settings, weights, **changes):
    """As transformers would save it, so its true logits are those with `neox=True`."""
    renames = {
        "blk.": "model.layers.",
        "token_embd": "model.embed_tokens",
        "output_norm": "model.norm",
        "attn_norm": "input_layernorm",
        "ffn_norm": "post_attention_layernorm",
        "attn_output": "self_attn.o_proj",
        "output": "lm_head",
        **{f"attn_{name}.": f"self_attn.{name}_proj." for name in "qkv"},
        **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    }
    tensors = {}
    for name, tensor in weights.items():
        for old, new in renames.items():
            name = name.replace(old, new)
        tensors[name] = tensor
    config = {
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "num_hidden_layers": 2,
        "hidden_size": settings["embedding_length"],
        "intermediate_size": settings["feed_forward_length"],
        "num_attention_heads": settings["attention.head_count"],
        "num_key_value_heads": settings["attention.head_count_kv"],
        "head_dim": settings["attention.key_length"],
        "rms_norm_eps": settings["attention.layer_norm_rms_epsilon"],
        "rope_theta": settings["rope.freq_base"],
        "tie_word_embeddings": "output.weight" not in weights,
    }
    return write_folder(folder, config | changes, tensors)


def write_tokenizer(folder, template=TEMPLATE):
    """SentencePiece's conventions: "▁" is a space, rare text falls back to bytes, <s> leads."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    vocabulary |= {text: 256 + n for n, text in enumerate(["▁", "a", "b", "▁a", "▁b", "<unk>"])}
    special = {"<s>": 262, "</s>": 263}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    start = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    tokenizer = {
        "version": "1.0",
        "truncation": {"max_length": 3, "stride": 0, "strategy": "LongestFirst"},
        "added_tokens": [
            {"id": token, "content": text, "special": True, **flags}
            for text, token in special.items()
        ],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, first],
            "pair": [start, first, second],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [262], "tokens": ["<s>"]}},
        },
        "decoder": {
            "type": "Sequence",
            "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ],
        },
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "unk_token": "<unk>",
            "vocab": vocabulary | special,
            "merges": ["▁ a", "▁ b"],
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
