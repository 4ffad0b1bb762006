"""A failure as a script that builds its graph, draws its values and judges the result."""

import ast
import inspect
import math
import sys
import textwrap
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import ggpy as gg
from ggpy.graph.const import Const
from ggpy.graph.op import OPS, Kind
from ggpy.graph.walk import topological
from ggpy.runtime import discovery
from ggpy_tools.conformance import compare
from ggpy_tools.conformance.case import Case, Graph
from ggpy_tools.conformance.guards import Guarded
from ggpy_tools.conformance.operands import VIEWS
from ggpy_tools.conformance.result import Result
from ggpy_tools.conformance.tester import CALLS

_OWN = ("values", "operands", "compare")
"""The modules of the suite whose functions a script holds, where it imports any others."""


def script(
    case: Case,
    result: Result,
    backend: str | gg.Backend,
    seed: int = 0,
    fuse: bool = True,
    threads: int | None = None,
    modules: tuple[str, ...] = (),
) -> str:
    """It draws the very values that failed, and ends in an error for as long as they do."""
    names, graph = _Names(), case.build()
    # Where the fault is in memory, it shows only between the suite's guards and poison.
    guarded = not result.message.startswith("NMSE") or " is nan" in result.message
    device = repr(backend)
    if isinstance(backend, gg.Backend):
        device = f"{names.of(type(backend))}({backend.name!r})"
    if guarded:
        device = f"{names.of(Guarded)}({names.of(discovery.backend)}({device}))"
    options: dict[str, Any] = {"fuse": fuse, "precision": case.precision, "fallback": False}
    if case.pattern:
        options["fuse"] = fuse and [case.pattern.name]
        options["patterns"] = [case.pattern]
    given = {"form": case.form, "threads": case.threads or threads}
    options |= {name: x for name, x in given.items() if x is not None}
    drawn = {
        name: names.call(x.drawing, "rng", repr(x.base_shape)) for name, x in case.operands.items()
    }
    inputs = (name for name, x in case.operands.items() if x.role == "input")
    used = {x.name for x in topological(graph.results) if x.kind is Kind.LEAF}
    limit = result.limit or compare.limit_for(graph.results, case.fast)
    lines = [
        f"rng = np.random.default_rng({case.entropy(seed)})",
        *_leaves(case, drawn),
        *(_as_written(case, names) if case.function is case.subject else _nodes(graph, names)),
        f"states = [{', '.join(f'{x.name}_' for x in graph.updates)}]",
        f"outputs = results[: {len(graph.outputs)}]",
        f"updates = dict(zip(states, results[{len(graph.outputs)} :]))",
        f"device = {device}",
        f"plan = gg.compile(outputs, device, updates=updates, {names.keywords(options)})",
    ]
    if case.pattern:
        lines.append(f"fired = any(x.pattern == {case.pattern.name!r} for x in plan.steps)")
        lines.append(f"assert {'not ' * case.near_miss}fired, plan.explain()")
    lines += [
        f"for call in range({CALLS}):",
        "    inputs = {",
        *(f"        {name!r}: {drawn[name]}," for name in inputs if name in used),
        "    }",
        "    expected = evaluate(results, inputs)",
        "    actual = [*plan.run(inputs), *(state.read() for state in states)]",
        *["    assert not device.faults, device.faults"] * guarded,
        f"    for pair in zip(actual, expected, {names.of(compare.measures(case, graph))}):",
        f"        found = {names.of(compare.difference)}(*pair[:2], **pair[2])",
        f"        assert found.excess({limit!r}) <= 1, found",
    ]
    said = "\n".join(f"# {line}" for line in f"{result.name}\n{result.message}".splitlines())
    loading = ["from ggpy_tools.conformance import imports", f"imports.load({modules!r})"]
    first = ["from __future__ import annotations", "", *loading * bool(modules)]
    head = "\n".join([said, *first, *sorted(names.imports)])
    return "\n\n\n".join([head, *names.definitions.values(), "\n".join(lines)]) + "\n"


def _leaves(case: Case, drawn: dict[str, str]) -> Iterator[str]:
    """Each operand's name gains an underscore, which keeps it apart from the script's own."""
    for name, x in case.operands.items():
        made = {
            "input": f"gg.input({name!r}, {x.base_shape}, {x.dtype!r})",
            "state": f"gg.state({drawn[name]}, {x.dtype!r}, {name!r})",
            "const": f"gg.const({drawn[name]}, {x.dtype!r}, {x.base_shape}, {name!r})",
        }
        yield f"{name}_ = {made[x.role]}"


def _as_written(case: Case, names: "_Names") -> Iterator[str]:
    given = {name: names.of(x) for name, x in case.arguments.items() if name not in case.operands}
    for name, x in case.operands.items():
        given[name] = (
            f"{name}_" if x.view == "dense" else names.call(VIEWS[x.view].take, f"{name}_")
        )
    called = f"{names.of(case.subject)}({', '.join(f'{k}={given[k]}' for k in case.arguments)})"
    yield f"results = {'list({})' if len(case.build().results) > 1 else '[{}]'}".format(called)


def _nodes(graph: Graph, names: "_Names") -> Iterator[str]:
    """Any other graph, a node to a line."""
    known: dict[gg.Tensor, str] = {}
    for at, x in enumerate(topological(graph.results)):
        if x.kind is Kind.LEAF and x.name:
            known[x] = f"{x.name}_"
        else:
            known[x] = f"t{at}"
            yield f"t{at} = {_node(x, [known[source] for source in x.inputs], names)}"
    yield f"results = [{', '.join(known[x] for x in graph.results)}]"


def _node(x: gg.Tensor, inputs: list[str], names: "_Names") -> str:
    if x.literal is not None:
        return f"{names.of(type(x))}({names.of(x.literal)}, {x.dtype!r})"
    if isinstance(x, Const):
        return f"gg.const({names.of(x.data.tolist())}, {x.dtype!r})"
    if x.kind is Kind.VIEW:
        how = f"reshape({x.shape})" if x.whole else f"viewed({names.of(x.layout)})"
        return f"{inputs[0]}.{how}"
    given = ", ".join(filter(None, [*inputs, names.keywords(x.params)]))
    if _is_as_called(x):
        return f"{names.of(x.op)}({given})"
    return f"gg.Tensor({names.of(x.op)}, {x.shape}, {x.dtype!r}, {given})"


def _is_as_called(x: gg.Tensor) -> bool:
    """Whether calling its op with its inputs and parameters gives this node again."""
    try:
        again = x.op(*x.inputs, **x.params)
    except (gg.Error, TypeError):
        return False
    traits = ("op", "shape", "dtype", "inputs", "params")
    return isinstance(again, gg.Tensor) and all(getattr(again, t) == getattr(x, t) for t in traits)


class _Names:
    """Writes values as source, and collects the imports and definitions that they need."""

    def __init__(self) -> None:
        self.imports = {
            "import numpy as np",
            "import ggpy as gg",
            "from ggpy_numpy import evaluate",
        }
        self.definitions: dict[str, str] = {}

    def keywords(self, given: dict[str, Any]) -> str:
        return ", ".join(f"{name}={self.of(x)}" for name, x in given.items())

    def call(self, function: Any, *arguments: str) -> str:
        keywords = self.keywords(function.keywords) if isinstance(function, partial) else ""
        name = self.of(function.func if isinstance(function, partial) else function)
        return f"{name}({', '.join(filter(None, [*arguments, keywords]))})"

    def of(self, value: Any) -> str:
        if isinstance(value, np.generic):
            return self.of(value.item())
        if isinstance(value, float) and not math.isfinite(value):
            return f"float('{value}')"
        if isinstance(value, partial):
            self.imports.add("from functools import partial")
            return f"partial({self.of(value.func)}, {self.keywords(value.keywords)})"
        if isinstance(value, dict):
            return f"{{{', '.join(f'{key!r}: {self.of(x)}' for key, x in value.items())}}}"
        if isinstance(value, list | tuple):
            items = ", ".join(map(self.of, value))
            if hasattr(value, "_fields"):
                return f"{self.of(type(value))}({items})"
            return (
                f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
            )
        is_named = callable(value) or hasattr(value, "matches")
        return self._named(value) if is_named else repr(value)

    def _named(self, value: Any) -> str:
        name = getattr(value, "__name__", "")
        if getattr(gg, name, None) is value:
            return f"gg.{name}"
        module = getattr(value, "__module__", "")
        if module.removeprefix(f"{__package__}.") in _OWN:
            self._define(name, value)
            return name
        for source in (module, *sorted(x for x in sys.modules if x.startswith("ggpy"))):
            for key, x in vars(sys.modules.get(source, np)).items():
                if x is value:
                    self.imports.add(f"from {source} import {key}")
                    return key
        if value in OPS.values():
            self.imports.add("from ggpy.graph.op import OPS")
            return f"OPS[{value.name!r}]"
        return name or value.name  # it was made inside a function, and its author must supply it

    def _define(self, name: str, value: Any) -> None:
        if name in self.definitions:
            return
        source = self.definitions[name] = textwrap.dedent(inspect.getsource(value)).strip()
        scope, tree = vars(sys.modules[value.__module__]), ast.parse(source)
        for node in ast.walk(tree):
            for field in ("annotation", "returns"):  # which are never evaluated
                if hasattr(node, field):
                    setattr(node, field, None)
        for used in sorted(
            {x.id for x in ast.walk(tree) if isinstance(x, ast.Name)} & scope.keys()
        ):
            if inspect.ismodule(scope[used]):
                package, _, last = scope[used].__name__.rpartition(".")
                alias = f" as {used}" * (used != last)
                self.imports.add(f"{f'from {package} ' * bool(package)}import {last}{alias}")
            elif (written := self.of(scope[used])) != used:
                self.definitions = {used: f"{used} = {written}", **self.definitions}
