"""Two models' scores on the same rows, and their differences."""

from collections.abc import Sequence

from fedtail.report.tables.table import Table, bracketed, number
from fedtail.scoring.paired import Difference, Differences

_NOTE = (
    "Both models scored the same rows. Brackets give 95% intervals of the difference, which allow "
    "for repeated patients but not for multiple comparisons. Lower is better for log loss and the "
    "Brier score, and higher for the rest."
)


def paired_table(found: Differences, names: Sequence[str], classes: Sequence[str]) -> Table:
    """Return the losses of the two models with these `names`, and their scores in some classes."""
    scores = [("Log loss", found["log_loss"], 4), ("Brier score", found["brier"], 4)]
    for title, by_class in (
        ("AUROC", found.get("auroc", {})),
        ("AUROC within sites", found["auroc_within_sites"]),
        ("Sensitivity", found["recall"]),
    ):
        scores += [(f"{title}, {name}", by_class.get(name), 3) for name in classes]
    rows = [[title, *_cells(score, decimals)] for title, score, decimals in scores if score]
    header = ["Score", *names, "Difference"]
    return Table("paired", f"{names[0]} minus {names[1]}", header, rows, [_NOTE])


def _cells(score: Difference, decimals: int) -> list[str]:
    difference = bracketed(score["difference"], score["low"], score["high"], decimals)
    return [number(score["first"], decimals), number(score["second"], decimals), difference]


def paired_finding(found: Differences, names: Sequence[str]) -> str:
    """Return which of two models has the lower log loss. That alone is tested."""
    loss = found["log_loss"]
    if loss is None:
        return "There are too few patients to compare the models."
    figures = (
        f"{loss['first']:.4f} against {loss['second']:.4f}, and the 95% interval of "
        f"the difference is {loss['low']:+z.4f} to {loss['high']:+z.4f}"
    )
    if loss["low"] <= 0 <= loss["high"]:
        return f"Neither {names[0]} nor {names[1]} has a clearly lower log loss: {figures}."
    verdict = "lower" if loss["high"] < 0 else "higher"
    return f"{names[0]} has a {verdict} log loss than {names[1]}: {figures}."
