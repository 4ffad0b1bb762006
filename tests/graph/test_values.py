"""A caller's values arrive whole, whichever library they come from, or are refused."""

import mmap

import numpy as np
import pandas
import pyarrow
import pytest

import ggpy as gg


def through_a_const(values, dtype):
    return gg.compile(gg.cont(gg.const(values, dtype)), "numpy")()


def through_a_function(values, dtype):
    return gg.compile(gg.cont(gg.const(lambda: values, dtype, len(values))), "numpy")()


def through_a_state(values, dtype):
    return gg.state(values, dtype).read()


def through_a_write(values, dtype):
    state = gg.state(np.zeros(len(values)), dtype)
    state.write(values)
    return state.read()


def through_an_input(values, dtype):
    return gg.compile(gg.cont(gg.input("x", len(values), dtype)), "numpy")(x=values)


ways = pytest.mark.parametrize(
    "way", [through_a_const, through_a_function, through_a_state, through_a_write, through_an_input]
)


@ways
@pytest.mark.parametrize(
    ("values", "dtype", "message"),
    [
        ([1, 1e5], "f16", "f16 cannot hold a value as large as 100000"),
        ([1, -70000], "f16", "as large as -70000"),
        ([np.inf, 1e39], "f32", "f32 cannot hold a value as large as 1e.39"),
        ([3.4e38], "bf16", "bf16 cannot hold"),
        ([2**24 + 1], "f32", "the integer 16777217"),
        ([2**60 + 1], "f32", "the integer 1152921504606846977"),
        ([2**31], "i32", "32-bit integers, got 2147483648"),
        ([1, 0.5], "i32", "32-bit integers, got 0.5"),
        ([np.nan], "i32", "32-bit integers, got nan"),
        ([1j], "f32", "real numbers"),
        (np.ma.array([1.0, 2.0], mask=[False, True]), "f32", "masked or null"),
        (pyarrow.array([1, None]), "f32", "masked or null"),
    ],
)
def test_a_value_that_its_type_cannot_hold_is_refused(way, values, dtype, message):
    with pytest.raises(gg.ShapeError, match=message):
        way(values, dtype)


@ways
def test_the_extremes_that_a_type_holds_are_kept(way):
    assert way([65519, -np.inf, 1e-9], "f16").tolist() == [65504, -np.inf, 0]
    assert way([2**24, 2**40, -5], "f32").tolist() == [2**24, 2**40, -5]
    assert way([2.0**31 - 1, -(2.0**31)], "i32").tolist() == [2**31 - 1, -(2**31)]
    assert way(np.ma.array([1.0, 2.0]), "f32").tolist() == [1, 2]
    assert way(pyarrow.array([True, False]), "f32").tolist() == [1, 0]


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x * 1e39,
        lambda x: x + 10**400,
        lambda x: gg.scale(x, 1e39),
        lambda x: gg.fill(x, -1e39),
        lambda x: gg.pad(gg.cast(x, "f16"), [1], 1e5),
    ],
)
def test_a_scalar_that_would_become_infinite_is_refused(write):
    with pytest.raises(gg.ShapeError, match="cannot hold"):
        write(gg.input("x", 2))


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


@pytest.mark.parametrize(
    "view",
    [
        read_only,
        lambda x: pandas.Series(x, copy=False),
        lambda x: np.broadcast_to(x, (2,)),
        lambda x: np.frombuffer(memoryview(x).toreadonly(), np.float32),
        pyarrow.array,
    ],
)
def test_a_const_does_not_follow_the_memory_under_a_read_only_view(view):
    values = np.ones(2, np.float32)
    plan = gg.compile(gg.input("x", 2) * gg.const(view(values)), "numpy")
    values[0] = 5
    assert plan(x=[1, 1]).tolist() == [1, 1]


def test_quantised_bytes_cannot_change_under_a_const():
    blocks = gg.const(np.full((2, 32), 127), "q8_0").data.copy()
    row = gg.const(blocks[0], "q8_0", (1, 32))
    blocks[:] = 0
    assert (gg.compile(gg.cont(row), "numpy")() == 127).all()
    gg.const(blocks, "q8_0", (2, 32))
    with pytest.raises(ValueError, match="read-only"):
        blocks[:] = 1


@pytest.mark.parametrize(
    ("access", "shared"), [(mmap.ACCESS_READ, True), (mmap.ACCESS_COPY, False)]
)
def test_a_mapped_file_is_copied_only_if_it_can_be_written(tmp_path, access, shared):
    np.ones(4, np.float32).tofile(tmp_path / "weights")
    with open(tmp_path / "weights", "rb") as file:
        mapped = read_only(np.frombuffer(mmap.mmap(file.fileno(), 0, access=access), np.float32))
    assert np.shares_memory(gg.const(mapped[1:]).data, mapped) == shared


@pytest.mark.peer
@ways
@pytest.mark.parametrize("kind", ["bfloat16", "float16", "float64"])
def test_a_torch_parameter_is_taken_in_any_float_type(way, kind):
    torch = pytest.importorskip("torch")
    values = torch.nn.Parameter(torch.tensor([1.5, 0, -3, 0], dtype=getattr(torch, kind)))
    assert way(values[::2], "bf16").tolist() == way(values[::2], "f32").tolist() == [1.5, -3]
