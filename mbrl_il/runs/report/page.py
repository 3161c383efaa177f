"""HTML in which every string is text unless it is marked as `Html`."""

import math
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files

COLOURS = 8  # the classes c0, c1, ... of style.css
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"  # no script runs, and nothing is fetched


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


def section(title: str, *figures: Html) -> Html:
    """A heading over a grid of figures, or nothing if they are all empty."""
    if not any(figures):
        return Html()
    return tag("section", tag("h2", title), tag("div", *figures, class_="figures"))


def document(title: str, subtitle: str, *body: Html) -> str:
    style = files("mbrl_il.runs.report").joinpath("style.css").read_text(encoding="utf-8")
    header = tag("header", tag("h1", title), tag("p", subtitle))
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"{tag('title', title)}<style>{style}</style></head>"
        f"<body>{tag('main', header, *body)}</body></html>\n"
    )
