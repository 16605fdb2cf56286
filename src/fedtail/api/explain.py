"""`fedtail explain`."""

from pathlib import Path

from fedtail.analysis.effects import read_effects
from fedtail.analysis.run_facts import can_be_refitted, has_rounds
from fedtail.analysis.stored_runs import read_comparison
from fedtail.api import planning, training
from fedtail.api.given_options import read_options
from fedtail.config.options import is_placeholder, option_in
from fedtail.errors import FedtailError
from fedtail.evaluation.shuffle import MOST_CLASSES, MOST_INPUTS, can_be_shuffled
from fedtail.events import Monitor, Notice, silent
from fedtail.methods import presentation
from fedtail.report.formats.terminal import ProgressBar
from fedtail.report.tables.explanation import Passage, explanation
from fedtail.report.tables.importance_tables import importance_table
from fedtail.report.tables.refit_tables import counted_dependences, refit_account
from fedtail.report.tables.table import Table
from fedtail.runs.explaining.importance import shuffle_in_simulation
from fedtail.runs.explaining.refits import MOST_REFITS, clients_to_refit, refit_without_each
from fedtail.runs.spec import RunSpec
from fedtail.store import model_file, run_folder, trust
from fedtail.store.importance_file import read_importance
from fedtail.store.refit_file import read_refits
from fedtail.store.summary import Summary, read_summary


def explain(folder: Path, data: str | None = None, trust_code: bool = False) -> list[Passage]:
    """Return a run's account of its clients and inputs, or that of each method's first seed.

    `data` says where a run's data is now, if it has to be fitted again.
    """
    with ProgressBar() as monitor:
        if (folder / run_folder.MANIFEST).is_file():
            return _explain_comparison(folder, data, trust_code, monitor)
        summary = read_summary(folder)
        if "epsilon" in summary.get("privacy", {}):
            return ["A private run cannot be explained: each further fit or scoring adds to ε."]
        passages: list[Passage]
        if "privacy" in summary and not has_rounds(summary):
            passages = ["Under --secure no site is left out, since two totals would give it away."]
        elif can_be_refitted(summary):
            passages = _explain_by_refits(folder, summary, data, trust_code, monitor)
        else:
            passages = explanation(read_effects(folder, summary), summary)
        return [*passages, *_explain_inputs(folder, summary, data, trust_code, monitor)]


def _explain_comparison(
    folder: Path, data: str | None, trust_code: bool, monitor: Monitor
) -> list[Passage]:
    # Each seed has other clients, so their effects cannot be pooled.
    explained = set()
    passages: list[Passage] = []
    for run in read_comparison(folder).runs:
        if run.summary is None or run.entry.variant in explained:
            continue
        if "epsilon" in run.summary.get("privacy", {}):
            continue
        explained.add(run.entry.variant)
        heading = f"{run.entry.label}, seed {run.entry.seed} ({run.folder})"
        effects = read_effects(run.folder, run.summary)
        account: list[Passage] = []
        if can_be_refitted(run.summary):
            account += _explain_by_refits(run.folder, run.summary, data, trust_code, monitor)
        elif effects.ranked_by:
            account += explanation(effects, run.summary)
        inputs = _explain_inputs(run.folder, run.summary, data, trust_code, monitor)
        account += [passage for passage in inputs if isinstance(passage, Table)]
        if account:
            passages += [heading, *account]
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


def _explain_inputs(
    folder: Path, summary: Summary, data: str | None, trust_code: bool, monitor: Monitor
) -> list[Passage]:
    """Return which inputs matter for each class, measuring that if the folder lacks it."""
    if not (summary["status"] == run_folder.FINISHED and (folder / run_folder.MODEL).exists()):
        return []
    if read_importance(folder) is None:
        try:
            _check_inputs_can_be_shuffled(folder, summary)
            spec = _trusted_spec(folder, data, trust_code)
            shuffle_in_simulation(spec, folder, summary, monitor)
        except FedtailError as obstacle:
            return [Notice(f"Which inputs matter is not shown. {obstacle}")]
        training.write_report(folder)
    importance = read_importance(folder)
    if importance is None or not importance.losses:
        return [
            "No client with a model of its own has test samples whose inputs could be shuffled."
        ]
    return [importance_table(importance, summary)]


def _check_inputs_can_be_shuffled(folder: Path, summary: Summary) -> None:
    metadata, _ = model_file.load(folder)
    inputs = len(metadata.preprocessing.spans)
    if metadata.images or not can_be_shuffled(inputs, len(metadata.classes)):
        raise FedtailError(
            f"That takes a table or signals with 2 to {MOST_INPUTS} columns or channels, and up to "
            f"{MOST_CLASSES} classes."
        )
    if summary["runtime"] == "flower":
        raise FedtailError("A deployment measures it if every site allows “input importance”.")


def _trusted_spec(folder: Path, data: str | None, trust_code: bool) -> RunSpec:
    """Return a stored run's spec, with its data read again. Its own code takes `trust_code`."""
    given = read_options(folder / run_folder.CONFIG, {"data": data})
    if is_placeholder(given.grid["data.source"][0]):
        raise FedtailError("The data came from Python. Save it as Parquet, and add --data FILE.")
    named = [*(entry.method for entry in given.methods), *given.grid.get("model.name", ())]
    if not trust_code and any(":" in str(name) for name in named):
        raise FedtailError("That runs the code which this run names. Add --trust-code.")
    return planning.one_spec(given, "explain")


def _obstacle(summary: Summary, data: str | None) -> str | None:
    """Return why a run cannot be fitted again here, if it cannot."""
    if summary["runtime"] == "flower":
        return (
            "The samples of a deployed run are at its sites, so it cannot be fitted again here. To "
            "see what a site brings, deploy it again with --set exclude.clients=NAME."
        )
    if data is None and is_placeholder(option_in(summary["config"], "data.source")):
        return (
            "This run's data came from Python, so it cannot be read again. To fit it without each "
            "client, save it as a Parquet file and add --data FILE."
        )
    return None
