"""What all figures share: their style, their colours, and their legends."""

import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedtail.analysis.run_facts import FinishedRun
from fedtail.data.dataset import Array
from fedtail.methods.presentation import FIXED_LOOKS
from fedtail.store.summary import Summary

#: Okabe and Ito's colours and three of Tol's, which are made for colour-blind readers.
_COLOURS = (
    *("#444444", "#D55E00", "#0072B2", "#56B4E9", "#E69F00", "#009E73", "#CC79A7"),
    *("#332288", "#999933", "#882255"),
)
_DASHES = ("solid", "dashed", "dotted", "dashdot")
_MARKERS = "oDs^vPX"
#: For marks that stand for no method, and for guide lines.
INK = "#4A6785"
ACCENT = "#B8860B"
GUIDE = "#BBBBBB"

#: Fonts for the scripts that matplotlib's own lacks. Those that are installed are used.
_MORE_FONTS = (
    *("Noto Sans", "Noto Sans CJK SC", "Noto Sans CJK JP", "Noto Sans Devanagari"),
    *("Arial Unicode MS", "Microsoft YaHei", "Malgun Gothic", "Nirmala UI"),
)
MISSING_GLYPH = r"Glyph \d+ .*missing"
#: In inches. Printed 180 mm and 90 mm wide, as journals do, text of 9 points has 7.
PAGE_WIDTH, COLUMN_WIDTH = 9.0, 4.5
#: The inches around a square panel that its ticks, its lower label and its title take.
_LEFT, _RIGHT, _BELOW, _ABOVE = 0.45, 0.2, 0.55, 0.35
#: The inches of the label to the left of a row of panels, and of one row of a legend.
_ROW_LABEL, _LEGEND_ROW = 0.25, 0.24
_ROUND_LIMITS = (1, 1.5, 2, 3, 4, 5, 6, 8, 10)
_MOST_LABELS = 25
#: Cells in a row, up to which a heat map has its figures written in.
MOST_WRITTEN = 12
#: Points that an axis spans at least, so that noise does not look like a trend.
_LEAST_SPAN = 6

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A class named $x$ stays text.
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "fedtail",
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "axes.titley": 1.0,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "lines.linewidth": 1.6,
    "lines.markersize": 5,
}


@dataclass(frozen=True)
class Picture:
    """A figure, the stem of its files, and the words that go under it."""

    key: str
    figure: Figure
    caption: str

    def __post_init__(self) -> None:
        # Solving the layout is half the work of saving, so it is done once for all formats.
        engine = self.figure.get_layout_engine()
        if engine is not None:
            engine.execute(self.figure)
            self.figure.set_layout_engine(None)


@dataclass(frozen=True)
class Style:
    """How one method looks. Where colours repeat, the dashes and the marker differ."""

    colour: str
    dashes: str = "solid"
    marker: str = "o"

    @property
    def line(self) -> dict[str, Any]:
        return {"color": self.colour, "linestyle": self.dashes}

    @property
    def point(self) -> dict[str, Any]:
        return {"color": self.colour, "marker": self.marker}


@dataclass(frozen=True)
class Series:
    """One method at one setting, with the folder and the summary of each seed."""

    name: str
    style: Style
    folders: Sequence[Path]
    summaries: Sequence[Summary]

    @property
    def finished(self) -> list[FinishedRun]:
        """Return the seeds with their results, for a figure that only finished runs get."""
        seeds = zip(self.folders, self.summaries, strict=True)
        return [FinishedRun(folder, summary) for folder, summary in seeds]


def styles(names: Iterable[str]) -> dict[str, Style]:
    """Return a look for each name. The usual methods keep theirs, and others take free ones."""
    unique = list(dict.fromkeys(names))
    places = {name: FIXED_LOOKS.index(name) for name in unique if name in FIXED_LOOKS}
    taken = set(places.values())
    free = (place for place in itertools.count() if place not in taken)
    for name in unique:
        if name not in places:
            places[name] = next(free)
    return {name: _style_at(place) for name, place in places.items()}


def _style_at(place: int) -> Style:
    """Return the look at this place in their order. The dashes change once colours run out."""
    lap, colour = divmod(place, len(_COLOURS))
    return Style(_COLOURS[colour], _DASHES[lap % len(_DASHES)], _MARKERS[place % len(_MARKERS)])


@contextmanager
def styled() -> Iterator[None]:
    """Draw and save figures inside this. It leaves the user's matplotlib settings alone."""
    installed = {font.name for font in font_manager.fontManager.ttflist}
    fonts = ["DejaVu Sans", *(name for name in _MORE_FONTS if name in installed), "sans-serif"]
    with matplotlib.rc_context(_STYLE | {"font.family": fonts}), warnings.catch_warnings():
        # In a page the browser draws the text, with fonts that matplotlib may lack.
        warnings.filterwarnings("ignore", message=MISSING_GLYPH)
        yield


def panels(count: int, height: float, rows: int = 1, **options: Any) -> tuple[Figure, list[Axes]]:
    """Return a figure with `rows` rows of `count` panels, which are listed row by row."""
    figure = Figure(figsize=(PAGE_WIDTH, height * rows), layout="constrained")
    return figure, list(figure.subplots(rows, count, squeeze=False, **options).flat)


def square_panels(
    titles: Sequence[str], across: str, up: str, most_columns: int = 3, has_legend: bool = False
) -> tuple[Figure, list[Axes]]:
    """Return a figure with a square panel for each title. One panel fits a journal's column.

    Its margins are fixed, which halves the time that drawing takes.
    """
    columns = min(len(titles), most_columns)
    rows = math.ceil(len(titles) / columns)
    width = COLUMN_WIDTH if len(titles) == 1 else PAGE_WIDTH
    column_width = (width - _ROW_LABEL) / columns
    side = column_width - _LEFT - _RIGHT
    row_height = side + _BELOW + _ABOVE
    height = rows * row_height + _LEGEND_ROW * has_legend
    figure = Figure(figsize=(width, height))
    axes = []
    for place, title in enumerate(titles):
        row, column = divmod(place, columns)
        left = (_ROW_LABEL + column * column_width + _LEFT) / width
        bottom = 1 - (row * row_height + _ABOVE + side) / height
        axis = figure.add_axes((left, bottom, side / width, side / height))
        axis.set_title(shortened(title, round(12.5 * side)), fontsize=10)
        axis.set_xlabel(across)
        for ticks in (axis.xaxis, axis.yaxis):
            ticks.set_major_locator(MaxNLocator(round(2 * side), steps=[1, 2, 5, 10]))
            ticks.set_major_formatter("{x:g}")
        if not column:
            axis.set_ylabel(up)
        axes.append(axis)
    return figure, axes


def legend_of_first_panel(figure: Figure) -> None:
    """Name the first panel's labelled marks, in the row that `square_panels` left for a legend."""
    marks, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(marks, labels, loc="lower center", ncols=len(labels), borderaxespad=0.1)


def round_up(percentage: float) -> float:
    """Return the next round number, at which an axis of percentages can end."""
    unit = 10.0 ** math.floor(math.log10(max(percentage, 1e-6)))
    return min(unit * next(limit for limit in _ROUND_LIMITS if unit * limit >= percentage), 100.0)


def legend(figure: Figure, handles: dict[str, Any]) -> None:
    """Add a legend under the panels, unless there is only one thing. The figure grows to fit."""
    if len(handles) < 2:
        return
    labels = [shortened(name, 60) for name in handles]
    marks: list[Artist] = list(handles.values())
    columns_that_fit = 100 // (max(map(len, labels)) + 8)
    columns = max(1, min(len(labels), columns_that_fit))
    rows = math.ceil(len(labels) / columns)
    figure.set_figheight(figure.get_figheight() + _LEGEND_ROW * rows)
    figure.legend(marks, labels, loc="outside lower center", ncols=columns)


def write_in_cells(axis: Axes, values: Array, form: str, is_dark: Array) -> bool:
    """Write a heat map's figures into its cells, and return whether they fit. NaN stays blank."""
    if values.shape[1] > MOST_WRITTEN or len(values) > _MOST_LABELS:
        return False
    centred = {"ha": "center", "va": "center", "in_layout": False}
    for (row, column), value in np.ndenumerate(values):
        if not np.isnan(value):
            colour = "white" if is_dark[row, column] else "black"
            axis.text(column, row, form.format(value), centred, color=colour, fontsize=8)
    return True


def diagonal(axis: Axes) -> None:
    """Draw the guide line on which two percentages are equal."""
    axis.plot([0, 100], [0, 100], color=GUIDE, linewidth=1, zorder=0)


def shades() -> Colormap:
    """Return viridis from light to dark, without the yellow that is lost on white."""
    return ListedColormap(matplotlib.colormaps["viridis"](range(215, -1, -1)))


def percent_range(low: float, high: float) -> tuple[float, float]:
    """Return a range that is wide enough to show a trend, and stays near 0 to 100."""
    spare = max(0.0, _LEAST_SPAN - (high - low)) / 2
    return max(low - spare, -1), min(high + spare, 101)


def percent_axis(axis: Axes) -> None:
    """Set the vertical range for scores in percent, once they are drawn."""
    axis.grid(axis="y")
    axis.set_ylim(percent_range(*axis.get_ylim()))


def name_ticks(axis: Axes, side: str, names: Sequence[str], most: int = _MOST_LABELS) -> None:
    """Label positions 0, 1, … on the x or y side. A long list is thinned out."""
    step = math.ceil(len(names) / most)
    places = range(0, len(names), step)
    labels = [shortened(name, 22) for name in names[::step]]
    if side == "y":
        axis.set_yticks(places, labels, fontsize=9)
    else:
        crowded = len(labels) * max(map(len, labels)) > 2 * most
        axis.set_xticks(places, labels, rotation=90 if crowded else 0, fontsize=9)


def shortened(name: str, most: int) -> str:
    """Return a name that fits an axis, without the control characters that SVG forbids.

    It loses its middle, since names that begin alike often differ only at the end.
    """
    text = "".join(letter if letter.isprintable() else " " for letter in name)
    if len(text) <= most:
        return text
    half = most // 2
    return f"{text[:half]}…{text[1 - half :]}"
