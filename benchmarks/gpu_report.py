"""The results of `compare_gpu.py` as a Markdown table and as a chart."""

import math
from typing import Any
from xml.sax.saxutils import escape

Result = dict[str, Any]

_COLOURS = {"ggpy": "#0969da", "llama.cpp": "#afb8c1"}
_LEFT, _BARS, _TOP, _PITCH = 210, 400, 56, 38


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


def _cells(result: Result) -> list[str]:
    speed, peer, held = result["median_ts"], result["peer_ts"], result.get("device_bytes")
    alone = held and result["test"] == "tg128"
    return [
        result["name"],
        f"{speed:,.0f}",
        f"{peer:,.0f}" if peer else "",
        f"{speed / peer:.2f}" if peer else "",
        f"{speed / result['limit_ts']:.0%}",
        f"{result['nmse']:.0e}" if result.get("nmse") is not None else "",
        f"{held / (result['file_bytes'] + result['pool_bytes']):.2f}" if alone else "",
    ]


def chart(results: list[Result]) -> str:
    """Two bars for each row, scaled so that llama.cpp's are all of one length."""
    shown = [x for x in results if "median_ts" in x and x["peer_ts"] and "error" not in x]
    unit = _BARS / math.ceil(max([1, *(x["median_ts"] / x["peer_ts"] for x in shown)]))
    where = ", ".join(dict.fromkeys(f"{x['backend']} on {x['device']}" for x in shown))
    parts = [_text(12, 22, f"Tokens a second: {where}", 'font-weight="bold"')]
    for at, (name, colour) in enumerate(_COLOURS.items()):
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
            _bar(_LEFT, top + 15, unit, _COLOURS["llama.cpp"]),
            _text(_LEFT + unit + 6, top + 26, f"{peer:,.0f}"),
        ]
    size = f'width="{_LEFT + _BARS + 120}" height="{_TOP + len(shown) * _PITCH + 4}"'
    style = 'font-family="sans-serif" font-size="12" fill="#1f2328"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>'
    return "\n".join([start, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {style}>{escape(text)}</text>'


def _bar(x: float, y: float, length: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{length:.1f}" height="13" fill="{colour}"/>'
