"""`fedtail explain`."""

from pathlib import Path

from fedtail.analysis.effects import read_effects
from fedtail.analysis.stored_runs import read_comparison
from fedtail.errors import FedtailError
from fedtail.methods import presentation
from fedtail.report.tables.explanation import Passage, explanation
from fedtail.store import run_folder
from fedtail.store.summary import read_summary


def explain(folder: Path) -> list[Passage]:
    """Return a run's account of its clients, or for a comparison each method's first seed's."""
    if not (folder / run_folder.MANIFEST).is_file():
        summary = read_summary(folder)
        return explanation(read_effects(folder, summary), summary)

    # Each seed has other clients, so their effects cannot be pooled.
    explained = set()
    passages: list[Passage] = []
    for run in read_comparison(folder).runs:
        if run.summary is None or run.entry.variant in explained:
            continue
        explained.add(run.entry.variant)
        effects = read_effects(run.folder, run.summary)
        if effects.ranked_by:
            passages.append(f"{run.entry.label}, seed {run.entry.seed} ({run.folder})")
            passages += explanation(effects, run.summary)
    if not passages:
        raise FedtailError(
            f"No run in {folder} estimated client effects. "
            f"Add a method with {presentation.ADD_FOR_EFFECTS}."
        )
    return passages
