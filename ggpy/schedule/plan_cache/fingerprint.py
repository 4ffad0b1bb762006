"""Describes the code that schedules a plan, as it is in this process: its source and its tables.

A program may change a registry, a cost or a constant after importing it. What it makes of ggpy's
own parts gives another description. Code from anywhere else cannot be described.
"""

import enum
import functools
import os
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any

from ggpy.graph.tensor import Tensor
from ggpy.schedule.plan_cache.records import Unstorable
from ggpy.system import sources

OWN = ("ggpy", "ggpy_patterns", "ggpy_numpy", "ggpy_cpu", "ggpy_cuda", "ggpy_vulkan")
_CORE_FOLDERS = ("codegen", "fusion", "graph", "quant", "runtime", "schedule")
_SCALARS = (type(None), bool, int, float, str)


def is_own(module: str) -> bool:
    return module.partition(".")[0] in OWN


def fingerprint(values: Iterable[Any], modules: Iterable[str]) -> list[Any]:
    """Of these values, of these modules, and of the modules of every function among the values."""
    walk = _Walk()
    for value in values:
        walk.visit(value)
    names = sorted({*modules, *walk.modules})
    for name in names:
        walk.note_names(name, vars(sys.modules[name]))
    packages = sorted({name.partition(".")[0] for name in names})
    return [*walk.words, *map(_source, packages)]


def _source(package: str) -> list[str]:
    folder = os.path.dirname(sys.modules[package].__file__ or "")
    inner = _CORE_FOLDERS if package == "ggpy" else ()
    found = [sources.digest(os.path.join(folder, name)) for name in inner]
    found.append(sources.digest(folder, deep=False) if inner else sources.digest(folder))
    if not all(found):
        raise Unstorable(f"{package} is installed without its source")
    return found


class _Walk:
    def __init__(self) -> None:
        self.words: list[Any] = []
        self.modules: set[str] = set()
        self._seen: dict[int, tuple[int, Any]] = {}  # each value is held, so its id stays its own

    def visit(self, value: Any) -> None:
        kind, words = type(value), self.words
        if kind in _SCALARS:
            words.append(value)
        elif kind in (tuple, list, dict):
            words.append([len(value)])
            for part in (*value, *value.values()) if kind is dict else value:
                self.visit(part)
        elif id(value) in self._seen:
            words.append(["again", self._seen[id(value)][0]])
        else:
            self._seen[id(value)] = len(self._seen), value
            words.append([kind.__qualname__])
            self.visit(self._parts(value))

    def _parts(self, value: Any) -> Any:
        if isinstance(value, types.FunctionType):
            self._enter(module := _module(value))
            held = [cell.cell_contents for cell in value.__closure__ or ()]
            code = value.__code__
            return module, code.co_qualname, code.co_firstlineno, value.__defaults__, held
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if isinstance(value, functools._lru_cache_wrapper):
            return value.__wrapped__
        if isinstance(value, types.BuiltinFunctionType) and _is_standard(value.__module__ or "?"):
            return value.__module__, value.__name__
        if isinstance(value, type):
            self._enter(value.__module__)
            return value.__module__, value.__qualname__
        self._enter(type(value).__module__)
        if isinstance(value, enum.Enum | Tensor):  # a template's tensors follow from its functions
            return repr(value)
        if isinstance(value, tuple):
            return tuple(value)
        if not hasattr(value, "__dict__"):
            raise Unstorable(f"it uses a {type(value).__name__}")
        return {name: part for name, part in vars(value).items() if not name.startswith("__")}

    def _enter(self, module: str) -> None:
        if not is_own(module):
            raise Unstorable(f"it uses code from {module}")
        self.modules.add(module)

    def note_names(self, module: str, names: Mapping[str, Any], is_class: bool = False) -> None:
        """What a module's constants, functions and methods are bound to."""
        for name, value in list(names.items()):
            if callable(value) and not _is_expected(value):
                raise Unstorable(f"{module}.{name} has been replaced")
            if isinstance(value, type) and value.__module__ == module and not is_class:
                self.note_names(module, vars(value), is_class=True)
            elif isinstance(value, type | types.FunctionType):
                self.words.append(value.__qualname__)
            elif name.isupper() and _is_plain(value):
                self.words.append(repr(value))


def _module(function: types.FunctionType) -> str:
    """Where it was written. A wrapper takes on the `__module__` of what it wraps."""
    return function.__globals__.get("__name__", "?")


def _is_standard(module: str) -> bool:
    package = module.partition(".")[0]
    return package == "numpy" or (package in sys.stdlib_module_names and package != "unittest")


def _is_expected(value: Any) -> bool:
    """Whether ggpy's own source could have bound a name to this."""
    if isinstance(value, functools.partial):
        return _is_expected(value.func)
    if isinstance(value, types.MethodType | staticmethod):
        return _is_expected(value.__func__)
    if isinstance(value, types.FunctionType):
        module = _module(value)
        if value.__code__.co_filename == "<string>":  # a dataclass's or a named tuple's method
            return module != "__main__"
    else:
        module = (value if isinstance(value, type) else type(value)).__module__
    return is_own(module) or _is_standard(module)


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, (*value, *value.values())))
    return all(map(_is_plain, value)) if isinstance(value, tuple) else type(value) in _SCALARS
