"""The kernel of a copy between buffers."""

from ggpy.rounding import ceil_div
from ggpy.runtime.backend import Copy
from ggpy_vulkan.kernels.source import Shader, render
from ggpy_vulkan.runtime.launch import Argument, Gpu, Launch


def copy_launch(task: Copy, gpu: Gpu) -> Launch:
    """A shader copies, so that a recording has one kind of command and of barrier."""
    nbytes = task.source.nbytes
    arguments: dict[str, Argument] = {**task._asdict(), "nbytes": nbytes}
    blocks = ceil_div(nbytes, 16 * gpu.threads)
    return Shader(gpu).launch("copy", render("copy.comp"), arguments, blocks)
