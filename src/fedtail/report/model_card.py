"""`model_card.md`: what someone who is handed the model should know."""

from collections.abc import Iterable

from fedtail.analysis.run_facts import FinishedRun, has_rounds
from fedtail.analysis.standings import shown
from fedtail.errors import listing
from fedtail.methods.presentation import working_parts
from fedtail.report.formats.markup import escaped, markdown
from fedtail.report.tables import run_tables
from fedtail.report.tables.confusion_tables import Confusions, class_table, site_table
from fedtail.report.tables.table import Table
from fedtail.store.summary import Summary

_ALWAYS_SENT = "its number of samples, and a summary for scaling"
_LIMITS = (
    "These scores come from one seed and one split. They hold for data like the test samples, and "
    "say nothing of other sites. fedtail adds no differential privacy or secure aggregation, so "
    "the weights may reveal something of the training data."
)


def model_card(run: FinishedRun) -> str:
    """Return the card as Markdown."""
    summary = run.summary
    data = [*summary["data"]["description"], run_tables.partition_sentence(summary["partition"])]
    sections = {
        "Data": _bullets(data),
        "Exclusions and warnings": _bullets(_exclusions_and_warnings(summary) or ["None."]),
        "Method": _bullets(_method(run)),
        "Disclosures": _bullets(_disclosures(summary)),
        "Scores on test data": "\n\n".join(map(markdown, _score_tables(run))),
        "Limits": _LIMITS,
    }
    body = "\n\n".join(f"## {heading}\n\n{text}" for heading, text in sections.items())
    return f"# Model card: {escaped(run_tables.run_title(summary))}\n\n{body}\n"


def _exclusions_and_warnings(summary: Summary) -> list[str]:
    """Return what was left out of the run, and what makes its result doubtful."""
    lines = list(summary["data"]["notices"])
    excluded = summary["config"]["exclude.clients"]
    if excluded:
        lines.append(f"Excluded clients: {listing(excluded)}.")
    return [*lines, *run_tables.cautions(summary)]


def _method(run: FinishedRun) -> list[str]:
    """Return how the model was trained, and what its probabilities mean."""
    summary = run.summary
    makeup = f"Parts: {' + '.join(working_parts(summary['parts'], has_rounds(summary)))}."
    if has_rounds(summary) or summary["config"]["model.frozen"]:
        makeup += f" Model: {shown('model.name', summary['config']['model.name'])}."
    return [
        makeup,
        f"Seed {summary['seed']}, fedtail {summary['versions']['fedtail']}.",
        run_tables.cost_sentence(run),
        run_tables.mix_sentence(summary["class_mix"]),
    ]


def _disclosures(summary: Summary) -> list[str]:
    """Return what left the clients."""
    by_part = [f"Under {part}: {'; '.join(sent)}." for part, sent in summary["disclosures"].items()]
    model = "its model each round, " if has_rounds(summary) else ""
    return [f"Every client sent {model}{_ALWAYS_SENT}.", *by_part]


def _score_tables(run: FinishedRun) -> list[Table]:
    """Return the scores overall and by class, and by site and personalised where they apply."""
    confusions = Confusions.of_run(run)
    tables = [run_tables.score_table(run), class_table(confusions)]
    if confusions.sites:
        tables.append(site_table(confusions))
    if run.summary.get("personal_models"):
        tables.append(run_tables.personalised_table(run))
    return tables


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {escaped(line)}" for line in lines)
