"""`fedtail explain`."""

from pathlib import Path

from fedtail.analysis.effects import read_effects
from fedtail.analysis.run_facts import can_be_refitted
from fedtail.analysis.stored_runs import read_comparison
from fedtail.api import planning, training
from fedtail.config.layers import read_options
from fedtail.config.options import is_placeholder
from fedtail.errors import FedtailError
from fedtail.events import Monitor, Notice, silent
from fedtail.methods import presentation
from fedtail.report.formats.terminal import ProgressBar
from fedtail.report.tables.explanation import Passage, explanation
from fedtail.report.tables.refit_tables import counted_dependences, refit_account
from fedtail.runs.refits import MOST_REFITS, clients_to_refit, refit_without_each
from fedtail.store import model_file, run_folder, trust
from fedtail.store.refit_file import read_refits
from fedtail.store.summary import Summary, read_summary


def explain(folder: Path, data: str | None = None, trust_code: bool = False) -> list[Passage]:
    """Return a run's account of its clients, or for a comparison each method's first seed's.

    `data` says where a run's data is now, if it has to be fitted again.
    """
    with ProgressBar() as monitor:
        if (folder / run_folder.MANIFEST).is_file():
            return _explain_comparison(folder, data, trust_code, monitor)
        summary = read_summary(folder)
        if can_be_refitted(summary):
            return _explain_by_refits(folder, summary, data, trust_code, monitor)
        return explanation(read_effects(folder, summary), summary)


def _explain_comparison(
    folder: Path, data: str | None, trust_code: bool, monitor: Monitor
) -> list[Passage]:
    # Each seed has other clients, so their effects cannot be pooled.
    explained = set()
    passages: list[Passage] = []
    for run in read_comparison(folder).runs:
        if run.summary is None or run.entry.variant in explained:
            continue
        explained.add(run.entry.variant)
        heading = f"{run.entry.label}, seed {run.entry.seed} ({run.folder})"
        effects = read_effects(run.folder, run.summary)
        if can_be_refitted(run.summary):
            account = _explain_by_refits(run.folder, run.summary, data, trust_code, monitor)
            passages += [heading, *account]
        elif effects.ranked_by:
            passages += [heading, *explanation(effects, run.summary)]
    if not passages:
        raise FedtailError(
            f"No run in {folder} estimated client effects. "
            f"Add a method with {presentation.ADD_FOR_EFFECTS}."
        )
    return passages


def _explain_by_refits(
    folder: Path, summary: Summary, data: str | None, trust_code: bool, monitor: Monitor = silent
) -> list[Passage]:
    """Return what changes without each client, fitting whatever the folder does not have yet."""
    wanted = clients_to_refit(summary)
    if not wanted:
        return ["This run has one client, so none can be left out."]
    refits = read_refits(folder)
    if not refits.without.keys() >= set(wanted):
        obstacle = _obstacle(summary, data)
        if obstacle is not None:
            return [*counted_dependences(summary), Notice(obstacle)]
        if not trust_code:
            trust.check(model_file.load(folder)[0], own_network=False)
        spec = planning.one_spec(
            read_options(folder / run_folder.CONFIG, {"data": data}), "explain"
        )
        refits = refit_without_each(spec, folder, summary, monitor)
        training.write_report(folder)
    passages: list[Passage] = [*refit_account(refits, summary)]
    if len(wanted) == MOST_REFITS < len(summary["partition"]["counts"]):
        passages.append(
            f"Only the {MOST_REFITS} clients with the largest share of some class were left out."
        )
    return passages


def _obstacle(summary: Summary, data: str | None) -> str | None:
    """Return why a run cannot be fitted again here, if it cannot."""
    if summary["runtime"] == "flower":
        return (
            "The samples of a deployed run are at its sites, so it cannot be fitted again here. To "
            "see what a site brings, deploy it again with --set exclude.clients=NAME."
        )
    if data is None and is_placeholder(summary["config"]["data.source"]):
        return (
            "This run's data came from Python, so it cannot be read again. To fit it without each "
            "client, save it as a Parquet file and add --data FILE."
        )
    return None
