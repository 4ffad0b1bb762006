"""Split-K: several blocks each compute a part of one sum, and one of them adds up the parts."""

from ggpy_vulkan.kernels.source import Shader, render
from ggpy_vulkan.runtime.launch import Field, Gpu, Launch


def use_split_k(shader: Shader) -> None:
    fenced = shader.gpu.device_fences
    shader.headers.append(render("split_k.comp", fenced=int(fenced)))
    if not fenced:
        shader.fields.append(Field("reducing", "int"))


def with_reduction(launch: Launch, splits: int, gpu: Gpu) -> list[Launch]:
    """Where blocks cannot see each other's stores, a second launch adds up the parts."""
    if gpu.device_fences:
        return [launch]
    return [
        launch._replace(arguments={**launch.arguments, "reducing": at}, light=at > 0)
        for at in range(1 + (splits > 1))
    ]
