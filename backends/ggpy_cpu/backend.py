"""What the cpu backend declares, and how it stores consts and records plans."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import ggpy as gg
from ggpy.codegen.ir.lower import lowers_to
from ggpy.codegen.ir.program import Form
from ggpy.fusion.registry import Condition
from ggpy.fusion.span import Options
from ggpy.graph.const import Const
from ggpy.graph.dtypes import QUANTISED
from ggpy.graph.op import Kind, ops_of
from ggpy.graph.ops.attention import EXTENDED
from ggpy.graph.ops.recurrence import RULES
from ggpy.runtime.backend import Buffer, Buffers, Rates, Task
from ggpy.system.forks import cached_property, pause_for_forks
from ggpy.system.mapped import release_pages
from ggpy_cpu import cores
from ggpy_cpu.crew import Crew
from ggpy_cpu.kernels import (
    attention,
    chunks,
    matmul,
    packed,
    recurrence,
    rows,
    scans,
    sorting,
    wkv4,
)
from ggpy_cpu.launch import Launch, Launcher
from ggpy_cpu.pages import Slabs
from ggpy_cpu.recording import Recording, Step, address, step_of
from ggpy_cpu.target import Target, choose_target
from ggpy_patterns import NAMED, matmul_program, recurrence_program, row_program


def _kernel(launcher: Launcher, *when: Condition, general: bool = False) -> gg.Kernel:
    """Code is generated when a plan is recorded, as only the backend knows its target."""
    return gg.Kernel(lambda span: launcher, when, general)


def _skeleton(launcher: Launcher, form: Form, *when: Condition) -> gg.Kernel:
    return _kernel(launcher, lowers_to(form), *when, general=True)


def _form(name: str, launcher: Launcher, cost: Callable[[gg.Span], float]) -> gg.Kernel:
    kernel = _skeleton(launcher, Form.RECURRENCE, recurrence.plain_inner_matmuls)
    return replace(kernel, cost=cost, form=name)


row_kernel = _skeleton(rows.launch, Form.ROWS)
matmul_kernel = _skeleton(matmul.launch, Form.MATMUL, matmul.whole_quantised_rows)
recurrence_kernel = _form("recurrent", recurrence.launch, chunks.recurrent_seconds)
chunked_kernel = _form("chunked", chunks.launch, chunks.chunked_seconds)

registry = gg.Registry()
registry.runs(*ops_of(Kind.ELEMENTWISE, Kind.ROW, Kind.GATHER, Kind.SCATTER), kernel=row_kernel)
registry.runs(*ops_of(Kind.MATMUL), kernel=matmul_kernel)
registry.runs(*RULES, kernel=recurrence_kernel)
registry.runs(*RULES, kernel=chunked_kernel)
registry.runs(gg.flash_attn_ext, EXTENDED, kernel=_kernel(attention.launch))
registry.runs(gg.ssm_scan, kernel=_kernel(scans.launch_ssm_scan))
registry.runs(gg.rwkv_wkv4, kernel=_kernel(wkv4.launch))
registry.runs(gg.cumsum, kernel=_kernel(scans.launch_cumsum))
registry.runs(gg.solve_tri, kernel=_kernel(scans.launch_solve_tri))
registry.runs(gg.argsort, gg.top_k, kernel=_kernel(sorting.launch))
registry.fuses(*NAMED, row_program, kernel=row_kernel)
registry.fuses(matmul_program, kernel=matmul_kernel)
registry.fuses(recurrence_program, kernel=recurrence_kernel)
registry.fuses(recurrence_program, kernel=chunked_kernel)


class CpuBackend(gg.HostBackend):
    """`target` names an instruction set; by default it is the best that this CPU has."""

    registry = registry
    priority = 10
    rates = Rates(launch=2e-7, bandwidth=25e9, flops=40e9, matmul_flops=150e9)

    def __init__(self, name: str = "cpu", target: str | Target | None = None) -> None:
        super().__init__(name)
        self.target = choose_target(target)
        self.threads = cores.physical_cores()
        self.description = f"{self.target.name} kernels on {self.threads} cores"
        self.hardware = f"{self.target.name} x {self.threads}"
        self._slabs = Slabs(self.allocate)
        pause_for_forks(self.lock)

    @cached_property
    def _crew(self) -> Crew:
        return Crew(self.target)

    def store(self, const: Const) -> Buffer:
        if const.dtype not in QUANTISED or not const.size:
            return super().store(const)
        buffer = self._slabs.take(packed.packed_bytes(const, self.target))
        for rows_read, call in packed.repack_calls(const, self.target, address(buffer)):
            steps = [Step(Launch([[call]]))]
            with self.lock:
                Recording(steps, lambda _: buffer, self.allocate, self._crew, self.threads)()
            release_pages(rows_read)
        return buffer

    def record(
        self, tasks: Sequence[Task], buffers: Buffers, options: Options
    ) -> Callable[[], None]:
        steps = [step_of(task, buffers, self.target) for task in tasks]
        # Threads beyond the processors could only take turns.
        threads = min(options.threads or self.threads, cores.logical_cores())
        return Recording(steps, buffers, self._scratch, self._crew, threads)

    def _scratch(self, nbytes: int) -> Buffer:
        self.claim_scratch(nbytes)
        return self.allocate(nbytes)
