"""Tiny random checkpoints of each RWKV version, and the logits of 4 to 6 from float64 NumPy."""

import numpy as np

from tests.llm.tiny import VOCABULARY, Weights

VERSIONS = ["4", "5.1", "5.2", "6", "7"]
WIDTH = 64


def checkpoint(version, heads=2):
    """The parameters as training saves them."""
    weights, row, size = Weights(), (1, 1, WIDTH), WIDTH // heads
    weights.add_matrix("emb", VOCABULARY, WIDTH)
    weights.add_matrix("head", VOCABULARY, WIDTH)
    norms = ["blocks.0.ln0", "ln_out"]
    mix, time_mixes, channel_mixes = {
        "4": ("time_mix", "kvr", "kr"),
        "5.1": ("time_mix", "kvr", "kr"),
        "5.2": ("time_mix", "kvrg", "kr"),
        "6": ("time_maa", "xwkvrg", "kr"),
        "7": ("x", "rwkvag", "k"),
    }[version]
    vectors = {
        "4": {"time_decay": (WIDTH, -1), "time_first": (WIDTH, 0.5)},
        "5.1": {"time_decay": (heads, -1), "time_first": (heads, 0.5)},
        "5.2": {"time_decay": ((heads, size), -1), "time_faaaa": ((heads, size), 0.5)},
        "6": {"time_decay": (row, -1), "time_faaaa": ((heads, size), 0.5)},
        "7": {"w0": (row, -2), "a0": (row, 0), "v0": (row, 0), "r_k": ((heads, size), 0)}
        | {"k_k": (row, 1), "k_a": (row, 1)},
    }[version]
    ranks = {"6": {"time_decay_w": 16}, "7": {"w": 8, "a": 16, "v": 12, "g": 32}}.get(version, {})
    for block in ("blocks.0", "blocks.1"):
        att, ffn = f"{block}.att", f"{block}.ffn"
        norms += [f"{block}.ln1", f"{block}.ln2"] + [f"{att}.ln_x"] * (version != "4")
        for part, letters in ((att, time_mixes), (ffn, channel_mixes)):
            for letter in letters:
                weights.add_vector(f"{part}.{mix}_{letter}", row, 0.5)
        for name, (shape, mean) in vectors.items():
            weights.add_vector(f"{att}.{name}", shape, mean)
        for name, rank in ranks.items():
            weights[f"{att}.{name}1"] = weights.normal((WIDTH, rank), 0, WIDTH**-0.5)
            weights[f"{att}.{name}2"] = weights.normal((rank, WIDTH), 0, rank**-0.5)
        if version == "6":
            weights[f"{att}.time_maa_w1"] = weights.normal((WIDTH, 40), 0, WIDTH**-0.5)
            weights[f"{att}.time_maa_w2"] = weights.normal((5, 8, WIDTH), 0, 0.2)
        for name in ["receptance", "key", "value", "output"] + ["gate"] * (version in ("5.2", "6")):
            weights.add_matrix(f"{att}.{name}", WIDTH, WIDTH)
        weights.add_matrix(f"{ffn}.key", 96, WIDTH)
        weights.add_matrix(f"{ffn}.value", WIDTH, 96)
        if version != "7":
            weights.add_matrix(f"{ffn}.receptance", WIDTH, WIDTH)
    for name in norms:
        weights.add_vector(f"{name}.weight", WIDTH, 1)
        weights.add_vector(f"{name}.bias", WIDTH)
    return dict(weights)


def logits(version, weights, tokens, heads=2):
    """In the form of attention over all the tokens, with no state."""
    w = {name: tensor.astype(np.float64) for name, tensor in weights.items()}
    count = len(tokens)

    def norm(name, x, eps=1e-5):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)
        return x.reshape(count, -1) * w[f"{name}.weight"] + w[f"{name}.bias"]

    def mixed(part, letter, x, offset=0):
        before = np.vstack([np.zeros(WIDTH), x[:-1]])
        if version == "6":
            return x + (before - x) * (w[f"{part}.time_maa_{letter}"][0] + offset)
        return before + (x - before) * w[f"{part}.time_mix_{letter}"][0]

    def project(part, name, x, offsets):
        return mixed(part, name[0], x, offsets.get(name[0], 0)) @ w[f"{part}.{name}.weight"].T

    def time_mix(att, x):
        offsets, decay = {}, w[f"{att}.time_decay"].ravel()
        if version == "6":
            low = np.tanh(mixed(att, "x", x) @ w[f"{att}.time_maa_w1"]).reshape(count, 5, -1)
            offsets = dict(zip("wkvrg", np.einsum("tir,irc->itc", low, w[f"{att}.time_maa_w2"])))
            low = np.tanh(mixed(att, "w", x, offsets["w"]) @ w[f"{att}.time_decay_w1"])
            decay = decay + low @ w[f"{att}.time_decay_w2"]
        k, v, r = (project(att, name, x, offsets) for name in ("key", "value", "receptance"))
        bonus = np.exp(w[f"{att}.time_first"]) if version < "5.2" else w[f"{att}.time_faaaa"]
        if version == "5.1":
            decay, bonus = decay.repeat(WIDTH // heads), bonus.repeat(WIDTH // heads)
        # share[t, s] is how much of token s is left when token t reads it.
        logs, share = np.broadcast_to(-np.exp(decay), k.shape), np.zeros((count, count, WIDTH))
        for t, s in zip(*np.tril_indices(count)):
            share[t, s] = bonus.ravel() if s == t else np.exp(logs[s + 1 : t].sum(0))
        if version == "4":
            odds = share * np.exp(k)
            return (odds * v).sum(1) / odds.sum(1) / (1 + np.exp(-r))
        scores = (r[:, None] * share * k).reshape(count, count, heads, -1).sum(-1)
        out = np.einsum("tsh,shc->thc", scores, v.reshape(count, heads, -1))
        out = norm(f"{att}.ln_x", out, 64e-5)
        if version == "5.1":
            return out
        gate = project(att, "gate", x, offsets)
        return out * gate / (1 + np.exp(-gate))

    x = norm("blocks.0.ln0", w["emb.weight"][tokens])
    for block in ("blocks.0", "blocks.1"):
        att, ffn = f"{block}.att", f"{block}.ffn"
        x = x + time_mix(att, norm(f"{block}.ln1", x)) @ w[f"{att}.output.weight"].T
        k, r = (project(ffn, name, norm(f"{block}.ln2", x), {}) for name in ("key", "receptance"))
        x = x + np.maximum(k, 0) ** 2 @ w[f"{ffn}.value.weight"].T / (1 + np.exp(-r))
    return norm("ln_out", x) @ w["head.weight"].T
