import dataclasses

import pytest

from ggpy.runtime import discovery
from ggpy_cuda.runtime.recording import Recording

OLDER_GPUS = {
    "this GPU": {},
    "no wgmma": {"wgmma": False},
    "little shared memory": {"wgmma": False, "shared_bytes": 91 << 10, "sm_count": 20},
}


@pytest.fixture(params=OLDER_GPUS)
def gpu(request, need, monkeypatch):
    """The device, also as older GPUs would use it."""
    device = discovery.backend(need("cuda"))
    changes = dict(OLDER_GPUS[request.param])
    changes["shared_bytes"] = min(changes.get("shared_bytes", 2**30), device.gpu.shared_bytes)
    monkeypatch.setattr(device, "gpu", dataclasses.replace(device.gpu, **changes))
    return device


@pytest.fixture
def launched(monkeypatch):
    """Every launch that is recorded."""
    launches, original = [], Recording._prepare

    def watched(self, launch, *rest):
        launches.append(launch)
        return original(self, launch, *rest)

    monkeypatch.setattr(Recording, "_prepare", watched)
    return launches
