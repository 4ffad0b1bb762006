"""Split-K: several blocks each compute a part of one sum, and one of them adds up the parts."""

from ggpy_vulkan.launch import Card, Field, Launch
from ggpy_vulkan.source import Shader, filled


def use_shares(shader: Shader) -> None:
    fenced = shader.card.device_fences
    shader.headers.append(filled("shares.comp", fenced=int(fenced)))
    if not fenced:
        shader.fields.append(Field("joining", "int"))


def joined(launch: Launch, shares: int, card: Card) -> list[Launch]:
    """Where blocks cannot see each other's stores, a second launch adds up the parts."""
    if card.device_fences:
        return [launch]
    return [
        launch._replace(arguments={**launch.arguments, "joining": at}, light=at > 0)
        for at in range(1 + (shares > 1))
    ]
