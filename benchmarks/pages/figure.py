"""The figure of docs/results.md."""

import numpy as np
from accuracy.studies import CONTEST, NEWER, OLDER

from fedtail import files
from fedtail.report.figures.drawing import legend, panels, styled, styles
from pages.reading import ROOT, SETS, mean, tuned_values

PATH = ROOT / "docs/tail-recall.svg"
_NAMED = ("fedavg", "crepa+ci", "fedtail", "direct")
_OTHER = "the best other baseline"
_METHODS = (*_NAMED[:2], _OTHER, *_NAMED[2:])
_WIDTH = 0.17


def _seeds() -> dict[str, list[list[float]]]:
    def few(file: str, method: str) -> list[float]:
        methods = [method]
        if method == _OTHER:
            methods = [name for name in (*CONTEST, *OLDER, *NEWER) if name not in _NAMED]
        found = (tuned_values(file, name, "few") for name in methods)
        return (100 * max(found, key=lambda own: mean(own) or 0)).round(2).tolist()

    return {method: [few(file, method) for file in SETS] for method in _METHODS}


def is_current() -> bool:
    """The file's bytes depend on matplotlib's version, so it carries a hash of its numbers."""
    return PATH.exists() and files.digest(_seeds()) in PATH.read_text(encoding="utf-8")


def draw() -> None:
    with styled():
        figure, (axis,) = panels(1, 3.2)
        handles, looks = {}, styles(_METHODS)
        for index, (method, seeds) in enumerate(_seeds().items()):
            places = np.arange(len(SETS)) + (index - (len(_METHODS) - 1) / 2) * _WIDTH
            means = [np.mean(own) for own in seeds]
            handles[method] = axis.bar(places, means, 0.9 * _WIDTH, color=looks[method].colour)
            axis.vlines(places, [*map(min, seeds)], [*map(max, seeds)], color="black", linewidth=1)
        axis.set_xticks(range(len(SETS)), SETS.values())
        axis.set(title="Recall of the rarest classes (%). Lines span the seeds", ylim=(0, 100))
        axis.grid(axis="y")
        legend(figure, handles)
        about = {"Date": None, "Creator": None, "Description": files.digest(_seeds())}
        figure.savefig(PATH, metadata=about)
