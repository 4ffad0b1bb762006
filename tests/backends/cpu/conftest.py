"""A cpu backend for each instruction set that this CPU has."""

import pytest

import ggpy as gg
from ggpy_cpu import CpuBackend
from ggpy_cpu.target import TARGETS, DotInstruction, choose_target, lacking


def _shapes_of(name):
    """Another CPU's lanes and tiles, in instructions that this one has."""
    host = choose_target(None)
    return TARGETS[name]._replace(
        architecture=host.architecture, features=host.features, dot=DotInstruction.PLAIN
    )


USABLE = {name: target for name, target in TARGETS.items() if not lacking(target)}
if "avx512" not in USABLE:
    USABLE["avx512-shapes"] = _shapes_of("avx512")


@pytest.fixture(scope="session", params=USABLE)
def cpu(request):
    return CpuBackend(target=USABLE[request.param])


@pytest.fixture
def compiled(cpu):
    """`gg.compile` on that backend alone."""
    return lambda outputs, **options: gg.compile(outputs, cpu, fallback=False, **options)
