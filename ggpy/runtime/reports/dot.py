"""A plan in Graphviz's language: a node for each op, in a box for each span."""

from collections.abc import Iterator, Sequence

from ggpy.graph.op import Kind
from ggpy.graph.tensor import Tensor
from ggpy.runtime.reports.outline import Outline
from ggpy.runtime.scheduled import ScheduledSpan

_LEAF_SHAPES = {"INPUT": "ellipse", "STATE": "cylinder", "CONST": "plaintext"}


def to_dot(spans: Sequence[ScheduledSpan]) -> str:
    outline = Outline(spans)
    lines = [
        "digraph plan {",
        'graph [fontname="sans-serif", fontsize=11, labeljust=l, ranksep=0.3];',
        'node [fontname="sans-serif", fontsize=10, shape=box, style=filled, fillcolor=white];',
    ]
    for section in outline.sections:
        boxes = [line for at in section.shown for line in _box(outline, at)]
        if section.times > 1:
            label = _quoted(outline.caption(section))
            opening = f"subgraph cluster_fold{section.start} {{ label={label}; style=dashed;"
            boxes = [opening, *boxes, "}"]
        lines += boxes
    return "\n".join([*lines, *dict.fromkeys(_arrows(outline)), "}", ""])


def _box(outline: Outline, at: int) -> Iterator[str]:
    item = outline.spans[at]
    title = f"{outline.numbers[at]}  {item.backend}  {item.pattern or 'unfused'}"
    hover = _quoted(title, *filter(None, [item.note]), *outline.refusals(at), tooltip=True)
    colours = f'color="{outline.strokes[item.backend]}"; fillcolor="{outline.fill(item)}"'
    yield f"subgraph cluster_span{at} {{ label={_quoted(title)}; tooltip={hover};"
    yield f'style="rounded,filled"; penwidth=2; {colours};'
    for place, node in enumerate(item.span.nodes):
        yield f"n{at}_{place} [label={_label(node)}, tooltip={hover}];"
    yield "}"


def _arrows(outline: Outline) -> Iterator[str]:
    leaves: dict[Tensor, str] = {}
    places = [{x: at for at, x in enumerate(item.wired.nodes)} for item in outline.spans]
    for at, (item, shown) in enumerate(zip(outline.spans, outline.shown_as)):
        for place, node in enumerate(item.wired.nodes):
            head = f"n{shown}_{place}"
            for x in (source.base for source in node.inputs):
                if x.kind is not Kind.LEAF:
                    writer = at if x in places[at] else outline.writer[x]
                    drawn = outline.shown_as[writer]
                    later = writer != at and drawn >= shown
                    style = " [style=dashed, constraint=false]" if later else ""
                    yield f"n{drawn}_{places[writer][x]} -> {head}{style};"
                elif at == shown and x.literal is None:
                    name = leaves.setdefault(x, f"leaf{len(leaves)}")
                    yield f"{name} [label={_label(x)}, shape={_LEAF_SHAPES[x.op.name]}];"
                    yield f"{name} -> {head};"


def _label(x: Tensor) -> str:
    return _quoted(x.name or x.op.name, f"{x.shape} {x.dtype}")


def _quoted(*lines: str, tooltip: bool = False) -> str:
    """Graphviz reads backslashes and HTML entities in a label, and a tooltip's twice over."""
    backslash = "\\" * (4 if tooltip else 2)
    escapes = {ord("\\"): backslash, ord('"'): '\\"', ord("&"): "&amp;"}
    plain = ("".join(x if x.isprintable() else " " for x in line) for line in lines)
    return '"' + "\\n".join(line.translate(escapes) for line in plain) + '"'
