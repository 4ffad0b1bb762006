import logging
import os
import subprocess
import sys

import numpy as np
import pytest

import ggpy as gg
from ggpy.codegen.cache import KERNELS, cached
from ggpy.codegen.ir.lower import lower
from ggpy.system import cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GGPY_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_kernel_is_built_once_for_each_key(folder, caplog):
    caplog.set_level(logging.INFO, "ggpy.compile")
    results = [cached("test", "k", key, lambda n=n: bytes([n])) for n, key in enumerate("aab")]
    assert results == [b"\0", b"\0", b"\2"]
    assert len(caplog.records) == 2


def test_a_damaged_file_is_built_again(folder):
    cached("test", "k", "key", lambda: b"machine code")
    (path,) = (x for x in folder.rglob("*") if x.is_file())
    path.write_bytes(path.read_bytes()[:-1])
    assert cached("test", "k", "key", lambda: b"again") == b"again"


def test_a_folder_that_cannot_be_made_costs_only_time(folder):
    folder.write_text("a file is in the way")
    assert cached("test", "k", "key", lambda: b"code") == b"code"


def test_the_least_recently_used_kernels_go_when_the_cache_is_full(folder, monkeypatch):
    def stored():
        return {path.name.partition("-")[0]: path for path in folder.glob("*/*/*")}

    monkeypatch.setattr(KERNELS, "most_bytes", 3 * 4096)
    for age, name in enumerate("abc"):
        cached(f"backend {name}", name, "key", lambda: b"code")
        os.utime(stored()[name], (age, age))
    assert cached("backend a", "a", "key", pytest.fail) == b"code"
    cached("backend a", "d", "key", lambda: b"code")
    assert stored().keys() == {"a", "c", "d"}
    cached("backend a", "e", "key", lambda: bytes(5000))
    assert len(stored()) == 2 and "e" in stored() and "c" not in stored()


def test_a_start_that_compiles_nothing_does_not_list_the_cache(folder, monkeypatch):
    cached("test", "k", "key", lambda: b"code")
    monkeypatch.setattr(KERNELS, "_room", {})
    monkeypatch.setattr(cache, "_trim", lambda *_: pytest.fail("it was listed"))
    assert cached("test", "k", "key", pytest.fail) == b"code"


SOFT_MAX = """
import sys, numpy as np, ggpy as gg
if sys.argv[2:]:
    import resource
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))  # each write fails half way
plan = gg.compile(gg.soft_max(gg.input("x", (2,))), sys.argv[1], fallback=False)
assert np.allclose(plan(x=np.log([1, 3])), [0.25, 0.75])
"""


def test_processes_may_fill_one_cache_at_once(folder, need):
    command = [sys.executable, "-c", SOFT_MAX, need("cpu")]
    assert [each.wait() for each in [subprocess.Popen(command) for _ in range(2)]] == [0, 0]
    files = {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}
    subprocess.run(command, check=True)
    assert files and not any(path.name.startswith(".") for path in files)
    assert all(path.stat().st_mtime_ns == time for path, time in files.items())  # none was damaged


def test_a_full_disk_costs_only_time_and_leaves_no_part_of_a_file(folder, need):
    pytest.importorskip("resource")
    subprocess.run([sys.executable, "-B", "-c", SOFT_MAX, need("cpu"), "full"], check=True)
    assert folder.is_dir() and not any(path.is_file() for path in folder.rglob("*"))


def test_a_program_does_not_depend_on_how_many_tokens_or_slots_there_are():
    def program(tokens, slots):
        x, pool = gg.input("x", (1, tokens, 96)), gg.state(np.zeros((slots, 96)))
        last = gg.get_rows(pool, gg.input("slot", (1, 1), "i32"))
        normed = gg.norm(x, 1e-5)
        (step,) = gg.compile(gg.concat(last, normed[:, :-1], 1) - normed, "cpu").steps
        return lower(step.span).program

    assert program(16, 2) == program(37, 64)
