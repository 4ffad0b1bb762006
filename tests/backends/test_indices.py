"""No index reaches outside its tensor, even one that no check could see before the run."""

import numpy as np
import pytest

import ggpy as gg
from ggpy.runtime import discovery
from ggpy_tools.conformance.guards import Guarded
from tests import ragged
from tests.graphs import compile_on


def ones(*shape):
    return gg.const(np.full(shape, 0.1))


def attention(**indices):
    keys = ones(3 if "slots" in indices else 2, 1, 3, 32)
    return gg.flash_attn_ext(ones(2, 1, 1, 32), keys, keys, **indices)


def scan(**indices):
    x, rows = ones(2, 2, 1, 8), ones(2, 2, 1, 16)
    return gg.ssm_scan(ones(3, 1, 8, 16), x, ones(2, 2, 1), ones(1, 1), rows, rows, **indices)


def wkv7(tokens, **indices):
    return gg.rwkv_wkv7(*[ones(2, tokens, 1, 32)] * 6, ones(3, 1, 32, 32), **indices)


def wkv4(**indices):
    return gg.rwkv_wkv4(*[ones(2, 2, 8)] * 2, ones(8), ones(8), ones(3, 3, 8), **indices)


QUANTISED = gg.const(np.ones((3, 32, 32)), "q8_0")

# Each takes two indices, for which 0 and 1 are right.
CASES = {
    "get_rows": lambda x: gg.get_rows(ones(3, 8), x),
    "get_rows of blocks": lambda x: gg.get_rows(gg.const(np.ones((3, 32)), "q8_0"), x),
    "set_rows": lambda x: gg.set_rows(ones(3, 8), ones(2, 8), x),
    "add_id": lambda x: gg.add_id(ones(1, 2, 8), ones(3, 8), x[None]),
    "mul_mat_id": lambda x: gg.mul_mat_id(QUANTISED, ones(1, 1, 32), x[None]),
    "mul_mat_id of a prompt": lambda x: gg.mul_mat_id(
        QUANTISED, ones(64, 1, 32), gg.repeat(x[None], (64, 2))
    ),
    "ssm_conv": lambda x: gg.ssm_conv(ones(2, 8, 2), ones(8, 3), ones(3, 8, 2), slots=x, lengths=x),
    "ssm_scan": lambda x: scan(slots=x, lengths=x),
    "rwkv_wkv4": lambda x: wkv4(slots=x, lengths=x),
    "rwkv_wkv7": lambda x: wkv7(2, slots=x, lengths=x),
    "rwkv_wkv7 in chunks": lambda x: wkv7(64, slots=x, lengths=x),
    "flash_attn_ext": lambda x: attention(slots=x, lengths=x),
    "flash_attn_ext with positions": lambda x: attention(positions=x[:, None]),
}


@pytest.mark.parametrize("name", CASES)
def test_a_wild_index_that_the_graph_computes_is_an_error_and_harms_nothing(backend, name):
    device = Guarded(discovery.backend(backend))
    indices = gg.cast(gg.input("x", (2,)), "i32")
    form = "chunked" if "chunks" in name and backend != "numpy" else None
    plan = compile_on(device, CASES[name](indices), form=form, precision="fast")
    before = plan(x=[0, 1])
    for wild in (65, -1, 2**24, 2**31 - 128, -(2**31)):
        with pytest.raises(gg.ShapeError, match=f"{name.split()[0]}: .* must be from 0 to"):
            plan(x=[0, wild])
    assert not device.faults
    np.testing.assert_equal(plan(x=[0, 1]), before)


@pytest.mark.parametrize("layer", [ragged.wkv6, ragged.scan, ragged.wkv4, ragged.conv])
def test_wild_offsets_that_the_graph_computes_are_an_error_and_harm_nothing(backend, layer):
    device, (shapes, cells) = Guarded(discovery.backend(backend)), ragged.LAYERS[layer]
    offsets = gg.cast(gg.input("x", (4,)), "i32")
    results = layer(*(ones(1, 40, *x) for x in shapes), ones(3, *cells), offsets=offsets)
    plan = compile_on(device, results, form="chunked")
    before = plan(x=[0, 1, 30, 40])
    for wild in ([0, 40, 0, 40], [39, 2**31 - 128, -(2**31), 41], [-9, 9, 99, 999], [40] * 4):
        with pytest.raises(gg.ShapeError, match="offsets must rise from 0 to 40"):
            plan(x=wild)
    assert not device.faults
    np.testing.assert_equal(plan(x=[0, 1, 30, 40]), before)
