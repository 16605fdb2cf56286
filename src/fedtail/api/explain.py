"""`fedtail explain`."""

from pathlib import Path

from fedtail.analysis.effects import read_effects
from fedtail.analysis.stored_runs import read_comparison
from fedtail.errors import FedtailError
from fedtail.report.tables.explanation import explanation
from fedtail.report.tables.table import Table
from fedtail.store import run_folder
from fedtail.store.summary import read_summary


def explain(folder: Path) -> list[str | Table]:
    """A run's account of its clients. For a comparison, that of each method's first seed."""
    if not (folder / run_folder.MANIFEST).is_file():
        summary = read_summary(folder)
        return explanation(read_effects(folder, summary), summary)
    # Each seed has other clients, so their effects cannot be pooled.
    first = {
        run.entry.variant: run for run in reversed(read_comparison(folder).runs) if run.summary
    }
    items: list[str | Table] = []
    for run in reversed(first.values()):
        if (effects := read_effects(run.folder, run.summary)).ranked_by:
            items.append(f"{run.entry.label}, seed {run.entry.seed} ({run.folder})")
            items += explanation(effects, run.summary)
    if not items:
        raise FedtailError(
            f"No run in {folder} estimated client effects. Add a method with +influence or +ci."
        )
    return items
