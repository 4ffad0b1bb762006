"""The default backend is the best, and finding it opens and imports no more than it must."""

import subprocess
import sys
import types

import pytest

import ggpy as gg
from ggpy.runtime import discovery


@pytest.mark.parametrize(
    ("is_software", "best", "opened"), [(False, "gpu", ["gpu"]), (True, "mid", ["gpu", "mid"])]
)
def test_no_device_is_opened_that_cannot_be_the_best(monkeypatch, is_software, best, opened):
    seen = []

    def entry(priority):
        def start(self, name):
            gg.HostBackend.__init__(self, name)
            seen.append(name)
            if name == "gpu" and is_software:
                self.priority = -1

        kind = type("Kind", (gg.HostBackend,), {"priority": priority, "__init__": start})
        return types.SimpleNamespace(load=lambda: kind)

    entries = {"low": entry(0), "gpu": entry(50), "mid": entry(10)}
    monkeypatch.setattr(discovery, "_entry_points", lambda: entries)
    monkeypatch.setattr(discovery, "_open", discovery._open.__wrapped__)
    assert discovery.best_backend().name == best and seen == opened


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always ask Vulkan's drivers")
@pytest.mark.parametrize(("file", "is_loaded"), [("null", False), ("dri", True)])
def test_vulkan_is_asked_only_where_there_may_be_a_gpu(file, is_loaded):
    script = f"""if True:
        import os, sys, ggpy_cuda
        from ggpy.runtime import discovery
        ggpy_cuda.may_have_device = lambda: False
        listed = os.listdir
        os.listdir = lambda path: [{file!r}] if path == "/dev" else listed(path)
        discovery.best_backend()
        print("ggpy_vulkan.backend" in sys.modules, "ggpy_cuda.backend" in sys.modules)
    """
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed == f"{is_loaded} False\n"
