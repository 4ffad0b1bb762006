"""The results of the GPU benchmarks as Markdown tables and as charts."""

import math
from typing import Any
from xml.sax.saxutils import escape

Result = dict[str, Any]

_COLOURS = {"ggpy": "#0969da", "llama.cpp": "#afb8c1", "Albatross": "#d4a72c"}
_USUAL_PEER = "llama.cpp"
_LINE_COLOURS = ["#1f2328", "#0969da", "#1a7f37", "#8250df", "#cf222e", "#bf8700", "#1b9aaa"]
_LEFT, _BARS, _TOP, _PITCH = 290, 400, 56, 38


def table(results: list[Result]) -> str:
    lines = [
        "| Work | ggpy | llama.cpp | Ratio | Share of the limit | NMSE | Memory |",
        "|---|--:|--:|--:|--:|--:|--:|",
    ]
    notes = []
    for result in results:
        if "median_ts" in result:
            lines.append(f"| {' | '.join(_cells(result))} |")
        if "warm_s" in result:
            notes.append(
                f"{result['name']}: the first token takes {result['cold_s']:.1f} s with an empty "
                f"kernel cache, and {result['warm_s']:.1f} s with a warm one."
            )
        if "error" in result:
            notes.append(f"{result['name']} FAILED: {result['error']}")
    return "\n\n".join(["\n".join(lines), *notes])


def relative_shares(results: list[Result], nearest: dict[str, str]) -> list[str]:
    """How each model's share of the limit compares with that of its `nearest` one."""
    shares = {
        (x["backend"], *x["name"].rsplit(" ", 1)): x["median_ts"] / x["limit_ts"]
        for x in results
        if x.get("limit_ts")
    }
    return [
        f"{model} {test}: {share:.0%} of the limit, {share / other:.2f} times the {other:.0%} of "
        f"{nearest[model]}."
        for (backend, model, test), share in shares.items()
        if (other := shares.get((backend, nearest.get(model), test)))
    ]


def _peer(result: Result) -> str:
    return result.get("peer", _USUAL_PEER)


def _cells(result: Result) -> list[str]:
    speed, peer, held = result["median_ts"], result["peer_ts"], result.get("device_bytes")
    alone = held and result["test"] == "tg128"
    other = "" if _peer(result) == _USUAL_PEER else f" ({_peer(result)})"
    return [
        result["name"],
        f"{speed:,.0f}",
        f"{peer:,.0f}{other}" if peer else "",
        f"{speed / peer:.2f}" if peer else "",
        f"{speed / result['limit_ts']:.0%}" if result["limit_ts"] else "",
        f"{result['nmse']:.0e}" if result.get("nmse") is not None else "",
        f"{held / (result['file_bytes'] + result['pool_bytes']):.2f}" if alone else "",
    ]


def chart(results: list[Result]) -> str:
    """Two bars for each row, scaled so that the peers' are all of one length."""
    shown = [x for x in results if "median_ts" in x and x["peer_ts"] and "error" not in x]
    unit = _BARS / math.ceil(max([1, *(x["median_ts"] / x["peer_ts"] for x in shown)]))
    where = ", ".join(dict.fromkeys(f"{x['backend']} on {x['device']}" for x in shown))
    parts = [_text(12, 22, f"Tokens a second: {where}", 'font-weight="bold"')]
    for at, name in enumerate(dict.fromkeys(["ggpy", *map(_peer, shown)])):
        colour = _COLOURS[name]
        parts += [_bar(_LEFT + 80 * at, 32, 13, colour), _text(_LEFT + 80 * at + 18, 43, name)]
    for at, result in enumerate(shown):
        top, ours, peer = _TOP + at * _PITCH, result["median_ts"], result["peer_ts"]
        length = unit * ours / peer
        parts += [
            _text(_LEFT - 10, top + 19, result["name"], 'text-anchor="end"'),
            _bar(_LEFT, top, length, _COLOURS["ggpy"]),
            _text(
                _LEFT + length + 6,
                top + 11,
                f"{ours:,.0f} ({ours / peer:.1f}\N{MULTIPLICATION SIGN})",
            ),
            _bar(_LEFT, top + 15, unit, _COLOURS[_peer(result)]),
            _text(_LEFT + unit + 6, top + 26, f"{peer:,.0f}"),
        ]
    return _svg(_LEFT + _BARS + 120, _TOP + len(shown) * _PITCH + 4, parts)


def line_chart(title: str, unit: str, xs: list[int], lines: dict[str, list[float]]) -> str:
    """Both axes are logarithmic."""
    left, top, width, height = 50, 40, 560, 320
    values = [y for line in lines.values() for y in line]
    lowest, highest = math.floor(math.log2(min(values))), math.ceil(math.log2(max(values)))

    def place(x: float, y: float) -> tuple[float, int]:
        up = (math.log2(y) - lowest) / (highest - lowest)
        return left + width * math.log2(x) / math.log2(max(2, *xs)), round(top + height * (1 - up))

    parts = [
        _text(12, 22, title, 'font-weight="bold"'),
        _text(left + width + 24, top + height + 18, unit),
    ]
    for y in (2**power for power in range(lowest, highest + 1)):
        _, level = place(1, y)
        parts.append(f'<path d="M{left} {level}h{width}" stroke="#d8dee4"/>')
        parts.append(_text(left - 8, level + 4, f"{y:,}", 'text-anchor="end"'))
    for x in (2**power for power in range(max(xs).bit_length())):
        parts.append(_text(place(x, 1)[0], top + height + 18, f"{x:,}", 'text-anchor="middle"'))
    for at, ((name, line), colour) in enumerate(zip(lines.items(), _LINE_COLOURS)):
        points = " ".join("{:.1f},{}".format(*place(x, y)) for x, y in zip(xs, line))
        parts.append(
            f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>'
        )
        parts += [
            _bar(left + 12, top + 8 + 18 * at, 13, colour),
            _text(left + 30, top + 19 + 18 * at, name),
        ]
    return _svg(left + width + 60, top + height + 30, parts)


def _svg(width: int, height: int, parts: list[str]) -> str:
    size = f'width="{width}" height="{height}"'
    style = 'font-family="sans-serif" font-size="12" fill="#1f2328"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>'
    return "\n".join([start, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {style}>{escape(text)}</text>'


def _bar(x: float, y: float, length: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{length:.1f}" height="13" fill="{colour}"/>'
