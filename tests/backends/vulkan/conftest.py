from dataclasses import replace

import pytest

from ggpy.runtime import discovery
from ggpy_vulkan import VulkanBackend
from tests.backends.vulkan.emulation import HOPPER, emulated


@pytest.fixture(scope="session")
def vulkan(need):
    return discovery.backend(need("vulkan"))


@pytest.fixture(scope="session")
def claiming(vulkan):
    """`claiming(most_blocks=3)` is the same device anew, with those limits in place of its own."""
    return lambda **limits: VulkanBackend("vulkan", replace(vulkan.adapter, **limits))


@pytest.fixture(scope="session")
def least(vulkan, claiming):
    """No optional feature, the lowest limits, and memory that is not coherent."""
    masked = dict.fromkeys(("short_stores", "byte_dots", "matrices", "device_fences"), False)
    lowered = {"subgroup": 1, "most_threads": 128, "shared_bytes": 16 << 10, "push_bytes": 32}
    return claiming(
        card=replace(vulkan.card, **masked, **lowered, software=False),
        most_blocks=3,
        staging_bytes=4096,
        mapped_memory=(),
        host_memory=tuple(replace(x, coherent=False) for x in vulkan.adapter.host_memory),
    )


@pytest.fixture(scope="session")
def large(vulkan, claiming):
    if vulkan.adapter.kind != "software":
        return vulkan
    return claiming(card=replace(HOPPER, shared_bytes=24 << 10, push_bytes=128, limits_loops=True))


@pytest.fixture(params=["least", "large"])
def device(request, vulkan, claiming, monkeypatch):
    """The backend, with the names of the shaders that it has been given in `ran`, their
    `sources`, and in `shares` among how many blocks the last one shares out a sum."""
    from ggpy_vulkan.driver import pipelines

    if isinstance(request.param, int):  # a size of subgroup
        if vulkan.adapter.kind != "software":
            pytest.skip("a real device runs only its own size of subgroup")
        card = replace(vulkan.card, subgroup=request.param, matrices=False, software=False)
        backend = claiming(card=card)
    else:
        backend = request.getfixturevalue(request.param)
    spirv, emulates = pipelines.spirv, backend.card.subgroup not in (1, vulkan.card.subgroup)
    monkeypatch.setattr(backend, "ran", [], raising=False)
    monkeypatch.setattr(backend, "sources", {}, raising=False)
    monkeypatch.setattr(backend, "shares", None, raising=False)
    record = backend.device.record

    def noting(dispatches, used):
        joins = [bool(dispatch.values.get("joining")) for dispatch in dispatches]
        backend.ran += ["join" if join else x.code.name for x, join in zip(dispatches, joins)]
        backend.sources = {dispatch.code.name: dispatch.code.source for dispatch in dispatches}
        backend.shares = dispatches[-1].values.get("shares") if dispatches else None
        return record(dispatches, used)

    monkeypatch.setattr(backend.device, "record", noting)
    if emulates:
        real = vulkan.card.subgroup
        monkeypatch.setattr(pipelines, "spirv", lambda x, tool: spirv(emulated(x, real), tool))
    return backend
