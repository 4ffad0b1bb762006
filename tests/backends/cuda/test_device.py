"""What only a real GPU can show."""

import gc
import os

import numpy as np
import pytest

import ggpy as gg
from ggpy.runtime import discovery
from ggpy_cuda.runtime import driver
from tests.graphs import compile_on


@pytest.fixture
def cupy(need):
    need("cuda")
    return pytest.importorskip("cupy")


def test_a_device_array_never_visits_the_host(cupy, monkeypatch):
    plan, device = compile_on("cuda", gg.input("x", (2, 3)) * 2), discovery.backend("cuda")
    for method in ("read", "write"):
        monkeypatch.setattr(device, method, None)
    result = plan.run({"x": cupy.arange(6.0).reshape(3, 2).T}, device=True)
    assert isinstance(result, cupy.ndarray)
    assert result.get().tolist() == [[0, 4, 8], [2, 6, 10]]


def test_a_device_array_reaches_a_host_backend(cupy):
    assert compile_on("numpy", -gg.input("x", 2))(x=cupy.ones(2)).tolist() == [-1, -1]


def test_running_out_of_memory_is_an_error_that_loses_nothing(cupy):
    with pytest.raises(gg.BackendError, match=r"out of memory: 4,398,046,511,104 bytes"):
        gg.compile(gg.repeat(gg.input("x", 1024), (2**30, 1024)), "cuda")
    assert compile_on("cuda", -gg.input("x", 1))(x=[1]) == -1


def test_a_tensor_past_two_billion_elements_is_addressed_rightly(cupy):
    rows, width = 2**20 + 8, 2048
    pool, ids = gg.state(np.broadcast_to(np.float16(0), (rows, width))), gg.input("ids", 1, "i32")
    written = gg.set_rows(pool, gg.input("x", (1, width)), ids)
    plan = compile_on("cuda", gg.get_rows(written, ids), updates={pool: written})
    assert (plan(ids=[rows - 1], x=np.full((1, width), 3)) == 3).all()
    assert pool.read(np.s_[-2:, 0]).tolist() == [0, 3]


def test_dropping_a_plan_frees_its_memory(cupy):
    device = discovery.backend("cuda")
    plan = compile_on("cuda", gg.repeat(gg.input("x", 1024), (2**21, 1024)))
    held = device.free_memory()
    del plan
    gc.collect()
    assert device.free_memory() - held > 2**32


def test_few_kernels_stay_loaded_but_a_plan_keeps_its_own(cupy, monkeypatch):
    monkeypatch.setattr("ggpy_cuda.runtime.recording.SPARE_KERNELS", 2)
    plans = [compile_on("cuda", gg.input("x", 4 + n) * (n + 0.5)) for n in range(5)]
    gc.collect()
    assert len(discovery.backend("cuda").recorder.loaded) == 2
    assert [plan(x=np.ones(4 + n))[0] for n, plan in enumerate(plans)] == [0.5, 1.5, 2.5, 3.5, 4.5]


def test_weights_of_an_awkward_size_share_pages_and_keep_their_values(cupy):
    rows = 257  # of 4 KiB: each matrix is just over half of a page
    weights = [gg.const(np.full((rows, 1024), n, np.float32)) for n in range(200)]
    x = gg.input("x", 1024)
    plan = compile_on("cuda", [gg.mul_mat(w, x) for w in weights])
    assert [set(y) for y in plan(x=np.ones(1024))] == [{1024 * n} for n in range(200)]
    device = discovery.backend("cuda")
    sizes = {w.buffer(device).memory.ptr: w.buffer(device).memory.size for w in weights}
    assert sum(map(device.footprint, sizes.values())) < 1.03 * 200 * rows * 4096


def test_a_matvec_asks_that_its_weights_leave_the_cache_first(cupy, monkeypatch):
    device, windows, launch = discovery.backend("cuda"), [], driver.PreparedLaunch
    if device.gpu.architecture != 90:
        pytest.skip("other GPUs may have no cache policies")

    def watched(*arguments, streamed, **options):
        windows.append(streamed)
        return launch(*arguments, streamed=streamed, **options)

    monkeypatch.setattr(driver, "PreparedLaunch", watched)
    w = gg.const(np.ones((512, 1024), np.float32))
    assert set(compile_on("cuda", gg.mul_mat(w, gg.input("x", 1024)))(x=np.ones(1024))) == {1024}
    assert windows == [(w.buffer(device).memory.ptr, 2 << 20)]


def test_a_result_that_is_kept_stays_as_it_came(cupy):
    plan = compile_on("cuda", -gg.input("x", (2, 5000)))
    kept = [plan(x=np.full((2, 5000), number))[1] for number in range(20)]
    assert [set(row) for row in kept] == [{-number} for number in range(20)]
    assert all(row.flags.writeable for row in kept)


def test_a_large_result_is_written_straight_to_the_host(cupy, monkeypatch):
    rng, device = np.random.default_rng(0), discovery.backend("cuda")
    w, x = rng.standard_normal((2**17, 64)).astype(np.float16), rng.standard_normal((140, 64))
    given = gg.input("x", (gg.dim("rows", 140), 64))
    plan = compile_on(
        "cuda", gg.mul_mat(gg.const(w), given / gg.sum_rows(gg.abs(given))), fuse=False
    )
    expected = x / abs(x).sum(1, keepdims=True) @ w.T.astype(float)
    cuts = [np.s_[first : first + rows] for rows in (1, 3, 9, 130) for first in range(5)]
    with monkeypatch.context() as patch:
        patch.setattr(device, "read", None)
        kept = [plan(x=x[cut]) for cut in cuts]
    for cut, result in zip(cuts, kept):
        np.testing.assert_allclose(result, expected[cut], atol=1e-3)
        np.testing.assert_array_equal(plan.run({"x": x[cut]}, device=True).get(), result)


@pytest.mark.parametrize("rows", [1, 40])
def test_a_large_table_keeps_the_rows_that_a_matmul_does_not_write(cupy, rows):
    table, ids = np.arange(2**19, dtype=np.float32).reshape(1024, 512), np.arange(rows) * 7
    product = gg.mul_mat(gg.const(np.ones((512, 256), np.float16)), gg.input("x", (rows, 256)))
    plan = compile_on("cuda", gg.set_rows(gg.input("table", table.shape), product, gg.const(ids)))
    result = plan(table=table, x=np.ones((rows, 256)))
    table[ids] = 256
    np.testing.assert_array_equal(result, table)


def test_a_result_may_change_once_it_has_been_written_to_a_state(cupy):
    state, busy = gg.state(np.zeros(50_000)), gg.state(np.zeros(2**27, np.float32))
    ones = compile_on("cuda", state + 1)()
    work = compile_on("cuda", [], updates={busy: busy + 1})
    for _ in range(50):
        work()
    state.write(ones)
    ones[:] = 7
    assert (state.read() == 1).all()


def test_a_device_array_that_overflows_its_input_is_refused(cupy):
    plan = compile_on("cuda", -gg.input("x", 2, "f16"))
    assert plan(x=cupy.array([np.inf, 2], "f4")).tolist() == [-np.inf, -2]
    with pytest.raises(gg.ShapeError, match="f16"):
        plan(x=cupy.array([1e5, 2], "f4"))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_an_error_and_leaves_the_parent_working(cupy):
    plan = compile_on("cuda", -gg.input("x", 1))
    if not (child := os.fork()):
        try:
            plan(x=[1])
        except gg.BackendError as error:
            os._exit("forked" not in str(error))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert plan(x=[1]) == -1
