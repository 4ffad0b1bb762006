"""Finding backends through the `ggpy.backends` entry point."""

import contextlib
import functools
import importlib
import threading
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ggpy.errors import BackendError
from ggpy.runtime.backend import Backend

_opening = threading.RLock()


@dataclass(frozen=True)
class Device:
    """A device that a backend offers, or the reason why it offers none."""

    name: str
    description: str = ""
    problem: str | None = None


@functools.cache
def _entry_points() -> dict[str, Any]:
    from importlib.metadata import entry_points

    return {entry.name: entry for entry in entry_points(group="ggpy.backends")}


def add_backend(family: str, kind: type[Backend]) -> None:
    """Let this process find a class that has no entry point, unless the name is taken."""
    _entry_points().setdefault(family, types.SimpleNamespace(load=lambda: kind))


def backend_class(family: str) -> type[Backend]:
    """A backend's class, and so its registry, whether or not its device is here."""
    if family not in _entry_points():
        known = ", ".join(sorted(_entry_points())) or "none (is ggpy-runtime installed?)"
        raise BackendError(f"unknown backend {family!r}; installed: {known}")
    try:
        return _entry_points()[family].load()
    except Exception as error:  # one broken package must not take the others with it
        raise BackendError(f"{family}: cannot be loaded: {error!r}") from error


def _opened(family: str, index: int) -> Backend:
    with _opening:  # two threads must not each open the device
        return _open(family, index)


@functools.cache
def _open(family: str, index: int) -> Backend:
    return backend_class(family).open(family, index)


def backend(name: str | Backend) -> Backend:
    """The backend of a name such as "cpu" or "cuda:1". There is one object for each device."""
    if isinstance(name, Backend):
        return name
    if not isinstance(name, str):
        raise BackendError(f"a backend is given by its name; got {name!r}")
    family, colon, index = name.partition(":")
    if colon and not index.isdecimal():
        raise BackendError(f"unknown backend {name!r}; a device is named as in 'cuda:1'")
    return _opened(family, int(index or 0))


def _survey(families: Iterable[str] | None = None) -> Iterator[Backend | Device]:
    for family in sorted(_entry_points() if families is None else families):
        try:
            count = max(backend_class(family).count(), 1)
        except BackendError as error:
            yield Device(family, problem=str(error))
            continue
        for index in range(count):
            try:
                yield _opened(family, index)
            except BackendError as error:
                yield Device(f"{family}:{index}" if index else family, problem=str(error))


def _ranked(found: Iterable[Backend | Device]) -> list[Backend]:
    return sorted((b for b in found if isinstance(b, Backend)), key=lambda b: -b.priority)


def backends() -> list[str]:
    """The names of the backends that are usable here, best first."""
    return [found.name for found in _ranked(_survey())]


def devices() -> list[Device]:
    """Every installed backend's devices, best first, and then those that cannot be used."""
    found = list(_survey())
    usable = [Device(each.name, each.description) for each in _ranked(found)]
    return usable + [each for each in found if isinstance(each, Device)]


def best_backend() -> Backend:
    """Opening a GPU takes long, so no family is opened that cannot beat what has been found."""
    found: list[Backend] = []
    for family, each in backend_classes(filter(_may_have_device, sorted(_entry_points()))).items():
        if each.priority < 0 or (found and each.priority <= found[0].priority):
            break
        found = [x for x in _ranked([*found, *_survey([family])]) if x.priority >= 0]
    if not found:
        raise BackendError("no backend is usable; `ggpy devices` says why")
    return found[0]


def _may_have_device(family: str) -> bool:
    """An entry point's module may say that it has none, which spares importing its kernels."""
    try:
        return bool(importlib.import_module(_entry_points()[family].module).may_have_device())
    except Exception:  # it does not say, or loading its class will tell what is wrong
        return True


def listed(names: Any) -> list[Backend]:
    """The backends of a name, of a list of names, or of None for the best one."""
    if names is None:
        return [best_backend()]
    names = names if isinstance(names, list | tuple) else [names]
    if not names:
        raise BackendError("compile: the list of backends is empty")
    return list(dict.fromkeys(map(backend, names)))


def backend_classes(families: Iterable[str] | None = None) -> dict[str, type[Backend]]:
    """Every installed backend that can be loaded, best first, whether or not its device is here."""
    classes = {}
    for family in _entry_points() if families is None else families:
        with contextlib.suppress(BackendError):
            classes[family] = backend_class(family)
    return dict(sorted(classes.items(), key=lambda item: -item[1].priority))


def host_backends() -> Iterator[Backend]:
    """The backends to fall back on, best first. Each is opened only when it is reached."""
    for family, each in backend_classes().items():
        if each.host and each.priority >= 0:
            try:
                yield _opened(family, 0)
            except BackendError:
                continue
