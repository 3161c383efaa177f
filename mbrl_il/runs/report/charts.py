"""Charts as inline SVG. They take a millisecond, so every run can end with its page."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape

import numpy as np

from mbrl_il.runs.report.page import COLOURS, Html, number, tag

_WIDTH, _HEIGHT = 500, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 480, 10, 208
_MOST_POINTS, _MOST_MARKERS, _MOST_DECADES = 400, 40, 9


@dataclass(frozen=True)
class Line:
    label: str
    x: np.ndarray
    y: np.ndarray
    band: tuple[np.ndarray, np.ndarray] | None = None
    dashed: bool = False


def line_chart(
    title: str, caption: str, lines: Sequence[Line], x_label: str, *, log: bool = False
) -> Html:
    """A figure, or nothing if no line has a point to show. Colours follow the order of `lines`."""
    drawn = {index: _shown(line, log) for index, line in enumerate(lines)}
    drawn = {index: line for index, line in drawn.items() if len(line.x)}
    if not drawn:
        return Html()
    x_ticks, x = _axis(np.concatenate([[0], *(line.x for line in drawn.values())]), _LEFT, _RIGHT)
    heights = np.concatenate([line.y for line in drawn.values()])
    edges = np.concatenate([edge for line in drawn.values() for edge in line.band or (line.y,)])
    if log:
        y_ticks, y = _log_axis(heights)
    else:  # a very wide early interval must not flatten the lines
        edges = np.concatenate([heights, edges[np.isfinite(edges)]])
        room = max(np.ptp(heights) / 2, np.ptp(np.percentile(edges, [25, 75])))
        edges = edges.clip(heights.min() - room, heights.max() + room)
        y_ticks, y = _axis(edges, _BOTTOM, _TOP)
    parts = [
        f'<path class="grid" d="M{_LEFT} {y(tick):.1f}H{_RIGHT}"/>'
        f'<text x="{_LEFT - 8}" y="{y(tick) + 4:.1f}" text-anchor="end">{number(tick, 6)}</text>'
        for tick in y_ticks
    ]
    parts += [f'<text x="{x(t):.1f}" y="{_BOTTOM + 18}">{number(t, 6)}</text>' for t in x_ticks]
    parts.append(f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_HEIGHT - 5}">{escape(x_label)}</text>')
    parts += [_draw(line, index, x, y) for index, line in drawn.items()]
    svg = tag(
        "svg", Html("".join(parts)), viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title
    )
    keys = [tag("li", line.label, class_=_style(line, index)) for index, line in drawn.items()]
    return _figure(title, caption, svg, tag("ul", *keys, class_="legend"))


def bar_chart(
    title: str, caption: str, bars: dict[str, float], *, unit: str = "", full: float = 0
) -> Html:
    longest = max([full, *bars.values()])
    rows = []
    for label, size in bars.items():
        bar = tag("i", style=f"width:{100 * max(size, 0) / (longest or 1):.1f}%")
        rows += [tag("span", label), tag("span", bar), tag("span", f"{number(size)}{unit}")]
    return _figure(title, caption, tag("div", *rows, class_="bars")) if bars else Html()


def _figure(title: str, caption: str, *content: Html) -> Html:
    return tag("figure", tag("h3", title), tag("figcaption", caption), *content)


def _shown(line: Line, log: bool) -> Line:
    usable = np.flatnonzero(np.isfinite(line.y))
    kept = usable[np.linspace(0, len(usable) - 1, min(len(usable), _MOST_POINTS)).astype(int)]
    band = (line.band[0][kept], line.band[1][kept]) if line.band and not log else None
    return Line(line.label, line.x[kept], line.y[kept], band, line.dashed)


def _axis(values: np.ndarray, start: float, end: float) -> tuple[np.ndarray, Callable]:
    """Round ticks that cover `values`, and the map from a value to its position."""
    low, high = values.min(), values.max()
    if high - low <= 1e-6 * abs(high):
        low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
    rough = (high - low) / 5
    power = 10 ** math.floor(math.log10(rough))
    step = power * next(factor for factor in (1, 2, 5, 10) if factor * power >= rough * 0.999)
    ticks = step * np.arange(math.floor(low / step + 1e-6), math.ceil(high / step - 1e-6) + 1)
    return ticks, lambda value: np.interp(value, ticks[[0, -1]], [start, end])


def _log_axis(values: np.ndarray) -> tuple[np.ndarray, Callable]:
    """What is too small for the axis, zero included, lies on its floor."""
    values = values[values > 0] if values.max() > 0 else np.ones(1)
    high = math.floor(math.log10(values.max())) + 1
    low = max(math.floor(math.log10(values.min())), high - _MOST_DECADES)

    def place(value: np.ndarray) -> np.ndarray:
        return np.interp(np.log10(np.maximum(value, 1e-300)), [low, high], [_BOTTOM, _TOP])

    return 10.0 ** np.arange(low, high + 1), place


def _style(line: Line, index: int) -> str:
    return f"c{index % COLOURS}{' dashed' if line.dashed or index >= COLOURS else ''}"


def _draw(line: Line, index: int, x: Callable, y: Callable) -> str:
    def points(xs: np.ndarray, ys: np.ndarray) -> str:
        return " ".join(f"{a:.1f},{b:.1f}" for a, b in zip(x(xs), y(ys), strict=True))

    shapes = []
    if line.band:
        whole = np.isfinite(line.band).all(0)
        xs, low, high = line.x[whole], line.band[0][whole], line.band[1][whole]
        shapes.append(f'<polygon points="{points(xs, low)} {points(xs[::-1], high[::-1])}"/>')
    shapes.append(f'<polyline points="{points(line.x, line.y)}"/>')
    if len(line.x) <= (1 if line.dashed else _MOST_MARKERS):
        shapes += [
            f'<circle cx="{x(a):.1f}" cy="{y(b):.1f}" r="2.5">'
            f"<title>{number(b)} at {number(a)}</title></circle>"
            for a, b in zip(line.x, line.y, strict=True)
        ]
    return tag("g", tag("title", line.label), Html("".join(shapes)), class_=_style(line, index))
