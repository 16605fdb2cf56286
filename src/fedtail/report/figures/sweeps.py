"""Scores against the values of an option that a comparison varied."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from fedtail.analysis.standings import Block, Row, describe, shown
from fedtail.config.options import short_name
from fedtail.report.figures.drawing import (
    Picture,
    Style,
    legend,
    name_ticks,
    panels,
    percent_axis,
    shortened,
)
from fedtail.report.tables.table import TITLES

_SCORES = ("few", "balanced")
_MOST_PANELS = 4


@dataclass(frozen=True)
class Sweep:
    option: str
    #: By the other settings of the problem, then by line, the row at each of the option's values.
    rows: dict[str, dict[str, dict[Any, Row]]]


def find_sweeps(blocks: Sequence[Block], selected: bool) -> Iterator[Sweep]:
    """One for each option that some method has at several values.

    A row without that option is filed under `...`, to be drawn as a level. After `--select`, a
    method's own settings no longer tell its rows apart.
    """
    points = [
        (block.scenario, {} if selected else row.tuned, row)
        for block in blocks
        for row in block.rows
        if row.finished
    ]
    for option in dict.fromkeys(key for scenario, tuned, _ in points for key in scenario | tuned):
        found: dict[str, dict[str, dict[Any, Row]]] = {}
        for scenario, tuned, row in points:
            panel, own = (
                describe({key: value for key, value in settings.items() if key != option})
                for settings in (scenario, tuned)
            )
            value = (scenario | tuned).get(option, ...)
            line = found.setdefault(panel, {}).setdefault(f"{row.label} {own}".strip(), {})
            line[shown(option, value) if isinstance(value, list | str) else value] = row
        if any(len(line) > 1 for lines in found.values() for line in lines.values()):
            yield Sweep(option, found)


def sweep(found: Sweep, names: Sequence[str], styles: Mapping[str, Style]) -> Picture:
    """Draw the lines that `names` lists."""
    chosen = dict(list(found.rows.items())[:_MOST_PANELS])
    given = {value for lines in chosen.values() for line in lines.values() for value in line}
    values = sorted(given - {...}, key=_order)
    one = len(chosen) == 1
    shape = (len(_SCORES), 3.2, 1) if one else (len(chosen), 2.5, len(_SCORES))
    figure, axes = panels(*shape, sharex=True, sharey="row" if not one else False)
    places = [(score, panel) for score in _SCORES for panel in chosen]
    handles = {}
    for axis, (score, panel) in zip(axes, places, strict=True):
        for name in filter(chosen[panel].__contains__, names):
            handles[name] = _line(axis, chosen[panel][name], values, score, styles[name])
        if one or score == _SCORES[0]:
            lines = (shortened(own, 96 // shape[0]) for own in panel.split(", "))
            axis.set_title("\n".join(lines), fontsize=10)
        if one or panel == next(iter(chosen)):
            axis.set_ylabel(f"{TITLES[score]} (%)")
        labels = [shown(found.option, value) for value in values]
        name_ticks(axis, "x", labels, 48 // shape[0])
    for axis in axes:
        percent_axis(axis)
    option = short_name(found.option)
    for axis in axes[-shape[0] :]:
        axis.set_xlabel(option)
    legend(figure, handles)
    caption = (
        f"Settled scores by {option}, whose values are spaced evenly. Bands span the seeds."
        + " A level dashed line is a method that did not vary it." * (... in given)
        + f" These are the first {_MOST_PANELS} of {len(found.rows)} settings."
        * (len(chosen) < len(found.rows))
        + f" It shows the first method and the best {len(names) - 1} others."
        * any(len(lines) > len(names) for lines in chosen.values())
    )
    return Picture(f"sweep-{option}", figure, caption)


def _line(axis: Axes, rows: Mapping[Any, Row], values: list[Any], score: str, style: Style) -> Any:
    found = (rows.get(value) or rows.get(...) for value in values)
    seeds = [[*row.by_seed("settled", score).values()] if row else [] for row in found]
    mean, low, high = (
        [100 * float(of(own)) if own else np.nan for own in seeds] for of in (np.mean, min, max)
    )
    if ... in rows:
        return axis.plot(mean, color=style.colour, linestyle="dashed", linewidth=1.2)[0]
    axis.fill_between(range(len(values)), low, high, color=style.colour, alpha=0.12, linewidth=0)
    return axis.plot(mean, **style.line | style.point)[0]


def _order(value: Any) -> tuple[int, Any]:
    """None, then numbers, then text such as iid."""
    return (0, 0) if value is None else (2, value) if isinstance(value, str) else (1, value)
