"""Bar, line and stacked-area plots, as inline SVG that a template prints with `{{ plot }}`.

A plot's `series` maps each name to its values, none negative. A series keeps its colour from plot
to plot if it keeps its place in the mapping, and there are eight colours.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from markupsafe import Markup

from sooner.pages import render
from sooner.pages.axes import NUMBER, SECONDS, Axis, Unit
from sooner.support.text import duration

Series = Mapping[str, Sequence[float | None]]

_COLORS = 8
_HEIGHT, _LABEL_HEIGHT, _BAR_HEIGHT = 200, 24, 14  # These are in pixels.


class _Bar(NamedTuple):
    series: int
    y: int
    start: float
    length: float
    value: str
    note: str


def bars(title: str, groups: Sequence[str], series: Series, stacked: bool = False) -> Markup:
    """Plot seconds as horizontal bars. In each group, the series lie side by side or end to end."""
    ends = _stack(series, len(groups))[1:] if stacked else list(series.values())
    axis = Axis.from_zero((end for layer in ends for end in layer), SECONDS)
    labels, drawn, y = [], [], 0
    for group, name in enumerate(groups):
        y += _LABEL_HEIGHT
        labels.append((y - 5, name if len(name) <= 48 else name[:47] + "…"))
        for index, values in enumerate(series.values()):
            value, end = values[group], ends[index][group]
            ends_line = not stacked or index == len(series) - 1
            start, length = axis.place((end or 0) - (value or 0)), axis.place(value or 0)
            note = duration(end) if ends_line and end is not None else ""
            drawn.append(_Bar(index, y, start, length, duration(value or 0), note))
            y += _BAR_HEIGHT * ends_line
    parts = {"labels": labels, "bars": drawn, "x_ticks": axis.ticks(), "height": y + 6}
    return _figure("bars", title, series, empty=not drawn, **parts)


def lines(
    title: str, xs: Sequence[float], series: Series, x: Unit = NUMBER, x_title: str = ""
) -> Markup:
    """Plot a line of seconds for each series, over ascending `xs`. None leaves a gap."""
    across = _across(xs, x)
    up = Axis.from_zero((value for values in series.values() for value in values), SECONDS)
    paths = [_path(xs, values, across, up) for values in series.values()]
    return _curves("lines", title, series, paths, across, up, x_title)


def areas(
    title: str,
    xs: Sequence[float],
    series: Series,
    x: Unit = NUMBER,
    y: Unit = SECONDS,
    x_title: str = "",
) -> Markup:
    """Plot the series piled on one another over ascending `xs`, the first at the bottom."""
    layers = _stack(series, len(xs))
    across, up = _across(xs, x), Axis.from_zero(layers[-1], y)
    paths = [
        _path([*xs, *reversed(xs)], top + bottom[::-1], across, up)
        for bottom, top in pairwise(layers)
    ]
    return _curves("areas", title, series, paths, across, up, x_title)


def _stack(series: Series, length: int) -> list[list[float]]:
    """Return the running totals of the series, from a first layer of zeros."""
    layers = [[0.0] * length]
    for values in series.values():
        layers.append([a + (b or 0) for a, b in zip(layers[-1], values, strict=True)])
    return layers


def _across(xs: Sequence[float], unit: Unit) -> Axis:
    return Axis(min(xs, default=0), max(xs, default=0), unit)


def _path(xs: Sequence[float], ys: Sequence[float | None], across: Axis, up: Axis) -> str:
    moves, joined = [], False
    for x, y in zip(xs, ys, strict=True):
        if y is not None:
            point = f"{across.place(x):g} {100 - up.place(y):g}"
            moves.append(f"L{point}" if joined else f"M{point}h0")  # `h0` draws a lone point.
        joined = y is not None
    return "".join(moves)


def _curves(
    shape: str, title: str, series: Series, paths: list[str], across: Axis, up: Axis, x_title: str
) -> Markup:
    y_ticks = [(round(100 - at, 2), text) for at, text in up.ticks()]
    parts = {"paths": paths, "x_ticks": across.ticks(), "y_ticks": y_ticks, "x_title": x_title}
    return _figure(shape, title, series, empty=not any(paths), height=_HEIGHT, **parts)


def _figure(shape: str, title: str, series: Series, **parts: object) -> Markup:
    absent = dict.fromkeys(("y_ticks", "paths", "labels", "bars", "x_title"), ())
    colors = [f"s{index % _COLORS}" for index in range(len(series))]
    context = {**absent, **parts, "names": list(series), "colors": colors}
    return Markup(render("pages/plot.html", shape=shape, title=title, **context))
