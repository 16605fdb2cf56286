"""`model_card.md`: what someone who is handed the model should know."""

from collections.abc import Iterable, Mapping
from typing import Any

from fedtail.analysis.standings import shown
from fedtail.errors import listing
from fedtail.report.formats.markup import escaped, markdown
from fedtail.report.tables import run_tables
from fedtail.report.tables.confusion_tables import Confusions, class_table, site_table

_ALWAYS = (
    "Every client sent its model each round, its number of samples, and a summary for scaling."
)
_LIMITS = (
    "These scores come from one seed and one split. They hold for data like the test samples, and "
    "say nothing of other sites. fedtail adds no differential privacy or secure aggregation, so "
    "the weights may reveal something of the training data."
)


def model_card(summary: Mapping[str, Any]) -> str:
    config, data, found = summary["config"], summary["data"], Confusions.of_run(summary)
    title = f"{summary['method']} on {run_tables.data_name(config)}"
    excluded = [f"Excluded clients: {listing(config['exclude.clients'])}."] * bool(
        config["exclude.clients"]
    )
    model = shown("model.name", config["model.name"])
    method = [
        f"Parts: {' + '.join(summary['parts'])}. Model: {model}.",
        f"Seed {summary['seed']}, fedtail {summary['versions']['fedtail']}.",
        run_tables.cost_sentence(summary),
        run_tables.mix_sentence(summary["class_mix"]),
    ]
    sent = [f"Under {part}: {'; '.join(own)}." for part, own in summary["disclosures"].items()]
    tables = [run_tables.score_table(summary), class_table(found)]
    sections = {
        "Data": _bullets(
            [*data["description"], run_tables.partition_sentence(summary["partition"])]
        ),
        "Exclusions and warnings": _bullets([*data["notices"], *excluded] or ["None."]),
        "Method": _bullets(method),
        "Disclosures": _bullets([_ALWAYS, *sent]),
        "Scores on test data": "\n\n".join(
            map(markdown, tables + [site_table(found)] * bool(found.sites))
        ),
        "Limits": _LIMITS,
    }
    body = "\n\n".join(f"## {heading}\n\n{text}" for heading, text in sections.items())
    return f"# Model card: {escaped(title)}\n\n{body}\n"


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {escaped(line)}" for line in lines)
