"""The logits of the hybrid models in float64 NumPy, from transformers' tensors and settings."""

import numpy as np


class Part:
    """The weights under a prefix."""

    def __init__(self, config, weights, prefix=""):
        self.config, self.weights, self.prefix = config, weights, prefix

    def under(self, name):
        return Part(self.config, self.weights, f"{self.prefix}{name}.")

    def __contains__(self, name):
        return any(key.startswith(f"{self.prefix}{name}.") for key in self.weights)

    def __getitem__(self, name):
        return self.weights[self.prefix + name].astype(np.float64)

    def linear(self, name, x):
        return x @ self[f"{name}.weight"].T

    def norm(self, name, x, offset=0, eps=None):
        mean = np.mean(x * x, -1, keepdims=True) + (eps or self.config["rms_norm_eps"])
        return x / np.sqrt(mean) * (self[f"{name}.weight"] + offset)

    def swiglu(self, x, gate="gate_proj", up="up_proj", down="down_proj"):
        return self.linear(down, silu(self.linear(gate, x)) * self.linear(up, x))

    def convolve(self, name, x):
        taps = self[f"{name}.weight"][:, 0]
        channels = [np.convolve(column, own[::-1])[: len(x)] for column, own in zip(x.T, taps)]
        return silu(np.transpose(channels))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def silu(x):
    return x * sigmoid(x)


def heads(x, size):
    return x.reshape(len(x), -1, size)


def flat(x):
    return x.reshape(len(x), -1)


def attend(q, k, v):
    k, v = (each.repeat(q.shape[1] // each.shape[1], 1) for each in (k, v))
    odds = np.tril(np.exp(np.einsum("thc,shc->hts", q, k) / np.sqrt(q.shape[-1])))
    return np.einsum("hts,shc->thc", odds / odds.sum(-1, keepdims=True), v)


def delta_rule(q, k, v, log_decay, beta):
    q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    q, k = (x.repeat(v.shape[1] // x.shape[1], 1) for x in (q, k))
    state, out = np.zeros((*v.shape[1:], v.shape[2])), np.empty_like(v)
    for at in range(len(v)):
        state *= np.exp(log_decay[at])[:, :, None]
        error = v[at] - np.einsum("hk,hkv->hv", k[at], state)
        state += np.einsum("h,hk,hv->hkv", beta[at], k[at], error)
        out[at] = np.einsum("hk,hkv->hv", q[at], state) / np.sqrt(v.shape[2])
    return out


def gated_delta_net(part, x):
    size, key_heads = part.config["linear_key_head_dim"], part.config["linear_num_key_heads"]
    if "in_proj_qkvz" in part:
        by_head = part.linear("in_proj_qkvz", x).reshape(len(x), key_heads, -1)
        v, z = np.split(by_head[..., 2 * size :], 2, -1)
        qkv = np.hstack([flat(by_head[..., :size]), flat(by_head[..., size : 2 * size]), flat(v)])
        b, a = map(
            flat, np.split(part.linear("in_proj_ba", x).reshape(len(x), key_heads, -1), 2, 2)
        )
    else:
        qkv, z, b, a = (part.linear(f"in_proj_{name}", x) for name in ("qkv", "z", "b", "a"))
    q, k, v = np.split(heads(part.convolve("conv1d", qkv), size), [key_heads, 2 * key_heads], 1)
    log_decay = -np.exp(part["A_log"]) * np.logaddexp(0, a + part["dt_bias"])
    out = part.norm("norm", delta_rule(q, k, v, log_decay[..., None], sigmoid(b)))
    return part.linear("out_proj", flat(out) * silu(flat(z)))


def rotations(rope, pairs, count):
    frequencies, gain = rope["rope_theta"] ** -(np.arange(pairs) / pairs), 1
    if rope["rope_type"] == "yarn":
        turns = rope["original_max_position_embeddings"] / (2 * np.pi * np.array([32, 1]))
        low, high = pairs * np.log(turns) / np.log(rope["rope_theta"])
        ends = [max(np.floor(low), 0), np.ceil(high)]
        frequencies *= np.interp(np.arange(pairs), ends, [1, 1 / rope["factor"]])
        gain += 0.1 * np.log(rope["factor"])
    return gain * np.exp(1j * np.arange(count)[:, None, None] * frequencies)


def gated_attention(part, x):
    size, rope = part.config["head_dim"], part.config["rope_parameters"]
    q, gate = np.split(heads(part.linear("q_proj", x), 2 * size), 2, -1)
    k, v = (heads(part.linear(f"{name}_proj", x), size) for name in "kv")
    q, k = part.norm("q_norm", q, 1), part.norm("k_norm", k, 1)
    half = int(size * rope["partial_rotary_factor"]) // 2
    for each in (q, k):
        pairs = (each[..., :half] + 1j * each[..., half : 2 * half]) * rotations(rope, half, len(x))
        each[..., :half], each[..., half : 2 * half] = pairs.real, pairs.imag
    return part.linear("o_proj", flat(attend(q, k, v) * sigmoid(gate)))


def kimi_delta_attention(part, x):
    size = part.config["linear_attn_config"]["head_dim"]
    q, k, v = (
        heads(part.convolve(f"{n}_conv1d", part.linear(f"{n}_proj", x)), size) for n in "qkv"
    )
    step, gate = (part.linear(f"{n}_b_proj", part.linear(f"{n}_a_proj", x)) for n in "fg")
    log_decay = -np.exp(part["A_log"][0]) * heads(np.logaddexp(0, step + part["dt_bias"]), size)
    out = delta_rule(q, k, v, log_decay, sigmoid(part.linear("b_proj", x)))
    return part.linear("o_proj", flat(part.norm("o_norm", out)) * sigmoid(gate))


def latent_attention(part, x):
    """With every head's keys and values written out."""
    count, own = part.config["num_attention_heads"], part.config["qk_nope_head_dim"]
    if "q_proj" in part:
        q = part.linear("q_proj", x)
    else:
        q = part.linear(
            "q_b_proj", part.norm("q_a_layernorm", part.linear("q_a_proj", x), eps=1e-6)
        )
    latent, shared = np.split(
        part.linear("kv_a_proj_with_mqa", x), [part.config["kv_lora_rank"]], 1
    )
    both = part.linear("kv_b_proj", part.norm("kv_a_layernorm", latent, eps=1e-6))
    k, v = np.split(both.reshape(len(x), count, -1), [own], -1)
    k = np.concatenate([k, shared[:, None].repeat(count, 1)], -1)
    return part.linear("o_proj", flat(attend(q.reshape(k.shape), k, v)))


def routed(part, x, scores, order, chosen, *names):
    """Every expert's answer, weighted by its share of the chosen scores."""
    weights = scores * (order >= np.sort(order)[:, [-chosen]])
    weights /= weights.sum(-1, keepdims=True)
    answers = (part.under(f"experts.{at}").swiglu(x, *names) for at in range(weights.shape[1]))
    return sum(weight[:, None] * answer for weight, answer in zip(weights.T, answers))


def feed_forward(layer, x):
    config, part = layer.config, layer.under("mlp")
    if "block_sparse_moe" in layer:
        part = layer.under("block_sparse_moe")
        scores = sigmoid(part.linear("gate", x))
        order = scores + part["gate.e_score_correction_bias"]
        out = routed(part, x, scores, order, config["num_experts_per_token"], "w1", "w3", "w2")
        return out * config["routed_scaling_factor"] + part.under("shared_experts").swiglu(x)
    if "experts" not in part:
        return part.swiglu(x)
    scores = np.exp(part.linear("gate", x))
    shared = part.under("shared_expert").swiglu(x) * sigmoid(part.linear("shared_expert_gate", x))
    return routed(part, x, scores, scores, config["num_experts_per_tok"]) + shared


def block(layer, x):
    is_qwen = layer.config["model_type"] != "kimi_linear"
    y, part = layer.norm("input_layernorm", x, is_qwen), layer.under("self_attn")
    if "linear_attn" in layer:
        x = x + gated_delta_net(layer.under("linear_attn"), y)
    elif is_qwen:
        x = x + gated_attention(part, y)
    else:
        x = x + (latent_attention if "kv_b_proj" in part else kimi_delta_attention)(part, y)
    return x + feed_forward(layer, layer.norm("post_attention_layernorm", x, is_qwen))


def hidden_states(root, tokens):
    x = root["model.embed_tokens.weight"][tokens]
    for index in range(root.config["num_hidden_layers"]):
        x = block(root.under(f"model.layers.{index}"), x)
    return root.norm("model.norm", x, root.config["model_type"] != "kimi_linear")


def output(root, hidden):
    return root.linear("lm_head" if "lm_head" in root else "model.embed_tokens", hidden)


def true_logits(config, weights, tokens):
    root = Part(config, weights)
    return output(root, hidden_states(root, tokens))


def true_draft_logits(config, weights, tokens, count):
    """The MTP head's logits for each of `count` greedy drafts after these tokens."""
    root, tokens, logits = Part(config, weights), list(tokens), []
    mtp = root.under("mtp")
    before = np.pad(hidden_states(root, tokens)[:-1], [(1, 0), (0, 0)])
    table = root[f"{'mtp' if 'embed_tokens' in mtp else 'model'}.embed_tokens.weight"]
    for _ in range(count):
        embedded = mtp.norm("pre_fc_norm_embedding", table[tokens], 1)
        x = mtp.linear("fc", np.hstack([embedded, mtp.norm("pre_fc_norm_hidden", before, 1)]))
        hidden = mtp.norm("norm", block(mtp.under("layers.0"), x), 1)[-1]
        is_own = "shared_head" in mtp
        logits.append(mtp.linear("shared_head.head", hidden) if is_own else output(root, hidden))
        tokens.append(logits[-1].argmax())
        before = np.vstack([before, hidden])
    return np.array(logits)
