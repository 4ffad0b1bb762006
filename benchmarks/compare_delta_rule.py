#!/usr/bin/env python3
"""Time the chunked gated delta rule beside flash-linear-attention's, and check both.

    pip install fla-core torch
    compare_delta_rule.py

Inputs and outputs stay on the device. Vectors are BF16, and gates and states F32. The outputs
and final states are checked against the rule taken token by token in F32.
"""

import argparse
import sys
from functools import partial

import contest
import ml_dtypes
import numpy as np
from contest import Entrant

import ggpy as gg

Operands = dict[str, np.ndarray]


def operands(tokens: int, key_heads: int, heads: int, size: int) -> Operands:
    """As in a model: unit keys and queries, and heads that forget at very different rates."""
    random = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return random.standard_normal((1, *shape), np.float32)

    q, k, v = (normal(tokens, count, size) for count in (key_heads, key_heads, heads))
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    rates = np.geomspace(1e-3, 1, heads, dtype=np.float32)[:, None]
    return {name: x.astype(ml_dtypes.bfloat16) for name, x in zip("qkv", (q, k, v))} | {
        "g": -rates * np.log1p(np.exp(normal(tokens, heads, 1))),
        "beta": 1 / (1 + np.exp(-normal(tokens, heads, 1))),
        "state": normal(heads, size, size) * size**-0.5,
    }


def with_ggpy(given: Operands, backend: str, wide: bool = False, **options: str) -> Entrant:
    states = {name: gg.state(x, "f32" if wide else None) for name, x in given.items()}
    out, state = gg.gated_delta_net(**states, grouped=True)
    return contest.in_place([out if wide else gg.cast(out, "bf16"), state], backend, **options)


def with_fla(given: Operands) -> Entrant:
    import torch
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    q, k, v, g, beta, state = (torch.from_numpy(x.astype("f4")).cuda() for x in given.values())
    call = partial(
        chunk_gated_delta_rule,
        *(x.bfloat16() for x in (q, k, v)),
        g=g[..., 0].contiguous(),
        beta=beta[..., 0].contiguous(),
        initial_state=state.mT.contiguous(),  # its states are [key][value]
        output_final_state=True,
    )

    def results() -> list[np.ndarray]:
        out, final = call()
        return [out.float().cpu().numpy(), final.mT.cpu().numpy()]

    return Entrant(call, torch.cuda.synchronize, results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-b", "--backend", default="cuda")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--key-heads", type=int, default=16)
    parser.add_argument("--heads", type=int, default=32)
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--no-peer", action="store_true", help="time ggpy alone")
    args = parser.parse_args()
    given = operands(args.tokens, args.key_heads, args.heads, args.size)
    exact = with_ggpy(given, args.backend, wide=True, form="recurrent", precision="exact")
    exact.call()
    ours = partial(with_ggpy, given, args.backend)
    makers = {} if args.no_peer else {"flash-linear-attention": partial(with_fla, given)}
    makers["ggpy, chunked"] = partial(ours, form="chunked")
    makers["ggpy, chunked, F32 vectors"] = partial(ours, wide=True, form="chunked")
    makers["ggpy, token by token"] = partial(ours, form="recurrent")
    sys.exit(not contest.run(f"{args.tokens} tokens", makers, exact.results()))


if __name__ == "__main__":
    main()
