"""What a run found, in a few sentences."""

from collections.abc import Sequence

from fedtail.analysis.effects import Effects
from fedtail.analysis.run_facts import FinishedRun, ranked_classes, sample_noun
from fedtail.errors import listing
from fedtail.report.tables.across_sites import new_site_finding
from fedtail.report.tables.confusion_tables import Confusions
from fedtail.report.tables.privacy_tables import has_noisy_scores, noisy_finding
from fedtail.report.tables.risk_tables import score_cell
from fedtail.report.tables.run_tables import decision_threshold, folds_share_threshold
from fedtail.report.tables.table import count, percent
from fedtail.report.tables.within_sites import within_sites_finding
from fedtail.scoring.scores import Rate
from fedtail.store.summary import Summary, scores_own_models

_NAMED_CLIENTS = 3


def unfinished_finding(summary: Summary) -> str:
    """Return why a run has no scores."""
    reason = summary["error"] or "The same command resumes it."
    return f"This run has no scores, since its status is “{summary['status']}”. {reason}"


def run_finding(run: FinishedRun) -> str:
    """Return what the final model finds, and whether telling sites apart explains its score."""
    if has_noisy_scores(run.summary):
        return noisy_finding(run)
    confusions = Confusions.of_run(run)
    of_sites = within_sites_finding(run.summary.get("within_sites", {}), confusions)
    sentences = new_site_finding(run.summary), _classes_finding(run, confusions), of_sites
    return " ".join(filter(None, sentences))


def _classes_finding(run: FinishedRun, confusions: Confusions) -> str:
    """Return how well the final model finds the rare classes, and which class is its weakest."""
    if confusions.multi_label:
        return _multi_label_finding(run, confusions)
    if confusions.positive is not None:
        return _two_class_finding(run, confusions, confusions.positive)
    recalls = {}
    found_of_all = {}
    for name in ranked_classes(run.summary["partition"]):
        scores = run.final["per_class"][name]
        if scores["recall"] is not None:
            recalls[name] = scores["recall"]
            found_of_all[name] = (scores["recall"] * scores["support"], scores["support"])
    tail = confusions.share(confusions.overall, "recall", confusions.ranked("few"))
    # Of equally weak classes, the rarest is named.
    weakest = min(reversed(recalls), key=lambda name: recalls[name])
    found, support = found_of_all[weakest]
    unscored = [name for name in run.summary["classes"] if name not in recalls]
    text = (
        f"{_tail_sentence(run, tail)} Balanced accuracy, the mean recall over classes, is "
        f"{percent(run.final['balanced'])}%. Recall is lowest for “{weakest}”, with {found:,.0f} "
        f"of {support:,} cases found."
    )
    if unscored:
        text += f" Classes with no test samples are in no score: {listing(unscored, 5)}."
    return text


def _multi_label_finding(run: FinishedRun, confusions: Confusions) -> str:
    """Return how well the rare labels are found and at what cost, and the labels' mean AUROC."""
    tail = confusions.share(confusions.overall, "recall", confusions.ranked("few"))
    by_group = run.final["by_group"]
    text = "No rare label has test cases, so the tail cannot be judged."
    if tail is not None:
        mean, low, high = map(percent, tail)
        text = (
            f"{_who_finds(run)} on average {mean}% of a rare label's cases (95% interval {low} to "
            f"{high}), at a specificity of {percent(by_group['specificity']['few'])}%."
        )
    areas = {name: s["auroc"] for name, s in run.per_class.items() if s.get("auroc") is not None}
    if areas:
        weakest = min(areas, key=lambda name: areas[name] or 0.0)
        text += (
            f" The labels' mean AUROC is {percent(by_group['auroc']['balanced'])}%, and the "
            f"weakest is {weakest}, with {percent(areas[weakest])}%."
        )
    unscored = [name for name, scores in run.per_class.items() if not scores["support"]]
    if unscored:
        text += f" Labels with no test cases are in no mean: {listing(unscored, 5)}."
    return text


def _two_class_finding(run: FinishedRun, confusions: Confusions, label: int) -> str:
    """Return discrimination and calibration, and then the rates of the model's own predictions."""
    counts, name = confusions.overall, confusions.classes[label]
    scores = confusions.per_class[name]

    def stated(rate: Rate) -> str:
        share = confusions.share(counts, rate, [label])
        if share is None:
            return "unknown"
        mean, low, high = map(percent, share)
        return f"{mean}% [{low}–{high}]"

    cells = {
        "the AUROC is": score_cell(scores, "auroc", 3),
        "the calibration slope": score_cell(scores, "slope"),
        "observed over expected cases (O/E)": score_cell(scores, "observed_over_expected"),
    }
    measures = [f"{words} {cell}" for words, cell in cells.items() if cell.main is not None]
    samples = count(round(counts.samples), sample_noun(run.summary))
    sentences = []
    if not counts.support.all():
        sentences.append("The test data has only one outcome, so discrimination cannot be judged.")
    elif measures:
        data = f"In cross-validation on {samples}" if run.folds else f"On {samples} held out"
        sentences.append(f"{data}, {', '.join(measures[:-1])} and {measures[-1]}.")
    threshold = decision_threshold(run.summary)
    who = _who_finds(run)
    if threshold is not None and folds_share_threshold(run.summary):
        who = f"At a risk threshold of {threshold:.1%}, the model finds"
    sentences.append(
        f"{who} {counts.hits[label]:,.0f} of {counts.support[label]:,.0f} cases of “{name}”: "
        f"sensitivity is {stated('recall')} and specificity {stated('specificity')}. At this "
        f"prevalence the positive predictive value is {stated('precision')}, and the negative one "
        f"{stated('clearance')}."
    )
    return " ".join(sentences)


def _who_finds(run: FinishedRun) -> str:
    if scores_own_models(run.summary):
        return "The sites' own models find"
    return "In cross-validation, the models find" if run.folds else "The saved model finds"


def _tail_sentence(run: FinishedRun, tail: tuple[float, float, float] | None) -> str:
    """Return the rare classes' mean recall with its interval, beside that of the common ones."""
    if tail is None:
        return "No rare class has test samples, so the tail cannot be judged."
    groups = run.summary["partition"]["groups"]
    mean, low, high = map(percent, tail)
    rare = _share_of_cases(mean, groups["few"], "rarest")
    text = f"{_who_finds(run)} {rare} (95% interval {low} to {high})"
    if run.final["many"] is None:
        return f"{text}."
    common = _share_of_cases(percent(run.final["many"]), groups["many"], "commonest")
    return f"{text}, and {common}."


def _share_of_cases(recall: str, classes: Sequence[str], rank: str) -> str:
    """Return the recall of the "rarest" or "commonest" classes in words. A single one is named."""
    if len(classes) == 1:
        return f"{recall}% of the cases of the {rank} class, “{classes[0]}”"
    return f"on average {recall}% of the cases of the {rank} classes"


def with_clients_finding(text: str, effects: Effects) -> str:
    """Return `text`, followed by the finding on the clients if there is one."""
    finding = clients_finding(effects)
    return text if finding is None else f"{text} {finding}"


def clients_finding(effects: Effects) -> str | None:
    """Return who helps the tail most and least, or None unless several clients have effects."""
    column = effects.ranked_by
    if column is None:
        return None
    ranked = [client for client in effects.clients if column in client.columns]
    named = min(_NAMED_CLIENTS, len(ranked) // 2)
    if not named:
        return None
    best = ranked[0].columns[column]
    worst = ranked[-1].columns[column]
    if best.mean <= worst.high and worst.mean >= best.low:
        return "No client's effect on the tail stands out from the swings between rounds."
    basis = "By exact effect" if column == "exact_effect" else "By estimated effect"
    most = listing(client.name for client in ranked[:named])
    least = listing(client.name for client in reversed(ranked[-named:]))
    return f"{basis}, the tail gains most from {most}, and least from {least}."
