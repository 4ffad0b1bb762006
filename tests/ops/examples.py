"""A few calls of each op, with the options that change how it is computed."""

from typing import NamedTuple

import numpy as np

import ggpy as gg

_random = np.random.default_rng(0)


def normal(*shape, scale=1.0):
    return (_random.standard_normal(shape) * scale).astype(np.float32)


def uniform(low, high, *shape):
    return _random.uniform(low, high, shape).astype(np.float32)


def ids(*values):
    return np.array(values, np.int32)


def below(stop, *shape):
    return _random.integers(0, stop, shape, np.int32)


def causal(tokens, keys):
    distance = np.arange(keys) - np.arange(keys - tokens, keys)[:, None]
    return np.where(distance > 0, -np.inf, distance / 4).astype(np.float32)


class Example(NamedTuple):
    function: object
    arrays: tuple

    def graph(self):
        """The outputs, as a list, and the inputs by name."""
        types = {"float32": "f32", "float16": "f16", "int32": "i32"}
        inputs = {f"x{at}": array for at, array in enumerate(self.arrays)}
        leaves = [gg.input(name, x.shape, types[x.dtype.name]) for name, x in inputs.items()]
        results = self.function(*leaves)
        return list(results) if isinstance(results, tuple) else [results], inputs


def call(function, *arrays, **keywords):
    return Example(lambda *tensors: function(*tensors, **keywords), arrays)


def pooled(function, *arrays, **keywords):
    """Two sequences in a pool of slots, the second with padding."""
    return Example(
        lambda slots, lengths, *tensors: function(
            *tensors, slots=slots, lengths=lengths, **keywords
        ),
        (ids(2, 0), ids(5, 2), *arrays),
    )


UNARY = [
    *("abs", "sgn", "neg", "step", "floor", "ceil", "trunc", "round", "sqr", "relu", "elu"),
    *("hardsigmoid", "hardswish", "exp", "expm1", "sin", "cos", "tanh", "sigmoid", "silu"),
    *("softplus", "gelu", "gelu_quick", "gelu_erf"),
]
GLUS = ["reglu", "geglu", "geglu_erf", "geglu_quick", "swiglu"]
YARN = {"freq_scale": 0.25, "ext_factor": 0.8, "attn_factor": 1.3, "n_ctx_orig": 512}

ROWS = normal(3, 37, scale=3)
ROWS[0, :8] = 0, 0.5, -0.5, 1.5, 2.5, -2.5, 0.49999997, -3
OTHER_ROWS = normal(3, 37, scale=3)
TIED = np.array([[1, np.nan, 3, 3, -np.inf, np.inf, np.nan, 1, 0, -0.0], [np.nan] * 10], np.float32)
IMAGES = normal(2, 3, 9, 8)
HEADS = normal(2, 5, 3, 16)
TRIANGULAR = normal(2, 6, 6, scale=0.3) + 2 * np.eye(6, dtype=np.float32)
PAGES = normal(2, 5, 4, 2, 8)
SCORES = normal(2, 6, 3, 11)
QKV = normal(2, 6, 3, 16), normal(2, 2, 11, 16), normal(2, 2, 11, 16)
CACHES = [np.stack([x[1], np.full_like(x[0], np.nan), x[0]]) for x in QKV[1:]]
for _cache in CACHES:
    _cache[2, :, 5:] = _cache[0, :, 2:] = np.nan


def vectors(count, heads=4, size=16):
    return [normal(2, 5, heads, size, scale=0.3) for _ in range(count)]


def decays(size=16):
    return uniform(0.3, 1, 2, 5, 4, size)


def delta_operands(key_heads, gate, slots):
    gates = np.log(decays(gate)), decays(1)
    return *vectors(2, key_heads), *vectors(1), *gates, normal(slots, 4, 16, 16)


def scan_operands(rates):
    steps = normal(2, 5, 4), -uniform(0.1, 2, 4, rates)
    return normal(3, 4, 3, 8), *vectors(1, size=3), *steps, *vectors(2, heads=2, size=8)


EXAMPLES = {
    **{name: call(getattr(gg, name), ROWS) for name in UNARY},
    **{name: call(getattr(gg, name), np.abs(OTHER_ROWS)) for name in ("sqrt", "log")},
    **{
        name: call(getattr(gg, name), ROWS, OTHER_ROWS[0])
        for name in ("add", "sub", "mul", "div", "maximum", "less", "fmod")
    },
    **{name: call(getattr(gg, name), ROWS, OTHER_ROWS) for name in GLUS},
    "erf": call(gg.erf, ROWS),
    "pow": call(gg.pow, np.abs(ROWS), OTHER_ROWS),
    "pow by whole numbers": call(gg.pow, ROWS, np.abs(OTHER_ROWS).round()),
    "equal": call(gg.equal, below(3, 4, 9), below(3, 9)),
    "where": call(gg.where, below(2, 3, 1), ROWS, OTHER_ROWS[0]),
    "where of integers": call(gg.where, ROWS.round(), below(2**30, 37), below(2**30, 3, 1)),
    "sqr of integers": call(gg.sqr, ids(3, 100_000)),
    "scale": call(gg.scale, ROWS, s=0.3, b=2),
    "clamp": call(gg.clamp, ROWS, low=-1, high=2),
    "leaky_relu": call(gg.leaky_relu, ROWS, slope=0.1),
    "xielu": call(gg.xielu, ROWS, alpha_n=0.8, alpha_p=-0.3, beta=0.5, eps=-1e-6),
    "geglu swapped": call(gg.geglu, normal(3, 38), swapped=True),
    "swiglu_oai": call(gg.swiglu_oai, ROWS, OTHER_ROWS, alpha=1.5, limit=2),
    "swiglu_clamp": call(gg.swiglu_clamp, ROWS, OTHER_ROWS, limit=2),
    "cont": call(lambda x: gg.cont(x.T), ROWS),
    "cpy": call(lambda x: gg.cpy(x, np.zeros((37, 3), np.float16)), ROWS),
    "concat": call(gg.concat, ROWS, OTHER_ROWS[:2], axis=0),
    "repeat": call(gg.repeat, ROWS, shape=(2, 6, 74)),
    "get_rows": call(gg.get_rows, ROWS, ids(2, 0, 2, 1)),
    "set_rows": call(gg.set_rows, ROWS, OTHER_ROWS[:2], ids(2, 0)),
    "add_id": call(gg.add_id, normal(4, 2, 37), ROWS, below(3, 4, 2)),
    "arange": call(lambda: gg.arange(0.5, 30, 0.75)),
    "arange of integers": call(lambda: gg.arange(2**24 + 9, 2**24, -2, "i32")),
    "fill": call(gg.fill, ROWS, value=2.5),
    "pad": call(gg.pad, IMAGES, widths=[1, (2, 0), (1, 3)]),
    "pad in a circle": call(gg.pad, IMAGES.astype(np.float16), widths=[(2, 1), 3], circular=True),
    "diag": call(gg.diag, normal(2, 1, 5)),
    "tri": call(gg.tri, IMAGES, part="lower"),
    "set": call(gg.set, IMAGES, normal(2, 3, 4), index=np.s_[1, 1:, 2:5, 3:7]),
    "set in steps": call(gg.set, IMAGES, normal(3), index=np.s_[..., None, 1::3, ::-3]),
    "sum": call(lambda x: gg.sum(x.T), ROWS),
    **{name: call(getattr(gg, name), ROWS) for name in ("sum_rows", "max_rows", "mean", "cumsum")},
    **{name: call(getattr(gg, name), ROWS, eps=0.1) for name in ("norm", "rms_norm", "l2_norm")},
    "group_norm": call(gg.group_norm, normal(2, 6, 3, 5), n_groups=3, eps=0.1),
    "group_norm uneven": call(gg.group_norm, normal(2, 7, 3, 5), n_groups=3, eps=0.1),
    "argmax": call(gg.argmax, ROWS),
    "argmax of ties": call(gg.argmax, TIED),
    "argsort": call(gg.argsort, OTHER_ROWS),
    "argsort of ties": call(lambda x: (gg.argsort(x), gg.argsort(x, "desc")), TIED),
    "top_k": call(gg.top_k, OTHER_ROWS, k=5),
    "soft_max": call(
        lambda x, mask, sinks: gg.soft_max(x, mask, 0.7, 8.0, sinks),
        SCORES,
        causal(3, 11),
        normal(6),
    ),
    "mul_mat": call(gg.mul_mat, normal(2, 7, 19), normal(4, 5, 19)),
    "out_prod": call(gg.out_prod, normal(2, 5, 7), normal(4, 5, 9)),
    "mul_mat_id": call(gg.mul_mat_id, normal(5, 7, 19), normal(6, 2, 19), below(5, 6, 4)),
    "mul_mat_id of one token": call(gg.mul_mat_id, normal(5, 7, 32), normal(1, 32), ids(4, 1)),
    "solve_tri": call(gg.solve_tri, TRIANGULAR, normal(2, 6, 4)),
    "im2col": call(gg.im2col, normal(4, 3, 2, 3), IMAGES, s0=2, s1=1, p0=1, p1=2, d0=1, d1=3),
    "im2col in 1-D": call(gg.im2col, normal(4, 3, 3), IMAGES[:, :, 0], s0=2, p0=1, is_2d=False),
    "pool_2d max": call(gg.pool_2d, IMAGES, mode="max", k0=3, k1=2, s0=2, s1=1, p0=1, p1=0),
    "pool_2d avg": call(gg.pool_2d, IMAGES, mode="avg", k0=2, k1=3, s0=1, s1=2, p0=0, p1=1),
    "im2col_3d": call(gg.im2col_3d, normal(1, 2, 2, 3, 2), IMAGES[None], s0=2, p1=1, d1=2, p2=1),
    "conv_1d": call(gg.conv_1d, normal(5, 16, 3), normal(2, 16, 11), s0=2, p0=1),
    "conv_2d": call(gg.conv_2d, normal(4, 3, 2, 3), IMAGES, s0=2, p0=1, p1=2, d1=3),
    "conv_3d": call(gg.conv_3d, normal(3, 2, 2, 3, 2), IMAGES[None], s1=2, p2=1, d0=2),
    "conv_2d_dw": call(gg.conv_2d_dw, normal(3, 1, 2, 3), IMAGES, s0=2, p0=1, p1=2, d1=3),
    "conv_transpose_1d": call(gg.conv_transpose_1d, normal(3, 4, 5), IMAGES[:1, :, 0], s0=2),
    "conv_transpose_2d": call(gg.conv_transpose_2d, normal(3, 4, 2, 3), IMAGES[:1], stride=2),
    "col2im_1d": call(gg.col2im_1d, normal(7, 15), s0=2, oc=3, p0=1),
    "pool_1d max": call(gg.pool_1d, IMAGES, mode="max", k0=3, s0=2, p0=1),
    "pool_1d avg": call(gg.pool_1d, IMAGES, mode="avg", k0=3, s0=2, p0=1),
    "upscale": call(gg.upscale, IMAGES, factor=3),
    "interpolate nearest": call(gg.interpolate, IMAGES, shape=(4, 5, 13)),
    "interpolate linear": call(gg.interpolate, IMAGES, shape=(5, 13), mode="linear"),
    "interpolate antialias": call(gg.interpolate, IMAGES, shape=(4, 3), mode=1, antialias=True),
    "interpolate cubic": call(
        gg.interpolate, IMAGES, shape=(14, 5), mode="cubic", coordinates="align_corners"
    ),
    "roll": call(gg.roll, IMAGES, shift=(1, -2, 3), axis=(1, 2, 3)),
    "pad_reflect_1d": call(gg.pad_reflect_1d, ROWS, p0=3, p1=36),
    "diag_mask_inf": call(lambda x: gg.exp(gg.diag_mask_inf(x, 2)), SCORES),
    "acc": call(gg.acc, IMAGES, normal(2, 3, 4), index=np.s_[1, 1:, 2:5, 3:7]),
    "count_equal": call(gg.count_equal, below(3, 4, 9), below(3, 4, 9)),
    "timestep_embedding": call(gg.timestep_embedding, uniform(0, 10, 3), dim=33),
    "dsv4_hc_pre": call(gg.dsv4_hc_pre, normal(3, 4, 37), normal(3, 4)),
    "dsv4_hc_post": call(gg.dsv4_hc_post, ROWS, normal(3, 4, 37), normal(3, 4), normal(3, 4, 4)),
    "dsv4_hc_comb": call(gg.dsv4_hc_comb, normal(3, 24), normal(3), normal(24), eps=0.01, n_iter=2),
    "lightning_indexer": call(
        gg.lightning_indexer, HEADS, normal(2, 11, 16), normal(2, 5, 3), normal(1, 5, 11)
    ),
    "rope yarn": call(gg.rope, HEADS, below(40, 5), n_dims=12, mode="neox", **YARN),
    "rope mrope": call(gg.rope, HEADS, below(40, 4, 5), mode="mrope", sections=(2, 1, 2, 1)),
    "rope imrope": call(gg.rope, HEADS, below(40, 4, 5), mode="imrope", sections=(4, 2, 2), **YARN),
    "rope vision": call(gg.rope, HEADS, below(40, 4, 5), mode="vision", sections=(3, 5)),
    "attention alibi": call(gg.flash_attn_ext, *QKV, causal(3, 11), scale=0.3, max_bias=8),
    "attention capped": call(
        lambda q, k, v, mask, sinks: gg.flash_attn_ext(q, k, v, mask, 0.3, 4.0, 1.5, sinks),
        *QKV,
        causal(3, 11),
        normal(6),
    ),
    "attention in slots": pooled(gg.flash_attn_ext, QKV[0], *CACHES),
    "attention up to positions": call(
        lambda q, k, v, slots, at: gg.flash_attn_ext(q, k, v, slots=slots, positions=at),
        *(QKV[0], *CACHES, ids(2, 0), ids([2, 3, 4], [0, 1, 1])),
    ),
    "attention to nothing": call(gg.flash_attn_ext, *QKV, causal(13, 11)[:3]),
    "paged attention": call(
        gg.paged_attn, normal(2, 3, 6, 8), *PAGES, below(5, 2, 3), below(12, 2, 3), window=5
    ),
    "paged attention ragged": call(
        lambda *given: gg.paged_attn(*given[:5], offsets=given[5], sinks=given[6], logit_softcap=2),
        *(normal(1, 7, 6, 8), *PAGES, below(5, 4, 3), below(12, 1, 7), ids(0, 1, 1, 6, 7)),
        normal(6),
    ),
    "paged attention in q8": call(
        lambda q, k, s, *rest: gg.paged_attn(q, k, k, *rest, k_scales=s, v_scales=s),
        *(
            normal(2, 3, 6, 8),
            below(2**31, 5, 4, 2, 2) * 2,
            normal(5, 4, 2, 2, scale=0.01).astype("f2"),
        ),
        *(below(5, 2, 3), below(12, 2, 3)),
    ),
    "ssm_conv": call(gg.ssm_conv, normal(2, 10, 8), normal(10, 4)),
    "ssm_conv in slots": pooled(gg.ssm_conv, normal(2, 10, 5), normal(10, 4), normal(3, 10, 3)),
    "ssm_conv of one token": call(gg.ssm_conv, normal(2, 10, 1), normal(10, 4), normal(2, 10, 3)),
    "ssm_scan": call(gg.ssm_scan, *scan_operands(8), ids(1, 1)),
    "ssm_scan in slots": pooled(gg.ssm_scan, *scan_operands(1)),
    "rwkv_wkv4": pooled(
        gg.rwkv_wkv4, *normal(2, 2, 5, 20), normal(20), -uniform(0, 2, 20), uniform(1, 2, 3, 3, 20)
    ),
    "rwkv_wkv6": pooled(gg.rwkv_wkv6, *vectors(3), normal(4, 16), decays(), normal(3, 4, 16, 16)),
    "rwkv_wkv7": pooled(gg.rwkv_wkv7, *vectors(1), decays(), *vectors(4), normal(3, 4, 16, 16)),
    "gated_linear_attn": pooled(
        gg.gated_linear_attn, *vectors(3), decays(), normal(3, 4, 16, 16), scale=0.3
    ),
    "gated_delta_net": call(gg.gated_delta_net, *delta_operands(2, 1, 2)),
    "gated_delta_net grouped": pooled(gg.gated_delta_net, *delta_operands(2, 16, 3), grouped=True),
}
