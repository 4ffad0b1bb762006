"""Reads a plain command line by a command's Typer declarations, but without Typer's parser.

That parser takes longer to set up than a small model takes to load. It still gets all that is not
plainly right, so help, errors and rare spellings are its own.
"""

import enum
import inspect
import re
import types
import typing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from typer import Option

_NUMBERS = {int: r"-?[0-9]{1,18}", float: r"-?[0-9]{1,18}(\.[0-9]+)?"}
_UNDERSTOOD = {"default", "param_decls", "help", "min", "max"}


class _Flag(NamedTuple):
    parameter: str
    kind: type
    is_list: bool
    option: Any


class _NotPlain(Exception):
    pass


def read(command: Callable[..., None], words: Sequence[str]) -> dict[str, Any] | None:
    """The arguments that Typer would call the command with, or None to leave the line to it."""
    parameters = inspect.signature(command).parameters
    arguments = {name: each.default for name, each in parameters.items()}
    rest = list(words)
    try:
        flags = dict(pair for each in parameters.values() for pair in _declared(each))
        given = set()
        while rest:
            word = rest.pop(0)
            name, equals, text = word.partition("=") if word[:2] == "--" else (word, "", "")
            flag = flags.get(name)
            if flag is None or (flag.parameter in given and not flag.is_list):
                raise _NotPlain
            if flag.kind is bool and not equals:
                value = True
            else:
                value = _value(flag, text if equals or not rest else rest.pop(0))
            earlier = arguments[flag.parameter] if flag.parameter in given else []
            arguments[flag.parameter] = [*earlier, value] if flag.is_list else value
            given.add(flag.parameter)
    except _NotPlain:
        return None
    return None if any(x is inspect.Parameter.empty for x in arguments.values()) else arguments


def _declared(parameter: inspect.Parameter) -> list[tuple[str, _Flag]]:
    if typing.get_origin(parameter.annotation) is not typing.Annotated:
        raise _NotPlain
    kind, option = typing.get_args(parameter.annotation)
    usual = Option()
    unusual = {name for name, value in vars(option).items() if value != vars(usual).get(name)}
    if type(option) is not type(usual) or not unusual <= _UNDERSTOOD:
        raise _NotPlain
    if typing.get_origin(kind) in (types.UnionType, typing.Union):
        kind = typing.get_args(kind)[0]
    if is_list := typing.get_origin(kind) is list:
        (kind,) = typing.get_args(kind)
    # In an annotation, what `Option` takes for the default is the first name.
    names = [x for x in (option.default, *option.param_decls) if isinstance(x, str)]
    flag = _Flag(parameter.name, kind, is_list, option)
    return [(name, flag) for name in names or ["--" + parameter.name.replace("_", "-")]]


def _value(flag: _Flag, text: str) -> Any:
    kind, least, most = flag.kind, flag.option.min, flag.option.max
    if kind in _NUMBERS and re.fullmatch(_NUMBERS[kind], text):
        number = kind(text)
        if (least is None or least <= number) and (most is None or number <= most):
            return number
    elif kind in (str, Path) and text and (text == "-" or text[0] != "-"):
        return kind(text)
    elif isinstance(kind, enum.EnumType):
        choices: Any = kind
        if text in [each.value for each in choices]:
            return choices(text)
    raise _NotPlain
