"""Jinja as transformers sets it up, with taint tracking: which characters did the template write?

Every string carries a mark for each character. The strings are otherwise ordinary, so a template
that looks into a message sees what it would see in transformers, and gives the same text. An
operation that is not followed here makes its result the caller's, which is the safe side.

`worker.py` runs this file by its path, so it imports nothing of ggpy.
"""

import functools
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import jinja2
from jinja2 import filters, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer
from markupsafe import Markup, escape

OWN, CALLERS = "1", "0"

_STAND_IN = "~"
# Characters that are syntax to an operation, and that `_traced` therefore leaves unchanged.
_NOTHING = re.compile("(?!)")
_SPACES_AND_QUOTES = re.compile(r"""[\s"\\]+""")
_PERCENT_FIELDS = re.compile(r"%(?:\([^)]*\))?[-#+ \d.*]*.")
_BRACE_FIELDS = re.compile(r"\{\{|\}\}|\{(?:[^{}]|\{[^{}]*\})*\}")


class Marked(str):
    """Text, and for each of its characters `OWN` or `CALLERS`."""

    _marks: str

    def __new__(cls, text: str, marks: str | None = None) -> "Marked":
        self = super().__new__(cls, text)
        self._marks = _marks_of(text) if marks is None else marks
        return self

    def __str__(self) -> str:
        return self

    def __getitem__(self, index: Any) -> "Marked":
        return Marked(super().__getitem__(index), self._marks[index])

    def __iter__(self) -> Iterator["Marked"]:
        return map(Marked, super().__iter__(), self._marks)

    def __add__(self, other: Any) -> "Marked":
        if isinstance(other, Markup) or not isinstance(other, str):
            return NotImplemented
        return Marked(super().__add__(other), self._marks + _marks_of(other))

    def __radd__(self, other: Any) -> "Marked":
        return _concatenate([other, self]) if isinstance(other, str) else NotImplemented

    def __mul__(self, count: Any) -> "Marked":
        return Marked(super().__mul__(count), self._marks * count)

    __rmul__ = __mul__

    def __mod__(self, values: Any) -> str:
        return _traced(str.__mod__, _PERCENT_FIELDS)(self, values)

    def join(self, parts: Iterable[str]) -> "Marked":
        parts = list(parts)
        return Marked(super().join(parts), self._marks.join(map(_marks_of, parts)))

    def lstrip(self, chars: str | None = None) -> "Marked":
        return self[len(self) - len(super().lstrip(chars)) :]

    def rstrip(self, chars: str | None = None) -> "Marked":
        return self[: len(super().rstrip(chars))]

    def strip(self, chars: str | None = None) -> "Marked":
        start = len(self) - len(super().lstrip(chars))
        return self[start : len(super().rstrip(chars))]

    def removeprefix(self, prefix: str) -> "Marked":
        return self[len(self) - len(super().removeprefix(prefix)) :]

    def removesuffix(self, suffix: str) -> "Marked":
        return self[: len(super().removesuffix(suffix))]

    def split(self, sep: str | None = None, maxsplit: Any = -1) -> Any:
        return self._parts(super().split(sep, maxsplit), len(sep or ""))

    def rsplit(self, sep: str | None = None, maxsplit: Any = -1) -> Any:
        return self._parts(super().rsplit(sep, maxsplit), len(sep or ""))

    def splitlines(self, keepends: bool = False) -> Any:
        return self._parts(super().splitlines(keepends))

    def partition(self, sep: str) -> Any:
        return tuple(self._parts(super().partition(sep)))

    def rpartition(self, sep: str) -> Any:
        return tuple(self._parts(super().rpartition(sep)))

    def replace(self, old: str, new: str, count: Any = -1) -> "Marked":
        if not old:
            return Marked(super().replace(old, new, count))
        return Marked(new).join(self.split(old, count))

    def _parts(self, texts: Iterable[str], gap: int = 0) -> list["Marked"]:
        """These texts follow each other in this one, at least `gap` characters apart."""
        parts, start = [], 0
        for text in texts:
            start = self.index(text, start)
            parts.append(self[start : start + len(text)])
            start += len(text) + gap
        return parts


class _Safe(Markup):
    """What `| safe` gives: it escapes what is added to it, and prints with its marks."""

    _marked: Marked

    def __str__(self) -> str:
        return getattr(self, "_marked", None) or super().__str__()

    def __add__(self, other: Any) -> Any:
        return _safe(str(self) + _escaped(other)) if isinstance(other, str) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return _safe(_escaped(other) + str(self)) if isinstance(other, str) else NotImplemented


def _escaped(text: str) -> Marked:
    if isinstance(text, Markup):
        return Marked(str(text))
    parts = ((escape(str.__str__(each)), each._marks) for each in Marked(text))
    return _concatenate(Marked(part, mark * len(part)) for part, mark in parts)


def _marks_of(text: str) -> str:
    return text._marks if isinstance(text, Marked) else CALLERS * len(text)


@functools.lru_cache(4096)
def _own(text: str) -> Marked:
    return Marked(text, OWN * len(text))


def _concatenate(parts: Iterable[str]) -> Marked:
    return Marked("").join(parts)


def _traced(operation: Callable[..., str], syntax: re.Pattern[str]) -> Callable[..., str]:
    """Reruns an operation with stand-ins for the template's characters, to find where they go."""

    def hidden(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: hidden(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(hidden, value))
        if not isinstance(value, Marked) or OWN not in value._marks:
            return value
        kept = {at for match in syntax.finditer(value) for at in range(*match.span())}
        pairs = enumerate(zip(str.__iter__(value), value._marks))
        return "".join(
            _STAND_IN if mark == OWN and at not in kept else x for at, (x, mark) in pairs
        )

    def run(*arguments: Any, **options: Any) -> str:
        text = operation(*arguments, **options)
        if isinstance(text, Markup):
            return text
        others = hidden(arguments), hidden(options)
        other = text if others == (arguments, options) else operation(*others[0], **others[1])
        if other == text or len(other) != len(text):
            return Marked(text, CALLERS * len(text))
        pairs = zip(str.__iter__(text), str.__iter__(other))
        return Marked(text, "".join(OWN if x != y == _STAND_IN else CALLERS for x, y in pairs))

    return run


for _name in ("capitalize", "lower", "title", "upper", "center", "ljust", "rjust"):
    setattr(Marked, _name, _traced(getattr(str, _name), _NOTHING))


class _Environment(ImmutableSandboxedEnvironment):
    concat = staticmethod(_concatenate)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        sandboxed = super().wrap_str_format
        if sandboxed(value) is None:
            return None

        def fill(text: str, /, *arguments: Any, **options: Any) -> str:
            method = sandboxed(getattr(text, value.__name__))
            assert method
            return method(*arguments, **options)

        return functools.partial(_traced(fill, _BRACE_FIELDS), value.__self__)


class _MarkLiterals(NodeTransformer):
    def visit_Const(self, node: nodes.Const) -> nodes.Expr:
        return _filtered(node, "ggpy.own") if isinstance(node.value, str) else node

    def visit_TemplateData(self, node: nodes.TemplateData) -> nodes.Expr:
        return _filtered(nodes.Const(node.data, lineno=node.lineno), "ggpy.own")

    def visit_Compare(self, node: nodes.Compare) -> nodes.Expr:
        return node  # it gives no text, and marks cost time

    def visit_Concat(self, node: nodes.Concat) -> nodes.Expr:
        self.generic_visit(node)
        return _filtered(nodes.List(node.nodes, lineno=node.lineno), "join")


def _filtered(node: nodes.Expr, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes for HTML, which no model was trained on."""
    dump = functools.partial(
        json.dumps,
        ensure_ascii=ensure_ascii,
        indent=indent,
        separators=separators,
        sort_keys=sort_keys,
    )
    return _traced(dump, _SPACES_AND_QUOTES)(value)


@jinja2.pass_eval_context
def _join(context: nodes.EvalContext, value: Any, d: Any = "", attribute: Any = None) -> str:
    return filters.sync_do_join(context, value, Marked(str(d)), attribute)


def _safe(value: Any) -> Markup:
    safe = _Safe(value)
    if isinstance(value, Marked):
        safe._marked = value
    return safe


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


@functools.lru_cache(16)
def _compiled(source: str) -> tuple[jinja2.Template, set[str]]:
    """The compiled template, and the names of the variables that it reads."""
    environment = _Environment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters |= {
        # A filter that takes the context is not folded into a plain constant.
        "ggpy.own": jinja2.pass_context(lambda _, text: _own(text)),
        "tojson": _to_json,
        "join": _join,
        "safe": _safe,
        "indent": _traced(filters.do_indent, _SPACES_AND_QUOTES),
        "title": _traced(filters.do_title, _NOTHING),
    }
    environment.globals.update(raise_exception=_refuse, strftime_now=time.strftime)
    # transformers' {% generation %} only marks text for training.
    source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", source)
    tree = environment.parse(source)
    names = {node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"}
    tree = _MarkLiterals().visit(tree).set_environment(environment)
    return environment.from_string(tree), names


def _marked(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _marked(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_marked, value))
    return Marked(value) if isinstance(value, str) else value


def render(
    source: str,
    special_tokens: dict[str, str],
    variables: dict[str, Any],
    roles: list[str],
    reply_tags: list[str],
) -> dict[str, Any]:
    """The special tokens, `roles` and an assistant's `reply_tags` count as the template's own."""
    template, names = _compiled(source)
    values = {name: _own(text) for name, text in special_tokens.items()} | _marked(variables)
    for message in values["messages"]:
        if message["role"] in roles:
            message["role"] = _own(message["role"])
        if message["role"] == "assistant" and isinstance(message.get("content"), str):
            for tag in reply_tags:
                if tag in message["content"]:
                    message["content"] = message["content"].replace(tag, _own(tag))
    text = template.render(values)

    def with_numbers(run: re.Match[str]) -> str:
        """A number may be part of a name, as in <|image_{{ loop.index }}|>."""
        return OWN * len(run[0]) if text[run.start() : run.end()].isdigit() else run[0]

    marks = re.sub(f"(?<={OWN}){CALLERS}+(?={OWN})", with_numbers, _marks_of(text))
    return {"text": text, "marks": marks, "names": sorted(names)}
