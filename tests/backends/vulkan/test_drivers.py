"""Other people's drivers: their time limits, the features that they misreport, and their tools."""

import itertools
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import ggpy as gg
from ggpy_vulkan import VulkanBackend
from ggpy_vulkan.ops import probes
from ggpy_vulkan.runtime.compiler import spirv
from ggpy_vulkan.runtime.dispatches import Dispatch
from ggpy_vulkan.runtime.launch import Code
from ggpy_vulkan.runtime.submissions import SUBMISSION_SECONDS, Speed, submissions
from tests.backends.vulkan.emulation import HOPPER
from tests.backends.vulkan.test_device import problem_where, python_runs
from tests.graphs import Inputs, compile_on
from tests.measures import nmse
from tests.weights import random_weight

AMD, APPLE, INTEL, NVIDIA = 0x1002, 0x106B, 0x8086, 0x10DE


@pytest.fixture
def submitted(vulkan, monkeypatch):
    """How many command buffers each call of vkQueueSubmit has sent."""
    from ggpy_vulkan.runtime.driver import queue

    real, counts = queue.lib, []

    class Counting:
        def __getattr__(self, name):
            return submit if name == "vkQueueSubmit" else getattr(real, name)

    def submit(handle, count, request, fence):
        counts.append(request.commandBufferCount)
        return real.vkQueueSubmit(handle, count, request, fence)

    monkeypatch.setattr(queue, "lib", Counting())
    return counts


@pytest.mark.parametrize(("rows", "least", "most"), [(1, 1, 1), (256, 12, 24)])
def test_a_long_step_is_several_submissions_and_a_short_one_is_one(
    vulkan, claiming, submitted, rows, least, most
):
    gpu = replace(vulkan.gpu, sm_count=1, limits_loops=False, software=True)
    backend, inputs = claiming(gpu=gpu), Inputs()
    backend.device.speed = Speed(flops=4e6 / SUBMISSION_SECONDS)
    (w, ws), (x, xs) = random_weight(inputs.rng, "f32", (128, 128)), inputs(rows, 128)
    for _ in range(6):  # each has 8.4e6 operations for 256 rows
        x, xs = gg.mul_mat(w, x), xs @ ws.T
    result = gg.state(np.zeros(x.shape, np.float32))
    plan = compile_on(backend, [], updates={result: x})
    for _ in range(2):
        result.read()
        submitted.clear()
        inputs.run(plan)
        assert least <= len(submitted) <= most
        assert nmse(result.read(), xs) < 1e-10


def test_a_dispatch_that_leaves_most_of_the_device_idle_counts_for_longer():
    speed = Speed(flops=20 / SUBMISSION_SECONDS)
    full, narrow = ([Dispatch(None, blocks, {}, True, flops=1)] * 6 for blocks in (16, 2))
    assert list(map(len, submissions(full, speed, 16))) == [6]
    assert list(map(len, submissions(narrow, speed, 16))) == [2, 2, 2]


def test_submissions_are_sized_by_the_measured_speed(vulkan, claiming, submitted, monkeypatch):
    gpu = replace(vulkan.gpu, sm_count=1, limits_loops=False)
    monkeypatch.setattr(probes, "BUSY_BLOCKS", 1)
    monkeypatch.setattr(probes, "COPIED_BYTES", 4096)
    counts = []
    for tick in (1e-6, 10):  # the seconds that each timed run seems to take
        ticks = itertools.count(0, tick)
        monkeypatch.setattr(probes, "time", SimpleNamespace(perf_counter=ticks.__next__))
        backend = claiming(kind="integrated", gpu=gpu)
        total = gg.state(np.ones((16, 1024), np.float32))
        plan = compile_on(backend, [], updates={total: total * 2})
        submitted.clear()
        plan()
        counts.append(len(submitted))
        assert (total.read() == 2).all()
    assert counts[0] == 1 < 10 < counts[1]


def test_a_size_of_subgroup_can_be_chosen_from_those_on_offer(vulkan, monkeypatch):
    for size in (1, *vulkan.adapter.subgroup_sizes):
        monkeypatch.setenv("GGPY_VULKAN_SUBGROUP", str(size))
        backend = VulkanBackend.open("vulkan", 0)
        assert backend.gpu.subgroup == size
        assert compile_on(backend, gg.sum_rows(gg.input("x", 100)))(x=np.arange(100)) == 4950
    monkeypatch.setenv("GGPY_VULKAN_SUBGROUP", "3")
    with pytest.raises(gg.BackendError, match=r"GGPY_VULKAN_SUBGROUP is '3', and .* offers \[1"):
        VulkanBackend.open("vulkan", 0)


def gpu_of(driver, vendor, narrowest=32, mixed_dots=True):
    """Of a driver that claims every feature."""
    import vulkan as vk

    from ggpy_vulkan.runtime.driver import adapter

    class Claims(SimpleNamespace):
        def __getattr__(self, name):
            return -1  # true, and every bit of a mask

    def list_shapes(handle, count, shapes):
        count[0] = 1
        for shape in shapes or ():
            shape.MSize = shape.NSize = shape.KSize = 16
            shape.CType = shape.ResultType = vk.VK_COMPONENT_TYPE_FLOAT32_KHR
            shape.scope = vk.VK_SCOPE_SUBGROUP_KHR

    def ask(name, extension=None):
        return Claims(
            driverID=getattr(vk, f"VK_DRIVER_ID_{driver}"),
            subgroupSize=64,
            minSubgroupSize=narrowest,
            integerDotProduct4x8BitPackedMixedSignednessAccelerated=mixed_dots,
        )

    limits = Claims(maxComputeWorkGroupInvocations=1024, maxComputeWorkGroupSize=[1024])
    ask.handle, ask.basics = None, Claims(vendorID=vendor, limits=limits)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(adapter, "extension_function", lambda name: list_shapes)
        return adapter._gpu(ask, software=False)


def test_amds_own_drivers_get_matrices_only_from_rdna3_on(vulkan):
    for driver in ("AMD_PROPRIETARY", "AMD_OPEN_SOURCE"):
        assert gpu_of(driver, AMD).matrices
        assert not gpu_of(driver, AMD, mixed_dots=False).matrices
        assert not gpu_of(driver, AMD, narrowest=64).matrices
    assert gpu_of("MESA_RADV", AMD, mixed_dots=False).matrices
    assert gpu_of("NVIDIA_PROPRIETARY", NVIDIA, mixed_dots=False).matrices


def test_moltenvk_gets_no_device_fences_and_shuffles_only_on_apples_gpus(vulkan):
    gpus = [gpu_of("MOLTENVK", vendor) for vendor in (APPLE, AMD, INTEL)]
    assert [(x.subgroup, x.device_fences) for x in gpus] == [(64, False), (1, False), (1, False)]
    native = gpu_of("MESA_RADV", AMD)
    assert (native.subgroup, native.device_fences) == (64, True)


@pytest.mark.parametrize("device", ["least"], indirect=True)
def test_without_device_fences_split_k_uses_none(device):
    x = gg.input("x", (33, 1632))
    compile_on(device, gg.mul_mat(gg.const(np.ones((7, 1632))), x))
    code = Code("gemm", device.sources["gemm"], (), (), 0)
    words, opcodes = np.frombuffer(spirv(code, device._compiler), np.uint32)[5:], set()
    while words.size:
        opcodes.add(words[0] & 0xFFFF)
        words = words[words[0] >> 16 :]
    control_barrier, memory_barrier, atomic_add = 224, 225, 234
    assert device.ran == ["prologues", "gemm", "join"]
    assert opcodes & {control_barrier, memory_barrier, atomic_add} == {control_barrier}


def test_a_device_that_may_drop_nan_is_refused(vulkan, monkeypatch):
    from ggpy_vulkan.runtime.driver import adapter

    class Careless(adapter._Query):
        def __call__(self, name, extension=None):
            structure = super().__call__(name, extension)
            if name == "Vulkan12Properties":
                structure.shaderSignedZeroInfNanPreserveFloat32 = False
            return structure

    monkeypatch.setattr(adapter, "_Query", Careless)
    with pytest.raises(gg.BackendError, match="lacks NaN and infinity"):
        VulkanBackend("vulkan", adapter._examined(vulkan.adapter.handle))


def test_without_slangpy_the_error_names_glslc(vulkan):
    prelude = "import sys; sys.modules['slangpy'] = None"
    assert "install glslc" in problem_where(prelude, PATH="", GGPY_GLSLANG="")


@pytest.mark.skipif(os.name != "posix", reason="the stand-in is a shell script")
def test_features_that_glslc_is_too_old_for_are_left_out(vulkan, claiming, tmp_path, monkeypatch):
    program = tmp_path / "glslc"
    program.write_text("#!/bin/sh\ngrep -q cooperative_matrix && exit 1\necho SPIR-V\n")
    program.chmod(0o755)
    monkeypatch.setenv("GGPY_GLSLANG", str(program))
    assert claiming(gpu=HOPPER).gpu == replace(HOPPER, matrices=False, mma=False)


@pytest.mark.skipif(sys.platform != "linux", reason="it finds the loader in /proc")
def test_the_loader_is_found_in_homebrews_folder(vulkan, tmp_path):
    import vulkan as vk

    # A copy of the binding that, as on a Mac, finds no loader by name.
    source = shutil.copytree(Path(vk.__file__).parent, tmp_path / "vulkan") / "_vulkan.py"
    source.write_text(source.read_text().replace("'libvulkan.so.1', ", ""))
    mapped = Path("/proc/self/maps").read_text().split()
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "libvulkan.dylib").symlink_to(
        next(x for x in mapped if "libvulkan.so" in x)
    )
    prelude = f"import sys; sys.path.insert(0, {str(tmp_path)!r})"
    assert "brew install" in problem_where(prelude)
    script = f"{prelude}\nimport ggpy as gg\nprint(gg.compile(-gg.input('x', 1), 'vulkan')(x=[2]))"
    assert python_runs(script, HOMEBREW_PREFIX=str(tmp_path)).stdout == "[-2.]\n"
