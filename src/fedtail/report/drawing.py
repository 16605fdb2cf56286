"""What all figures share: their style, their colours, and how they get into a page."""

import base64
import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

#: Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
_COLOURS = ("#444444", "#56B4E9", "#D55E00", "#0072B2", "#009E73", "#E69F00", "#CC79A7")
_DASHES = ("solid", "dashed", "dotted", "dashdot")

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A class named $x$ stays text.
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "fedtail",
    "font.size": 10,
    "font.family": "sans-serif",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "lines.linewidth": 1.6,
}


@dataclass(frozen=True)
class Picture:
    """A figure with the words that go under it."""

    figure: Figure
    caption: str

    def data_url(self) -> str:
        stream = io.BytesIO()
        self.figure.savefig(stream, format="svg", metadata={"Date": None, "Creator": None})
        return "data:image/svg+xml;base64," + base64.b64encode(stream.getvalue()).decode()


@contextmanager
def styled() -> Iterator[None]:
    """Draw and save figures inside this. It leaves the user's matplotlib settings alone."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        # The browser draws the text, with fonts that matplotlib may lack.
        warnings.filterwarnings("ignore", message="Glyph .* missing")
        yield


def panels(count: int, height: float, **options: Any) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(9, height), layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False, **options)[0])


def line_style(index: int) -> dict[str, Any]:
    dashes = _DASHES[index // len(_COLOURS) % len(_DASHES)]
    return {"color": _COLOURS[index % len(_COLOURS)], "linestyle": dashes}


def legend(figure: Figure, handles: Sequence[Artist], names: Sequence[str]) -> None:
    """A legend under the panels. The figure grows to make room for it."""
    labels = [shortened(name, 60) for name in names]
    columns = max(1, min(len(labels), 100 // (max(map(len, labels)) + 8)))
    figure.set_figheight(figure.get_figheight() + 0.24 * -(-len(labels) // columns))
    figure.legend(handles, labels, loc="outside lower center", ncols=columns)


def shortened(name: str, most: int) -> str:
    """A name that fits an axis, without the control characters that SVG forbids."""
    text = "".join(letter if letter.isprintable() else " " for letter in name)
    return text if len(text) <= most else text[: most - 1] + "…"
