"""What loading a model leaves alone: slow imports, and a second copy of the weights."""

import re
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ggpy as gg
from ggpy.formats.files import map_file
from ggpy_cpu import CpuBackend
from ggpy_cpu.ops import weights
from ggpy_cpu.runtime import memory
from tests.llm import tiny
from tests.measures import nmse


def test_a_bf16_model_runs_without_importing_ml_dtypes(tmp_path):
    settings, tensors = tiny.llama(tied=True)
    stored = {name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in tensors.items()}
    folder = tiny.write_llama_folder(tmp_path, settings, stored)
    script = (
        "import sys; from ggpy import llm; llm.load(sys.argv[1], 'cpu').logits([1]);"
        "assert 'ml_dtypes' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, str(folder)], check=True)


def resident_bytes(path: Path) -> int:
    mappings = Path("/proc/self/smaps").read_text()
    return 1024 * int(re.search(rf"{re.escape(str(path))}\n.*?Rss: +(\d+)", mappings, re.S)[1])


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's account of the pages")
def test_repacked_weights_leave_their_file_out_of_memory(tmp_path, monkeypatch, tuned_backend):
    monkeypatch.setattr(weights, "BAND_BYTES", 100_000)
    random = np.random.default_rng(0)
    values, x = random.normal(size=(4099, 256)), random.normal(size=(1, 256))
    path = tmp_path / "weights"
    gg.const(values, dtype="q8_0").data.tofile(path)
    weight = gg.const(map_file(path), dtype="q8_0", shape=values.shape)
    assert weight.data.any(axis=1).all() and resident_bytes(path) >= weight.nbytes
    plan = gg.compile(gg.mul_mat(weight, gg.input("x", x.shape)), tuned_backend)
    assert nmse(plan(x=x), x @ values.T) < 1e-3
    assert resident_bytes(path) < weight.nbytes // 10


UNNEEDED = "gguf huggingface_hub jinja2 numba pydantic rich ggpy_cuda ggpy_tools.conformance"


def test_a_run_imports_nothing_that_it_does_not_need(tmp_path):
    folder = tiny.write_llama_folder(tmp_path, *tiny.llama(tied=True))
    tiny.write_tokenizer(folder)
    script = (
        "import atexit, gc, sys; from ggpy_tools.cli import main;"
        "atexit.register(lambda: print(gc.isenabled(), *sys.modules, file=sys.stderr)); main()"
    )
    flags = ["run", "-m", folder, "-b", "numpy", "-p", "a", "-n", "2", "--temp", "0"]
    ended = subprocess.run([sys.executable, "-c", script, *flags], capture_output=True, check=True)
    collects, *modules = ended.stderr.decode().splitlines()[-1].split()
    assert collects == "True" and "ggpy.llm" in modules
    assert not set(modules) & set(UNNEEDED.split())


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no huge pages"
)
@pytest.mark.parametrize(
    ("favours_start", "limit", "is_small"),
    [(True, -1, True), (True, 60, False), (False, -1, False)],
)
def test_only_a_start_in_a_hurry_gives_up_slow_huge_pages(
    monkeypatch, favours_start, limit, is_small
):
    monkeypatch.setattr(memory, "SLOW_SECONDS", limit)
    backend, values = CpuBackend(), np.random.default_rng(0).normal(size=(1024, 256))
    backend.favours_start = favours_start
    weight, x = gg.const(values, "q8_0"), values[:1]
    plan = gg.compile(gg.mul_mat(weight, gg.input("x", x.shape)), backend)
    assert nmse(plan(x=x), x @ values.T) < 1e-3
    middle = weight.buffer(backend).memory.ctypes.data + memory.SLAB_BYTES // 2
    mappings = re.findall(
        r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S
    )
    (flags,) = (flags for low, high, flags in mappings if int(low, 16) <= middle < int(high, 16))
    assert ("nh" in flags.split()) == is_small
