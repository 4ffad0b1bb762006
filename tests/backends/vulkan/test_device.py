"""Finding a device, its memory, and its faults."""

import gc
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import ggpy as gg
from ggpy_vulkan import VulkanBackend
from tests.graphs import compile_on


def python_runs(script, **environment):
    command, environment = [sys.executable, "-c", script], os.environ | environment
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def problem_where(prelude="", **environment):
    script = f"{prelude}\nimport ggpy as gg\ngg.compile(-gg.input('x', 1), 'vulkan')"
    done = python_runs(script, **environment)
    assert done.stderr.splitlines()[-1].startswith("ggpy.errors.BackendError: vulkan: ")
    return done.stderr.splitlines()[-1]


def test_each_missing_part_says_what_to_install(vulkan, tmp_path):
    (tmp_path / "vulkan.py").write_text("raise OSError('no library')")
    no_loader = f"import sys; sys.path.insert(0, {str(tmp_path)!r})"
    assert '".[vulkan]"' in problem_where("import sys; sys.modules['vulkan'] = None")
    assert "libvulkan1" in problem_where(no_loader)
    assert "mesa-vulkan-drivers" in problem_where(VK_DRIVER_FILES=str(tmp_path / "none.json"))
    assert "GGPY_GLSLANG" in problem_where(GGPY_GLSLANG=str(tmp_path / "none.so"))


def test_a_device_that_is_not_there_or_too_old_is_refused(vulkan, claiming):
    with pytest.raises(gg.BackendError, match=r"vulkan:99: the drivers list \d+ devices"):
        gg.compile(-gg.input("x", 1), "vulkan:99")
    with pytest.raises(gg.BackendError, match="lacks buffer device addresses"):
        claiming(lacks="buffer device addresses")


def test_only_a_real_gpu_is_chosen_unasked(claiming):
    assert claiming(kind="software").priority < 0
    assert claiming(kind="integrated").priority == VulkanBackend.priority > 0


def test_running_out_of_memory_is_an_error_that_loses_nothing(claiming):
    backend, x = claiming(heap_bytes=8 << 20, max_allocation_bytes=4 << 20), gg.input("x", 1024)
    plan = gg.compile(-x, backend)
    with pytest.raises(gg.BackendError, match=r"out of memory: 16,777,216 bytes .* are free"):
        gg.compile(gg.repeat(x, (4096, 1024)), backend)
    with pytest.raises(gg.BackendError, match="one buffer holds 4,194,304"):
        gg.compile(gg.repeat(x, (1500, 1024)), backend)
    assert (plan(x=np.ones(1024)) == -1).all()


def test_a_lost_device_is_an_error(claiming, monkeypatch):
    import vulkan as vk

    from ggpy_vulkan.runtime.driver import queue

    class Lost:
        def __getattr__(self, name):
            submits = name == "vkQueueSubmit"
            return (lambda *_: vk.VK_ERROR_DEVICE_LOST) if submits else getattr(vk.lib, name)

    plan = gg.compile(-gg.input("x", 1), claiming())
    assert plan(x=[1]) == -1
    monkeypatch.setattr(queue, "lib", Lost())
    with pytest.raises(gg.BackendError, match="vulkan: the device was lost"):
        plan(x=[1])


def test_loops_that_the_driver_cuts_short_are_an_error(vulkan):
    if not vulkan.gpu.limits_loops:
        pytest.skip("this driver runs loops to their end")
    size = 400  # substitution takes size * size / 2 iterations
    plan = compile_on("vulkan", gg.solve_tri(gg.input("a", (size, size)), gg.input("b", (size, 1))))
    with pytest.raises(gg.BackendError, match="ends a shader's loops"):
        plan(a=np.eye(size), b=np.ones((size, 1)))
    assert compile_on("vulkan", -gg.input("x", 1))(x=[1]) == -1


def test_a_call_whose_loops_are_cut_short_fails_at_once_and_changes_no_state(vulkan):
    if not vulkan.gpu.limits_loops:
        pytest.skip("this driver runs loops to their end")
    size, calls = 400, gg.state(np.zeros(1, np.float32))
    b = gg.state(np.ones((size, 1), np.float32))
    updates = {calls: calls + 1, b: gg.solve_tri(gg.input("a", (size, size)), b)}
    with pytest.raises(gg.BackendError, match="ends a shader's loops"):
        compile_on("vulkan", [], updates=updates)(a=2 * np.eye(size))
    assert (calls.read(), np.unique(b.read())) == (0, 1)


FORKING = """
import gc, os, signal, sys, threading
import numpy as np
import ggpy as gg
from ggpy.runtime import discovery

def in_a_child(*uses):
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
        return
    signal.alarm(20)
    for use in uses:
        try:
            use()
        except gg.Error as error:
            print("refused" if "forked" in str(error) else error)
    globals().pop("plan", None), gc.collect()
    assert "vulkan" not in gg.backends()
    sys.exit()

def compile_anew():
    gg.compile(gg.input("x", 4) * 3, "vulkan")

def call():
    plan(x=np.ones(4))

def keep_calling():
    while not done.is_set():
        call()

from ggpy.runtime import discovery

discovery.backend("vulkan")
in_a_child(compile_anew)
total, done = gg.state(np.zeros(4, np.float32)), threading.Event()
plan = gg.compile(total + 1, "vulkan", updates={total: total + gg.input("x", 4)})
call()
busy = threading.Thread(target=keep_calling, daemon=True)
busy.start()
in_a_child(call, compile_anew, total.read, lambda: total.write(np.ones(4)))
done.set(), busy.join()
call()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_forked_child_is_refused_every_use_and_exits(vulkan):
    done = python_runs(FORKING)
    assert (done.stdout.split("\n"), done.returncode) == (["refused"] * 5 + [""], 0), done.stderr


def test_memory_that_is_used_again_starts_as_zeros(claiming):
    vulkan = claiming()
    first = vulkan.allocate(4096)
    vulkan.write(first, np.full(4096, 7, np.uint8))
    address = first.memory.address
    del first
    second = vulkan.allocate(4096)
    assert second.memory.address == address
    assert not vulkan.read(second).any()


def test_small_inputs_need_no_transfer_and_never_overtake_queued_work(claiming, monkeypatch):
    backend, total = claiming(), gg.state(np.zeros(4, np.float32))
    if not backend.adapter.mapped_memory:
        pytest.skip("the host cannot write this device's memory")
    add = gg.compile([], backend, updates={total: total + gg.input("x", 4)})
    for at in range(50):  # nothing is read, so the device is seldom idle
        add(x=np.full(4, at))
    assert (total.read() == sum(range(50))).all()
    with monkeypatch.context() as patch:
        patch.setattr(backend.device.queue, "_copy", None)
        add(x=np.ones(4))
    assert (total.read() == sum(range(50)) + 1).all()


def test_a_large_result_needs_no_second_copy_and_outlives_later_calls(claiming):
    backend = claiming()
    if not any(x.coherent and x.cached for x in backend.adapter.host_memory):
        pytest.skip("the host reads this device's memory slowly")
    x, lender = gg.input("x", 1), backend.device.queue._lender
    small, large = (gg.compile(gg.repeat(x, (n, 1 << 16)), backend) for n in (1, 5))

    def is_lent(array):
        return any(np.shares_memory(array, block.mapped) for block in lender._arrays)

    rows = [small(x=[at])[0, 5:] for at in range(6)]  # only views are kept
    assert [(is_lent(x), *np.unique(x)) for x in rows] == [(at < 4, at) for at in range(6)]
    del rows[:2]
    rows += [large(x=[6]), small(x=[7])]
    assert [(is_lent(x), *np.unique(x)) for x in rows] == [
        (at not in (4, 5), at) for at in range(2, 8)
    ]


def test_a_thousand_plans_leave_memory_flat(claiming):
    backend, x = claiming(), gg.input("x", 256)

    def use(count):
        for at in range(count):
            plan = gg.compile(x + gg.const(np.full(256, at, np.float32)), backend, fuse=False)
            assert plan(x=np.ones(256))[0] == at + 1
        del plan
        gc.collect()
        heap = backend.device.heap
        return heap.used_bytes, heap.reserved_bytes

    early = use(20)
    assert use(800) == early
    assert early[0] == 0

    def kept_bytes():
        before = tracemalloc.get_traced_memory()[0]
        use(100)
        return tracemalloc.get_traced_memory()[0] - before

    # The table of all finalisers moves now and then. Its first move looks like growth, as the old
    # table was not traced; a leak shows each time.
    tracemalloc.start()
    try:
        assert min(kept_bytes(), kept_bytes()) < 30_000
    finally:
        tracemalloc.stop()


def test_a_profile_shares_the_scratch_memory_of_its_plan(claiming, monkeypatch):
    backend, x = claiming(), gg.input("x", (gg.dim("rows", 2**14, least=2**13), 64))
    for _ in range(4):
        x = gg.mul_mat(gg.const(np.eye(64, dtype=np.float32)), gg.sqr(x))
    plan, taken, allocate = gg.compile(x[-1], backend), [], backend.device.allocate
    monkeypatch.setattr(backend.device, "allocate", lambda n, y: taken.append(n) or allocate(n, y))
    monkeypatch.setattr(backend.device, "record", lambda dispatches, used: lambda: None)
    assert len(plan.profile(inputs={"x": np.ones((2**13, 64))}, repeats=1).steps) >= 4
    assert sum(taken) < 1 << 20  # each matmul has 2 MB or more of scratch


def test_dropping_a_large_plan_gives_its_memory_back_to_the_driver(claiming):
    backend = claiming(heap_bytes=64 << 20)
    plan = gg.compile(gg.repeat(gg.input("x", 1024), (4096, 1024)), backend)
    held = backend.device.heap.reserved_bytes
    del plan
    gc.collect()
    assert held - backend.device.heap.reserved_bytes == 16 << 20


def test_the_validation_layers_see_a_missing_barrier(claiming, monkeypatch, layer_log, lacking):
    import vulkan as vk

    from ggpy_vulkan.runtime.driver import queue

    installed = {layer.layerName for layer in vk.vkEnumerateInstanceLayerProperties()}
    if "VK_LAYER_KHRONOS_validation" not in installed:
        lacking("layers", "Vulkan's validation layers are not installed")
    backend = claiming()
    monkeypatch.setattr(queue, "after_all_work", lambda commands: None)
    backend.read(backend.allocate(16))
    assert any("SYNC-HAZARD" in record.getMessage() for record in layer_log.buffer)
    layer_log.flush()


def test_a_started_call_waits_for_nothing_and_its_outputs_for_no_later_call(least):
    x, queue = gg.input("x", 100), least.device.queue
    first, second = (gg.compile(x * scale, least) for scale in (2, 3))
    gc.collect()
    for value in range(8):  # the staging memory is used again
        first(x=np.zeros(100))
        before = queue._finished
        doubled, tripled = (plan.start({"x": np.full(100, value)}) for plan in (first, second))
        assert queue._finished == before
        assert doubled().tolist() == [2 * value] * 100
        assert queue._finished < queue._submitted
        first(x=np.ones(100))
        assert tripled().tolist() == [3 * value] * 100
