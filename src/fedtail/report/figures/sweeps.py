"""Scores against the values of an option that a comparison varied."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from fedtail.analysis.standings import MethodRow, ScenarioBlock, assignments, describe, shown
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


@dataclass
class SweptLine:
    """One method's rows along an option."""

    by_value: dict[Any, MethodRow] = field(default_factory=dict)
    #: The row of a method that did not vary the option, which is drawn as a level.
    level: MethodRow | None = None

    @property
    def rows(self) -> list[MethodRow]:
        """Return all its rows."""
        rows = list(self.by_value.values())
        if self.level is not None:
            rows.append(self.level)
        return rows


@dataclass(frozen=True)
class OptionSweep:
    option: str
    #: By the problem's other settings, such as `("alpha=0.5",)`, the lines by their names.
    panels: dict[tuple[str, ...], dict[str, SweptLine]]

    @property
    def line_names(self) -> list[str]:
        return list(dict.fromkeys(name for lines in self.panels.values() for name in lines))


def find_sweeps(blocks: Sequence[ScenarioBlock], selected: bool) -> list[OptionSweep]:
    """Return a sweep for each option that some method has at several values."""
    options: list[str] = []
    for block in blocks:
        for row in block.scored_rows:
            options += [*block.scenario, *_tuned(row, selected)]
    sweeps = []
    for option in dict.fromkeys(options):
        sweep = _sweep_of(option, blocks, selected)
        if any(len(line.rows) > 1 for lines in sweep.panels.values() for line in lines.values()):
            sweeps.append(sweep)
    return sweeps


def _tuned(row: MethodRow, selected: bool) -> dict[str, Any]:
    """Return the settings that tell a method's rows apart. After `--select`, none do."""
    return {} if selected else row.tuned


def _sweep_of(option: str, blocks: Sequence[ScenarioBlock], selected: bool) -> OptionSweep:
    """Return every scored row, filed by its panel, its line and its value of the option."""

    def others(settings: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in settings.items() if key != option}

    sweep = OptionSweep(option, {})
    for block in blocks:
        panel = tuple(assignments(others(block.scenario)))
        for row in block.scored_rows:
            tuned = _tuned(row, selected)
            name = f"{row.label} {describe(others(tuned))}".strip()
            line = sweep.panels.setdefault(panel, {}).setdefault(name, SweptLine())
            settings = block.scenario | tuned
            if option not in settings:
                line.level = row
            elif isinstance(settings[option], list | str):
                line.by_value[shown(option, settings[option])] = row
            else:
                line.by_value[settings[option]] = row
    return sweep


def sweep_figure(sweep: OptionSweep, names: Sequence[str], styles: Mapping[str, Style]) -> Picture:
    """Return the lines that `names` lists. Several settings get a column of panels each."""
    settings = list(sweep.panels)[:_MOST_PANELS]
    lines = [line for setting in settings for line in sweep.panels[setting].values()]
    values = sorted({value for line in lines for value in line.by_value}, key=_order)
    labels = [shown(sweep.option, value) for value in values]
    one_setting = len(settings) == 1
    if one_setting:
        columns = len(_SCORES)
        figure, axes = panels(columns, 3.2, sharex=True)
    else:
        columns = len(settings)
        figure, axes = panels(columns, 2.5, len(_SCORES), sharex=True, sharey="row")

    places = [(score, setting) for score in _SCORES for setting in settings]
    handles = {}
    for axis, (score, setting) in zip(axes, places, strict=True):
        for name in names:
            line = sweep.panels[setting].get(name)
            if line is not None:
                handles[name] = _draw_line(axis, line, values, score, styles[name])
        if one_setting or score == _SCORES[0]:
            title = "\n".join(shortened(assignment, 96 // columns) for assignment in setting)
            axis.set_title(title, fontsize=10)
        if setting == settings[0]:
            axis.set_ylabel(f"{TITLES[score]} (%)")
        name_ticks(axis, "x", labels, 48 // columns)
    for axis in axes:
        percent_axis(axis)
    option = short_name(sweep.option)
    for axis in axes[-columns:]:
        axis.set_xlabel(option)
    legend(figure, handles)

    caption = f"Settled scores by {option}, whose values are spaced evenly. Bands span the seeds."
    if any(line.level is not None for line in lines):
        caption += " A level dashed line is a method that did not vary it."
    if len(settings) < len(sweep.panels):
        caption += f" These are the first {_MOST_PANELS} of {len(sweep.panels)} settings."
    if any(len(sweep.panels[setting]) > len(names) for setting in settings):
        caption += f" It shows the first method and the best {len(names) - 1} others."
    return Picture(f"sweep-{option}", figure, caption)


def _draw_line(
    axis: Axes, line: SweptLine, values: Sequence[Any], score: str, style: Style
) -> Line2D:
    """Draw a mean over seeds at each value, in a band that spans them, and return its handle."""
    means, lows, highs = np.full((3, len(values)), np.nan)
    for place, value in enumerate(values):
        row = line.by_value.get(value, line.level)
        if row is None:
            continue
        seeds = list(row.by_seed("settled", score).values())
        if seeds:
            means[place] = 100 * np.mean(seeds)
            lows[place] = 100 * min(seeds)
            highs[place] = 100 * max(seeds)
    if line.level is not None:
        return axis.plot(means, color=style.colour, linestyle="dashed", linewidth=1.2)[0]
    axis.fill_between(range(len(values)), lows, highs, color=style.colour, alpha=0.12, linewidth=0)
    return axis.plot(means, **(style.line | style.point))[0]


def _order(value: Any) -> tuple[int, Any]:
    """Return a key that sorts None first, then numbers, then text such as iid."""
    if value is None:
        return 0, 0
    if isinstance(value, str):
        return 2, value
    return 1, value
