"""HTML and SVG charts, in which every string is text unless it is marked as `Html`."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from html import escape
from importlib.resources import files

import numpy as np

COLOURS = 8  # the classes c0, c1, ... of style.css
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"  # no script runs, and nothing is fetched
_WIDTH, _HEIGHT = 500, 250
_LEFT, _RIGHT, _TOP, _BELOW = 58, 480, 10, 42
_MOST_POINTS, _MOST_MARKERS, _MOST_DECADES = 400, 40, 9


class Html(str):
    """Markup, which `tag` does not escape."""


def tag(name: str, *children: str, **attributes: str) -> Html:
    """An element. Write `class_` for class and `aria_label` for aria-label."""
    listed = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(text)}"' for key, text in attributes.items()
    )
    inner = "".join(child if isinstance(child, Html) else escape(child) for child in children)
    return Html(f"<{name}{listed}>{inner}</{name}>")


def number(value: float | None, digits: int = 3) -> str:
    if value is None or not math.isfinite(value):
        return "–"
    whole = 10 ** min(digits, 3) - 0.5 <= abs(value) < 1e7
    return (f"{value:,.0f}" if whole and digits <= 3 else f"{value + 0.0:,.{digits}g}").replace(
        "-", "−"
    )


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> Html:
    lines = [tag("tr", *(tag("td", cell) for cell in row)) for row in rows]
    heading = tag("tr", *(tag("th", cell) for cell in head))
    return tag("div", tag("table", heading, *lines), class_="table")


def section(title: str, *figures: Html, lead: Sequence[Html] = ()) -> Html:
    """A heading, `lead`, and a grid of figures, or nothing if they are all empty."""
    if not any([*lead, *figures]):
        return Html()
    return tag("section", tag("h2", title), *lead, tag("div", *figures, class_="figures"))


def document(title: str, subtitle: str, *body: Html) -> str:
    style = files("mbrl_il.reports").joinpath("style.css").read_text(encoding="utf-8")
    header = tag("header", tag("h1", title), tag("p", subtitle))
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"{tag('title', title)}<style>{style}</style></head>"
        f"<body>{tag('main', header, *body)}</body></html>\n"
    )


@dataclass(frozen=True)
class Line:
    label: str
    x: np.ndarray
    y: np.ndarray
    band: tuple[np.ndarray, np.ndarray] | None = None
    dashed: bool = False
    limit: bool = False  # drawn as one
    pieces: bool = False  # whether it starts anew wherever `x` repeats


def line_chart(
    title: str,
    caption: str,
    lines: Sequence[Line],
    x_label: str,
    *,
    log: bool = False,
    height: int = _HEIGHT,
    legend: bool = True,
) -> Html:
    """A figure, or nothing if no line has a point to show. Colours follow the order of `lines`."""
    drawn = {index: _shown(line, log) for index, line in enumerate(lines)}
    drawn = {index: line for index, line in drawn.items() if len(line.x)}
    if not drawn:
        return Html()
    x_ticks, x = _axis(np.concatenate([[0], *(line.x for line in drawn.values())]), _LEFT, _RIGHT)
    bottom = height - _BELOW
    heights = np.concatenate([line.y for line in drawn.values()])
    edges = np.concatenate([edge for line in drawn.values() for edge in line.band or (line.y,)])
    if log:
        y_ticks, y = _log_axis(heights, bottom)
    else:  # a very wide early interval must not flatten the lines
        edges = np.concatenate([heights, edges[np.isfinite(edges)]])
        room = max(np.ptp(heights) / 2, np.ptp(np.percentile(edges, [25, 75])))
        edges = edges.clip(heights.min() - room, heights.max() + room)
        y_ticks, y = _axis(edges, bottom, _TOP, 5 if height >= _HEIGHT else 4)
    parts = [
        f'<path class="grid" d="M{_LEFT} {y(tick):.1f}H{_RIGHT}"/>'
        f'<text x="{_LEFT - 8}" y="{y(tick) + 4:.1f}" text-anchor="end">{number(tick, 6)}</text>'
        for tick in y_ticks
    ]
    parts += [f'<text x="{x(t):.1f}" y="{bottom + 18}">{number(t, 6)}</text>' for t in x_ticks]
    parts.append(f'<text x="{(_LEFT + _RIGHT) / 2}" y="{height - 5}">{escape(x_label)}</text>')
    parts += [_draw(line, index, x, y) for index, line in drawn.items()]
    svg = tag(
        "svg", Html("".join(parts)), viewBox=f"0 0 {_WIDTH} {height}", role="img", aria_label=title
    )
    keys = [tag("li", line.label, class_=_style(line, index)) for index, line in drawn.items()]
    return _figure(title, caption, svg, tag("ul", *keys, class_="legend") if legend else Html())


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
    return replace(line, x=line.x[kept], y=line.y[kept], band=band)


def _axis(
    values: np.ndarray, start: float, end: float, count: int = 5
) -> tuple[np.ndarray, Callable]:
    """Round ticks that cover `values`, and the map from a value to its position."""
    low, high = values.min(), values.max()
    if high - low <= 1e-6 * abs(high):
        low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
    rough = (high - low) / count
    power = 10.0 ** math.floor(math.log10(rough))
    step = power * next(factor for factor in (1, 2, 5, 10) if factor * power >= rough * 0.999)
    ticks = step * np.arange(math.floor(low / step + 1e-6), math.ceil(high / step - 1e-6) + 1)
    return ticks, lambda value: np.interp(value, ticks[[0, -1]], [start, end])


def _log_axis(values: np.ndarray, bottom: float) -> tuple[np.ndarray, Callable]:
    """What is too small for the axis, zero included, lies on its floor."""
    values = values[values > 0] if values.max() > 0 else np.ones(1)
    high = math.floor(math.log10(values.max())) + 1
    low = max(math.floor(math.log10(values.min())), high - _MOST_DECADES)

    def place(value: np.ndarray) -> np.ndarray:
        return np.interp(np.log10(np.maximum(value, 1e-300)), [low, high], [bottom, _TOP])

    return 10.0 ** np.arange(low, high + 1), place


def _style(line: Line, index: int) -> str:
    if line.limit:
        return "limit"
    return f"c{index % COLOURS}{' dashed' if line.dashed or index >= COLOURS else ''}"


def _draw(line: Line, index: int, x: Callable, y: Callable) -> str:
    def points(xs: np.ndarray, ys: np.ndarray) -> str:
        return " ".join(f"{a:.1f},{b:.1f}" for a, b in zip(x(xs), y(ys), strict=True))

    shapes, cuts = [], np.flatnonzero(line.pieces & (np.diff(line.x) == 0)) + 1
    for piece in np.split(np.arange(len(line.x)), cuts):
        if line.band:
            whole = piece[np.isfinite(line.band)[:, piece].all(0)]
            xs, low, high = line.x[whole], line.band[0][whole], line.band[1][whole]
            shapes.append(f'<polygon points="{points(xs, low)} {points(xs[::-1], high[::-1])}"/>')
        shapes.append(f'<polyline points="{points(line.x[piece], line.y[piece])}"/>')
    if len(line.x) <= (1 if line.dashed or line.limit else _MOST_MARKERS):
        shapes += [
            f'<circle cx="{x(a):.1f}" cy="{y(b):.1f}" r="2.5">'
            f"<title>{number(b)} at {number(a)}</title></circle>"
            for a, b in zip(line.x, line.y, strict=True)
        ]
    return tag("g", tag("title", line.label), Html("".join(shapes)), class_=_style(line, index))
