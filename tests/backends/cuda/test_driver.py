"""What reaches the driver. The bindings build every structure; only the last call is replaced."""

import ctypes
import struct
import sys

import pytest

import ggpy as gg
from ggpy_cuda.runtime import driver


@pytest.fixture
def cuda(lacking):
    try:
        return driver.bindings()
    except gg.BackendError as error:
        lacking("nvrtc", str(error))


def unpacked(layout, address):
    return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))


@pytest.mark.parametrize("pdl", [False, True])
@pytest.mark.parametrize("streamed", [None, (2**46, 2**33)])
def test_a_launch_has_the_layout_and_numbers_of_cuda_h(cuda, monkeypatch, pdl, streamed):
    arguments, seen = [(2**47, 96), (-3,), (7,)], []

    def launch(config, function, parameters, extra):
        *sizes, stream, attributes, count = unpacked("7IPPI", config.getPtr())
        layouts = {6: "i", 1: "PNfii"}  # PDL, and an access policy window
        starts = {
            unpacked("i", at)[0]: at + 8 for at in range(attributes, attributes + 72 * count, 72)
        }
        values = {id: unpacked(layouts[id], at) for id, at in starts.items()}
        words = list(map(unpacked, ["2q", "q", "q"], unpacked("3P", parameters)))
        seen.append((sizes, stream, values, function, words, extra))
        return (cuda.CUresult.CUDA_SUCCESS,)

    monkeypatch.setattr(cuda, "cuLaunchKernelEx", launch)
    driver.PreparedLaunch(2**40, 512, 2**41, arguments, pdl, streamed).launch(5, 26, 9000)
    expected = ({6: (1,)} if pdl else {}) | ({1: (*streamed, 1.0, 1, 1)} if streamed else {})
    assert seen == [([5, 26, 1, 512, 1, 1, 9000], 2**41, expected, 2**40, arguments, 0)]


def test_a_kernel_gets_its_shared_memory_and_the_largest_carveout(cuda, monkeypatch):
    calls = []
    monkeypatch.setattr(cuda, "cuFuncSetAttribute", lambda *call: calls.append(call) or (0,))
    driver.set_shared_memory(11, 9000, max_carveout=False)
    driver.set_shared_memory(12, 5000, max_carveout=True)
    assert calls == [(11, 8, 9000), (12, 8, 5000), (12, 9, 100)]


def test_a_failed_call_gives_the_drivers_reason(cuda, monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", lambda name: None)
    monkeypatch.setattr(cuda, "cuInit", lambda flags: (cuda.CUresult.CUDA_ERROR_NO_DEVICE,))
    monkeypatch.setattr(cuda, "cuGetErrorString", lambda status: (0, b"no device"))
    with pytest.raises(gg.BackendError, match="starting the driver failed: no device"):
        driver.device_count()


@pytest.mark.parametrize(("has_driver", "reason"), [(False, "no NVIDIA driver"), (True, "cuda13")])
def test_without_the_extra_the_reason_names_what_is_missing_first(monkeypatch, has_driver, reason):
    def load(name):
        if not has_driver:
            raise OSError(name)

    monkeypatch.setattr(ctypes, "CDLL", load)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    driver.bindings.cache_clear()
    with pytest.raises(gg.BackendError, match=reason):
        driver.device_count()
