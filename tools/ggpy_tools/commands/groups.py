"""Lets commands share a group of flags, declared once as the fields of a dataclass."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any


def expanded(command: Callable[..., None]) -> Callable[..., None]:
    """The command as Typer needs it: each dataclass parameter is replaced by its fields."""
    groups: dict[str, Any] = {}
    flags: list[inspect.Parameter] = []
    for name, each in inspect.signature(command).parameters.items():
        if isinstance(each.annotation, type) and dataclasses.is_dataclass(each.annotation):
            groups[name] = each.annotation
        flags += inspect.signature(groups[name]).parameters.values() if name in groups else [each]

    @functools.wraps(command)
    def call(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{x.name: given.pop(x.name) for x in dataclasses.fields(group)})
        command(**given)

    signature = inspect.Signature([x.replace(kind=x.KEYWORD_ONLY) for x in flags])
    call.__signature__ = signature  # type: ignore[attr-defined]
    call.__annotations__ = {x.name: x.annotation for x in flags}
    return call
