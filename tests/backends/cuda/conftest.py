import dataclasses

import pytest

from ggpy.runtime import discovery
from ggpy_cuda import CudaBackend

OLDER_CARDS = {
    "this card": {},
    "no warpgroups": {"warpgroups": False},
    "little shared memory": {"warpgroups": False, "shared_bytes": 91 << 10, "processors": 20},
}


@pytest.fixture(params=OLDER_CARDS)
def card(request, need, monkeypatch):
    """The device, also as older cards would use it."""
    device = discovery.backend(need("cuda"))
    changes = dict(OLDER_CARDS[request.param])
    changes["shared_bytes"] = min(changes.get("shared_bytes", 2**30), device.card.shared_bytes)
    monkeypatch.setattr(device, "card", dataclasses.replace(device.card, **changes))
    return device


@pytest.fixture
def launched(monkeypatch):
    """Every launch that is recorded."""
    launches, original = [], CudaBackend._launch

    def watched(self, launch, *rest):
        launches.append(launch)
        original(self, launch, *rest)

    monkeypatch.setattr(CudaBackend, "_launch", watched)
    return launches
