"""The reports of an evaluation: the server's over all sites, and each site's own."""

from collections.abc import Mapping, Sequence

from fedtail.deployment.evaluating.summary import EvaluatedModel, EvaluationSummary, RowCounts
from fedtail.deployment.pages.site_report import OwnPredictions, own_confusions
from fedtail.deployment.plan import shortened
from fedtail.errors import listing
from fedtail.report.document import Document, Item, Section
from fedtail.report.tables.confusion_tables import Confusions, outcome_tables
from fedtail.report.tables.evidence_tables import ranking_table
from fedtail.report.tables.paired_tables import paired_finding, paired_table
from fedtail.report.tables.risk_tables import calibration_table
from fedtail.report.tables.table import Table, count
from fedtail.report.tables.within_sites import within_sites_finding, within_sites_table
from fedtail.scoring.paired import Answers, Differences, paired_differences, paired_sums
from fedtail.scoring.within_sites import SitePairs, WithinSites
from fedtail.store.model_file import ModelMetadata

_TWO_MODELS = ("Model 1", "Model 2")
_AS_STATED = "Risks are judged as each model states them, and decisions are the model's own."


def evaluation_finding(summary: EvaluationSummary) -> str:
    """Return what was scored, how well each model does, and which of two is the better."""
    sites, models = count(len(summary["sites"]), "site"), summary["models"]
    sentences = [_rows_sentence(summary["rows"]["scored"], summary["rows"]["trained"], sites)]
    for title, model in zip(_titles(len(models)), models, strict=True):
        confusions = confusions_of(summary, model)
        sentences.append(_model_sentence(title, model, confusions))
        sentences.append(within_sites_finding(model["within_sites"], confusions))
    if "difference" in summary:
        sentences.append(paired_finding(summary["difference"], _TWO_MODELS))
    return " ".join(filter(None, sentences))


def _rows_sentence(scored: int, trained: int, where: str) -> str:
    text = f"Scored {count(scored, 'row')} at {where}"
    if trained:
        return f"{text}, and left out {count(trained, 'row')} of patients in the training data."
    return f"{text}."


def _model_sentence(title: str, model: EvaluatedModel, confusions: Confusions) -> str:
    """Return a model's AUROC, and how it does on the rarest class that has cases."""
    present = [label for label in confusions.ranked() if confusions.overall.support[label]]
    if not present:
        return ""
    name, counts = confusions.classes[present[-1]], confusions.overall
    found = f"{counts.hits[present[-1]]:,.0f} of {counts.support[present[-1]]:,.0f}"
    text = f"{title} finds {found} cases of the {confusions.noun} {name}"
    area = model["scores"]["auroc"]
    if area is None:
        return f"{text}."
    which = "an AUROC" if confusions.positive is not None else "a mean AUROC"
    return f"{text}, and has {which} of {area:.3f}."


def main_tables(summary: EvaluationSummary) -> list[Table]:
    """Return the tables for the terminal: one model's scores, or the differences of two."""
    if "difference" in summary:
        tables = [_models_table(summary), *_comparison(summary)]
    else:
        tables = [table for model in summary["models"] for table in _model_tables(summary, model)]
    return [table for table in tables if table.rows]


def evaluation_document(summary: EvaluationSummary, figures: Sequence[Sequence[Item]]) -> Document:
    """Return the server's report, given each model's figures."""
    models = summary["models"]
    level = "as totals, under secure aggregation" if summary["secure"] else "from each site"
    sent = [[name, meaning] for name, meaning in summary["sent"].items()]
    disclosed: list[Item] = [
        f"The sites {listing(summary['sites'], len(summary['sites']))} approved the plan "
        f"{summary['plan']}. The server got these items {level}.",
        Table("sent", "What the sites sent", ["Item", "What it is"], sent, names=2),
    ]
    sections = [
        Section("Warnings", [f"Warning: {text}" for text in summary["warnings"]]),
        Section("What was scored", [_models_table(summary)]),
        Section("Comparison", _comparison(summary)),
    ]
    for title, model, drawn in zip(_titles(len(models)), models, figures, strict=True):
        sections.append(
            Section(title, [*_model_tables(summary, model), *drawn], prefix=f"{title} ")
        )
    sections.append(Section("Disclosure", disclosed, folded=True))
    title = f"{' and '.join(model['name'] for model in models)}, evaluated on {summary['date']}"
    return Document(title, evaluation_finding(summary), _AS_STATED, sections)


def confusions_of(summary: EvaluationSummary, model: EvaluatedModel) -> Confusions:
    """Return what a model's counts say of each class."""
    per_class = model["scores"]["per_class"]
    return Confusions.of(summary["classes"], summary["groups"], model["confusion"], per_class)


def _model_tables(summary: EvaluationSummary, model: EvaluatedModel) -> list[Table]:
    return _tables(confusions_of(summary, model), model["within_sites"])


def _tables(confusions: Confusions, within_sites: Mapping[str, WithinSites]) -> list[Table]:
    within = within_sites_table(within_sites, confusions)
    return [
        *outcome_tables(confusions),
        ranking_table(confusions),
        within,
        calibration_table(confusions),
    ]


def _models_table(summary: EvaluationSummary) -> Table:
    rows = [
        [title, model["name"], model["method"], shortened(model["digest"])]
        for title, model in zip(_titles(len(summary["models"])), summary["models"], strict=True)
    ]
    return Table("models", "Models", ["", "Name", "Method", "SHA-256 begins"], rows, names=4)


def _comparison(summary: EvaluationSummary) -> list[Table]:
    if "difference" not in summary:
        return []
    return [_paired_table(summary["difference"], confusions_of(summary, summary["models"][0]))]


def _paired_table(difference: Differences, confusions: Confusions) -> Table:
    shown = [confusions.classes[label] for label in confusions.shown_labels]
    return paired_table(difference, _TWO_MODELS, shown)


def _titles(models: int) -> Sequence[str]:
    return _TWO_MODELS if models == 2 else ["The model"]


def site_evaluation_document(
    site: str, metadata: ModelMetadata, predictions: Sequence[OwnPredictions], counts: RowCounts
) -> Document:
    """Return a site's own report, which never leaves it. `metadata` is the first model's."""
    first, title = predictions[0], f"An evaluation at {site}"
    finding = _rows_sentence(len(first.labels), counts.trained, site)
    if counts.sites_that_cannot_tell:
        finding += " This site helped to train a model, and recognises none of its rows from then."
    if not len(first.labels):
        return Document(title, finding, "", [])
    scored = [own_confusions(metadata, own, out_of_fold=False) for own in predictions]
    sections = []
    if len(predictions) == 2:
        one, other = (Answers(own.answers, own.risks) for own in predictions)
        sums = paired_sums(metadata.target, first.labels, one, other, first.groups, SitePairs())
        difference = paired_differences(sums, metadata.classes)
        finding += f" {paired_finding(difference, _TWO_MODELS)}"
        sections.append(Section("Comparison", [_paired_table(difference, scored[0])]))
    for name, confusions in zip(_titles(len(scored)), scored, strict=True):
        sections.append(Section(name, _tables(confusions, {})))
    return Document(title, finding, "The server has not seen this page.", sections)
