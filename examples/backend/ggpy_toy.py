"""A whole ggpy backend, for a make-believe device that computes in f32 with NumPy.

It has a few primitives. The scheduler decomposes norms, softmax and RoPE into those, and sends
whatever is left to the CPU, so this runs every model.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

import ggpy as gg
from ggpy_numpy import functions
from ggpy_patterns import lerp

Launch = Callable[..., np.ndarray]
"""What a kernel returns is up to the backend: only its `record` ever sees it."""

registry = gg.Registry()


# A condition returns the reason why a kernel does not take a span, or None.


def in_floats(span: gg.Span) -> str | None:
    others = {x.dtype for x in span.arguments + span.outputs} - {"f32", "f16"}
    return "it reads and writes only f32 and f16" if others else None


def one_matrix(span: gg.Span) -> str | None:
    weight, _ = span.arguments
    return "it takes no batch of weights" if weight.ndim > 2 else None


# A kernel turns a span into a launch. It is called once, when a plan is compiled.


@registry.runs(*gg.ops_of("elementwise"), when=in_floats)
def elementwise(span: gg.Span) -> Launch:
    """Each of these ops carries its formula, so this also serves those that are added later."""
    node = span.node
    return lambda *operands: node.op.expression(functions, *operands, **node.params)


@registry.runs(gg.sum_rows, when=in_floats)
def sum_rows(span: gg.Span) -> Launch:
    return lambda x: x.sum(-1, keepdims=True)


@registry.runs(gg.max_rows, when=in_floats)
def max_rows(span: gg.Span) -> Launch:
    return lambda x: np.fmax.reduce(x, -1, keepdims=True, initial=-np.inf)


@registry.runs(gg.concat, when=in_floats)
def concat(span: gg.Span) -> Launch:
    return lambda a, b: np.concatenate([a, b], span.node.params["axis"])


@registry.runs(gg.mul_mat, when=(in_floats, one_matrix))
def mul_mat(span: gg.Span) -> Launch:
    return lambda weight, x: x @ weight.T


@registry.fuses(lerp, when=in_floats)
def fused_lerp(span: gg.Span) -> Launch:
    """Three ops in one kernel. The arguments are the pattern's, however the graph ordered them."""
    return lambda cur, prev, weight: cur + (prev - cur) * weight


class ToyBackend(gg.Backend):
    """Its memory is bytearrays, which the rest of ggpy reaches only through these methods."""

    registry = registry
    description = "an example, in NumPy"
    priority = -1  # never the default, and never a fallback
    rates = gg.Rates(launch=5e-6, bandwidth=5e9, flops=1e9, matmul_flops=20e9)

    def allocate(self, nbytes: int) -> gg.Buffer:
        return gg.Buffer(bytearray(nbytes), 0, nbytes)

    def write(self, buffer: gg.Buffer, values: np.ndarray) -> None:
        _bytes(buffer)[:] = values.reshape(-1).view(np.uint8)

    def read(self, buffer: gg.Buffer) -> np.ndarray:
        return _bytes(buffer).copy()

    def record(
        self,
        tasks: Sequence[gg.Run | gg.Copy],
        buffers: Callable[[gg.Tensor], gg.Buffer],
        options: gg.Options,
    ) -> Callable[[], None]:
        """Look every address up now, so that a call only has to launch."""
        commands: list[Callable[[], None]] = []
        for task in tasks:
            if isinstance(task, gg.Copy):
                source, destination = _bytes(task.source), _bytes(task.destination)
                commands.append(functools.partial(np.copyto, destination, source))
            else:
                arguments = [_array(buffers(x.base), x) for x in task.span.arguments]
                (output,) = (_array(buffers(x), x) for x in task.span.outputs)
                commands.append(functools.partial(_run, task.launch, arguments, output))

        def replay() -> None:
            with np.errstate(all="ignore"):
                for command in commands:
                    command()

        return replay


def _bytes(buffer: gg.Buffer) -> np.ndarray:
    return np.frombuffer(buffer.memory, np.uint8, buffer.nbytes, buffer.offset)


def _array(buffer: gg.Buffer, tensor: gg.Tensor) -> np.ndarray:
    """A tensor may be a view: strides and an offset, in elements, into the buffer of its base."""
    base = _bytes(buffer).view({"f32": np.float32, "f16": np.float16}[tensor.dtype])
    return tensor.layout.of(base)


def _run(launch: Launch, arguments: list[np.ndarray], output: np.ndarray) -> None:
    output[...] = launch(*(x.astype(np.float32, copy=False) for x in arguments))
