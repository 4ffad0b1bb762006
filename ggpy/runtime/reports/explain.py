"""`plan.explain()`: the scheduler's decisions and their reasons, as text."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from ggpy.graph.state import State
from ggpy.runtime.backend import Backend
from ggpy.runtime.binding import Usage
from ggpy.runtime.device_map import layer_name
from ggpy.runtime.reports.outline import Outline
from ggpy.runtime.scheduled import TRANSFER, ScheduledSpan
from ggpy.wording import counted

OPS_COLUMN = 48
MOST_NAMES = 6


def explain(
    spans: Sequence[ScheduledSpan],
    usage: Mapping[Backend, Usage],
    dims: Mapping[str, int],
    offload: str | None,
) -> str:
    lines = list(_span_lines(Outline(spans)))
    lines += (_placement(*each, spans) for each in usage.items())
    lines += [offload] if offload else []
    fused, unfused = (sum(x) for x in zip((0, 0), *((s.seconds, s.unfused_seconds) for s in spans)))
    lines.append(
        f"{counted(sum(len(item.ops) for item in spans), 'op')} in {counted(len(spans), 'span')}, "
        f"estimated at {fused * 1e6:.1f} us (unfused {unfused * 1e6:.1f})"
        + "".join(f", with {name} = {size}" for name, size in dims.items())
    )
    return "\n".join(lines)


def _span_lines(outline: Outline) -> Iterator[str]:
    backend_width = max((len(item.backend) for item in outline.spans), default=0)
    pattern_width = max((len(item.pattern or "-") for item in outline.spans), default=0)

    def described(at: int) -> Iterator[str]:
        item = outline.spans[at]
        cost = f"{item.seconds * 1e6:.1f} us"
        if item.pattern:
            cost += f" (unfused {item.unfused_seconds * 1e6:.1f})"
        yield (
            f"{outline.numbers[at]:4}  {item.backend:{backend_width}}  "
            f"{item.pattern or '-':{pattern_width}}  "
            f"{' '.join(item.ops):{OPS_COLUMN}}  {cost}  {item.note or ''}".rstrip()
        )
        yield from (f"        {line}" for line in (_flow(outline, at), *outline.refusals(at)))

    if all(section.times == 1 for section in outline.sections):  # then stores need not go last
        for at in sorted(range(len(outline.spans)), key=outline.numbers.__getitem__):
            yield from described(at)
        return
    for section in outline.sections:
        lines = (line for at in section.shown for line in described(at))
        if section.times > 1:
            yield f"{outline.caption(section)}:"
        yield from (
            f"|{line[1:]}" if section.times > 1 and line[0] == " " else line for line in lines
        )


def _flow(outline: Outline, at: int) -> str:
    """The names that a span reads and the spans that it reads from, and the shapes it writes."""
    item = outline.spans[at]
    sources = (
        f"#{outline.numbers[outline.writer[x]]}" if x in outline.writer else x.name
        for x in item.wired.inputs
    )
    names = list(dict.fromkeys(filter(None, sources)))
    if len(names) > MOST_NAMES:
        names[MOST_NAMES - 1 :] = [f"{len(names) - MOST_NAMES + 1} more"]
    shapes = (f"{x.shape}{f' {x.dtype}' * (x.dtype != 'f32')}" for x in item.span.outputs)
    return f"{', '.join(names)} -> {', '.join(shapes)}".strip()


def _placement(backend: Backend, usage: Usage, spans: Sequence[ScheduledSpan]) -> str:
    states = sum(x.held_bytes for x in usage.stored if isinstance(x, State))
    weights = [x for x in usage.stored if not isinstance(x, State)]
    line = (
        f"{backend.name} holds {sum(x.nbytes for x in weights):,} bytes of weights, {states:,} of "
        f"states and {usage.working_bytes:,} to work in"
    )
    if usage.budget is not None:
        line += f", within a budget of {usage.budget:,}"
    copies = [
        x.span.node for x in spans if x.span.node.op is TRANSFER and x.backend == backend.name
    ]
    if copies:
        line += f"; copies to it: {len(copies)}, of {sum(x.held_bytes for x in copies):,} bytes"
    names = dict.fromkeys(filter(None, map(layer_name, weights)))
    return f"{line}; layers: {_in_runs(names)}" if names else line


def _in_runs(names: Iterable[str]) -> str:
    """As in `token_embd.weight, blk.0-14`."""
    numbers: dict[str, set[int]] = {}
    for name in names:
        stem, _, number = name.rpartition(".")
        if stem and number.isdecimal():
            numbers.setdefault(stem, set()).add(int(number))
        else:
            numbers.setdefault(name, set())
    runs = []
    for stem, found in numbers.items():
        firsts, lasts = (sorted(x for x in found if x + side not in found) for side in (-1, 1))
        runs += [f"{stem}.{a}" + f"-{z}" * (a < z) for a, z in zip(firsts, lasts)] or [stem]
    return ", ".join(runs)
