"""A cpu backend for each instruction set that this CPU has."""

import pytest

import ggpy as gg
from ggpy_cpu import CpuBackend
from ggpy_cpu.runtime import compiler
from ggpy_cpu.target import TARGETS, DotInstruction, choose_target, lacking
from tests.backends.cpu.emulated_amx import EmulatingCode


def _shapes_of(name):
    """Another CPU's lanes and tiles, in instructions that this one has."""
    host = choose_target(None)
    return TARGETS[name]._replace(
        architecture=host.architecture, features=host.features, dot=DotInstruction.PLAIN
    )


USABLE = {name: target for name, target in TARGETS.items() if not lacking(target)}
AMX = USABLE.pop("amx", None)  # it rounds otherwise, and has tests of its own
if "avx512bw" not in USABLE:
    USABLE["avx512-shapes"] = _shapes_of("avx512")


def pytest_generate_tests(metafunc):
    """A target that differs from another only in its integer products runs only the matmuls."""
    if "cpu" in metafunc.fixturenames:
        twins = {"avx512bw": "avx512", "avxvnni": "avx2", "i8mm": "neon"}
        every = metafunc.definition.path.stem == "test_matmuls"
        names = [name for name in USABLE if every or twins.get(name) not in USABLE]
        metafunc.parametrize("cpu", names, indirect=True, scope="session")


@pytest.fixture(scope="session")
def cpu(request):
    return CpuBackend(target=USABLE[request.param])


@pytest.fixture(scope="session")
def without_amx():
    """The best target that multiplies any number of rows as Q8."""
    return CpuBackend(target=next(iter(USABLE.values())))


@pytest.fixture
def compiled(cpu):
    """`gg.compile` on that backend alone."""
    return lambda outputs, **options: gg.compile(outputs, cpu, fallback=False, **options)


@pytest.fixture
def amx(monkeypatch):
    """The real one if this CPU has it. If not, its instructions are emulated."""
    monkeypatch.setattr(compiler, "Code", EmulatingCode)
    if "avx512" in USABLE:
        return CpuBackend(target=AMX or USABLE["avx512"]._replace(has_amx=True))
    return CpuBackend(target=_shapes_of("amx"))
