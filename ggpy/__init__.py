"""ggpy: write plain ops, and a scheduler fuses them on the backend of your choice."""

from inspect import ismodule as _ismodule
from typing import TYPE_CHECKING as _TYPE_CHECKING

from ggpy.errors import (
    BackendError as BackendError,
    Error as Error,
    FileError as FileError,
    ShapeError as ShapeError,
)
from ggpy.fusion.registry import Kernel as Kernel, Registry as Registry
from ggpy.fusion.span import Options as Options, Span as Span
from ggpy.fusion.template import pattern as pattern
from ggpy.graph import pickling as _pickling  # noqa: F401  (it registers how tensors are pickled)
from ggpy.graph.const import const as const
from ggpy.graph.custom import op as op
from ggpy.graph.dims import dim as dim
from ggpy.graph.dtypes import dtypes as dtypes
from ggpy.graph.functions import bits as _bits  # noqa: F401  (it has only operators)
from ggpy.graph.functions.arithmetic import (
    clip as clip,
    minimum as minimum,
    rint as rint,
    rsqrt as rsqrt,
)
from ggpy.graph.functions.division import floor_divide as floor_divide, remainder as remainder
from ggpy.graph.functions.einsum import einsum as einsum
from ggpy.graph.functions.ggml_windows import (
    conv_1d as conv_1d,
    conv_1d_dw as conv_1d_dw,
    conv_2d as conv_2d,
    conv_2d_dw as conv_2d_dw,
    conv_3d as conv_3d,
    conv_transpose_1d as conv_transpose_1d,
    conv_transpose_2d as conv_transpose_2d,
    pool_1d as pool_1d,
)
from ggpy.graph.functions.indexing import take as take, take_along_axis as take_along_axis
from ggpy.graph.functions.logic import (
    isfinite as isfinite,
    isinf as isinf,
    isnan as isnan,
    logical_and as logical_and,
    logical_not as logical_not,
    logical_or as logical_or,
    logical_xor as logical_xor,
)
from ggpy.graph.functions.reductions import (
    all as all,
    any as any,
    argmin as argmin,
    cumprod as cumprod,
    log_soft_max as log_soft_max,
    logsumexp as logsumexp,
    max as max,
    min as min,
    prod as prod,
    sort as sort,
    std as std,
    var as var,
)
from ggpy.graph.functions.shapes import (
    broadcast_to as broadcast_to,
    concatenate as concatenate,
    expand_dims as expand_dims,
    flip as flip,
    moveaxis as moveaxis,
    split as split,
    squeeze as squeeze,
    stack as stack,
)
from ggpy.graph.op import ops_of as ops_of
from ggpy.graph.ops.attention import flash_attn_ext as flash_attn_ext
from ggpy.graph.ops.convolution import (
    col2im_1d as col2im_1d,
    conv as conv,
    conv_dw as conv_dw,
    conv_transpose as conv_transpose,
)
from ggpy.graph.ops.elementwise import (
    abs as abs,
    add as add,
    ceil as ceil,
    clamp as clamp,
    cos as cos,
    div as div,
    elu as elu,
    equal as equal,
    erf as erf,
    exp as exp,
    expm1 as expm1,
    floor as floor,
    gelu as gelu,
    gelu_erf as gelu_erf,
    gelu_quick as gelu_quick,
    hardsigmoid as hardsigmoid,
    hardswish as hardswish,
    leaky_relu as leaky_relu,
    less as less,
    log as log,
    maximum as maximum,
    mul as mul,
    neg as neg,
    relu as relu,
    round as round,
    scale as scale,
    sgn as sgn,
    sigmoid as sigmoid,
    silu as silu,
    sin as sin,
    softplus as softplus,
    sqr as sqr,
    sqrt as sqrt,
    step as step,
    sub as sub,
    tanh as tanh,
    trunc as trunc,
    where as where,
    xielu as xielu,
)
from ggpy.graph.ops.fmod import fmod as fmod
from ggpy.graph.ops.glu import (
    geglu as geglu,
    geglu_erf as geglu_erf,
    geglu_quick as geglu_quick,
    reglu as reglu,
    swiglu as swiglu,
    swiglu_clamp as swiglu_clamp,
    swiglu_oai as swiglu_oai,
)
from ggpy.graph.ops.hyper_connections import (
    dsv4_hc_comb as dsv4_hc_comb,
    dsv4_hc_post as dsv4_hc_post,
    dsv4_hc_pre as dsv4_hc_pre,
    lightning_indexer as lightning_indexer,
)
from ggpy.graph.ops.matmul import mul_mat as mul_mat, mul_mat_id as mul_mat_id, out_prod as out_prod
from ggpy.graph.ops.movement import (
    cast as cast,
    concat as concat,
    cont as cont,
    cpy as cpy,
    get_rows as get_rows,
    repeat as repeat,
    set_rows as set_rows,
)
from ggpy.graph.ops.paged import paged_attn as paged_attn
from ggpy.graph.ops.pooling import pool as pool
from ggpy.graph.ops.positional import (
    add_id as add_id,
    arange as arange,
    diag as diag,
    fill as fill,
    pad as pad,
    set as set,
    tri as tri,
)
from ggpy.graph.ops.powers import pow as pow
from ggpy.graph.ops.q8 import dequantize_q8 as dequantize_q8, quantize_q8 as quantize_q8
from ggpy.graph.ops.recurrence import (
    gated_delta_net as gated_delta_net,
    gated_linear_attn as gated_linear_attn,
    rwkv_wkv4 as rwkv_wkv4,
    rwkv_wkv6 as rwkv_wkv6,
    rwkv_wkv7 as rwkv_wkv7,
    ssm_scan as ssm_scan,
)
from ggpy.graph.ops.resampling import interpolate as interpolate, upscale as upscale
from ggpy.graph.ops.rope import rope as rope
from ggpy.graph.ops.rows import (
    argmax as argmax,
    group_norm as group_norm,
    l2_norm as l2_norm,
    max_rows as max_rows,
    mean as mean,
    norm as norm,
    rms_norm as rms_norm,
    soft_max as soft_max,
    sum as sum,
    sum_rows as sum_rows,
)
from ggpy.graph.ops.scans import cumsum as cumsum, solve_tri as solve_tri
from ggpy.graph.ops.shifts import (
    acc as acc,
    count_equal as count_equal,
    diag_mask_inf as diag_mask_inf,
    pad_reflect_1d as pad_reflect_1d,
    roll as roll,
    timestep_embedding as timestep_embedding,
)
from ggpy.graph.ops.sorting import argsort as argsort, top_k as top_k
from ggpy.graph.ops.windows import (
    im2col as im2col,
    im2col_3d as im2col_3d,
    pool_2d as pool_2d,
    ssm_conv as ssm_conv,
)
from ggpy.graph.state import State as State, state as state
from ggpy.graph.tensor import Tensor as Tensor, input as input
from ggpy.quantisers import running as _running  # noqa: F401  (`const` quantises with it)
from ggpy.runtime.backend import (
    Backend as Backend,
    Buffer as Buffer,
    Copy as Copy,
    Rates as Rates,
    Run as Run,
)
from ggpy.runtime.discovery import backends as backends, devices as devices
from ggpy.runtime.host import HostBackend as HostBackend
from ggpy.runtime.plan import Plan as Plan
from ggpy.schedule.compile import compile as compile

__version__ = "0.2.0"

if not _TYPE_CHECKING:  # a type checker takes each `name as name` above as public
    __all__ = sorted(name for name, x in globals().items() if name[0] != "_" and not _ismodule(x))
