"""The tables of one run, and the sentences that go with them."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedtail.analysis.run_facts import (
    FinishedRun,
    client_sizes,
    counted_samples,
    has_rounds,
    has_two_classes,
    is_multi_label,
    ranked_classes,
    sample_noun,
    tail_samples,
)
from fedtail.analysis.standings import shown
from fedtail.config.options import (
    is_about_rounds,
    option_in,
    section_of,
    short_name,
    without_data_folders,
)
from fedtail.data.split.census import POOLED, PartitionDescription
from fedtail.data.split.partition import USUAL_GROUP_SHARES
from fedtail.data.targets import target_of
from fedtail.errors import listing
from fedtail.report.tables.privacy_tables import has_noisy_scores, noise_warnings
from fedtail.report.tables.table import (
    NOTHING,
    TITLES,
    Table,
    amount,
    byte_size,
    count,
    duration,
    number,
    percent,
)
from fedtail.scoring.class_mix import BEFORE_CORRECTION, meaning_of_outputs, mix_in_force
from fedtail.scoring.scores import HEADLINE, PERSONALISED, Headline, PersonalisedScores, Scores
from fedtail.store.summary import Summary

_SPLIT_TYPES: dict[int | str, str] = {
    1: "The clients are simulated, and each has the global class mix (Type 1)",
    2: "The clients are simulated, and a Dirichlet draw spreads each class over them (Type 2)",
    3: "The clients are simulated, and each has its own long tail (Type 3)",
    "natural": "Each site in the data is one client",
    POOLED: "All training samples are pooled, for reference",
    "file": "A split file assigns the samples to clients",
}
PERSONAL_NOTE = "Each site has its own model, so scores are means over the sites' models."
MULTI_LABEL_NOTE = (
    "Many, Medium, Few and Balanced count each label with the mean of its sensitivity and its "
    "specificity, so guessing gives 50. Accuracy is over all the labels that are known."
)
PERSONAL_HEADER = ["Mean", "Worst client", "Balanced"]
PERSONAL_METHOD = "Each client's model on the test set, weighted by that client's class shares."


def headline_titles(groups: Mapping[str, Sequence[str]]) -> dict[Headline, str]:
    """Return the headline scores' titles. Of two classes, the rarer one is that to be found."""
    if [len(members) for members in groups.values()] != [1, 0, 1]:
        return {key: TITLES[key] for key in HEADLINE}
    return {
        "few": "Sensitivity",
        "many": "Specificity",
        "balanced": "Balanced accuracy",
        "accuracy": TITLES["accuracy"],
    }


def data_name(settings: Mapping[str, Any]) -> str:
    """Return the data's name, without the folders that it lies in."""
    name = Path(option_in(settings, "data.source")).name
    name = name.replace("<data>", "data from Python").replace("<sites>", "the sites' data")
    return name.strip("<>")


def run_title(summary: Summary) -> str:
    return f"{summary['method']} on {data_name(summary['config'])}"


def terms_sentence(settings: Mapping[str, Any], multi_label: bool) -> str:
    """Return what Many, Medium, Few and Balanced are."""
    many_ends, medium_ends = option_in(settings, "scoring.group_shares") or USUAL_GROUP_SHARES
    measure, nouns = ("balanced accuracy", "labels") if multi_label else ("recall", "classes")
    return (
        f"The {nouns} are grouped by size: Many is the commonest {many_ends:.0%} of them, Few the "
        f"rarest {1 - medium_ends:.0%}, and Medium the rest. A group's score is the mean {measure} "
        f"of its {nouns}, and Balanced is the mean over all {nouns}."
    )


def run_terms(summary: Summary) -> str:
    """Return what the words of a run's report mean."""
    if not has_two_classes(summary["partition"]):
        return terms_sentence(summary["config"], summary.get("multi_label", False))
    common, rare = ranked_classes(summary["partition"])
    return (
        f"Cases have the outcome “{rare}”, and non-cases “{common}”. Brackets give 95% confidence "
        "intervals."
    )


def study_sentence(summary: Summary) -> str:
    """Return what the model was trained and tested on. Two classes get a clinical paper's words."""
    partition, noun = summary["partition"], sample_noun(summary)
    if not has_two_classes(partition):
        return partition_sentence(partition)
    samples = sum(counted_samples(partition).values())
    cases = sum(tail_samples(partition).values())
    sites = "site" if partition["type"] in ("natural", POOLED) else "simulated site"
    text = (
        f"The model was trained on {count(samples, noun)} at "
        f"{count(len(client_sizes(partition)), sites)}, with {count(cases, 'case')} "
        f"({cases / samples:.1%})."
    )
    if "folds" in summary:
        text += f" {_cross_validation_sentence(summary)}"
    elif partition["test"]:
        text += f" The scores are on another {count(partition['test'], noun)}, which were held out."
    if partition["validation"]:
        text += f" Another {partition['validation']:,} were kept apart for tuning."
    return text


def _cross_validation_sentence(summary: Summary) -> str:
    """Return which models the scores of a run with folds are of."""
    if "across_sites" in summary:
        return "Each site was scored by a model that was fitted without that site."
    return (
        f"The scores are cross-validated in {len(summary['folds'])} folds: each "
        f"{sample_noun(summary)} was scored by a model that was fitted without it."
    )


def partition_sentence(partition: PartitionDescription) -> str:
    """Return what kind of split this is, and how large."""
    samples = sum(counted_samples(partition).values())
    noun = "label" if is_multi_label(partition) else "class"
    held_out = f"Another {partition['test']:,} samples are held out for testing"
    if not partition["test"]:
        held_out = "There is no separate test set"
    elif partition["validation"]:
        held_out += f", and {partition['validation']:,} for validation"
    return (
        f"{_SPLIT_TYPES[partition['type']]}. There are {count(samples, 'training sample')} of "
        f"{count(len(partition['classes']), noun)} at "
        f"{count(len(client_sizes(partition)), 'client')}. The commonest {noun} has "
        f"{partition['global_imbalance'] or 1:.4g} times as many as the rarest. {held_out}."
    )


def cost_sentence(run: FinishedRun) -> str:
    """Return what a run took in time and traffic."""
    work = "Fitted"
    if has_rounds(run.summary):
        work = count(option_in(run.summary["config"], "training.rounds"), "round")
    text = (
        f"{work} in {duration(run.seconds)}. Sites sent {byte_size(run.traffic['up'])} "
        f"and received {byte_size(run.traffic['down'])}."
    )
    if not run.folds:
        return text
    folds = run.summary["folds"]
    seconds = duration(sum(fold["seconds"] for fold in folds))
    traffic = byte_size(sum(fold["bytes"]["up"] + fold["bytes"]["down"] for fold in folds))
    return f"{text} The {run.folds} folds took another {seconds}, and {traffic} of traffic."


def run_mix_sentence(summary: Summary) -> str:
    """Return what a run's probabilities and predictions mean."""
    if summary["class_mix"] is None:
        if summary["states_risks"]:
            return "Each site's probabilities are risks at that site's own prevalence."
        return "Each site's probabilities assume that site's own prevalence."
    target = target_of(summary["classes"], summary.get("multi_label", False))
    stated_mix = np.array(list(summary["class_mix"].values()))
    decision_mix = summary["decision_mix"]
    if decision_mix is None:
        return (
            f"{mix_in_force(target, stated_mix)} That holds for this run's own files. Its model "
            "gives risks at the training prevalence."
        )
    text = meaning_of_outputs(target, stated_mix, np.array(list(decision_mix.values())))
    if "risk_correction" in summary:
        text += f" {BEFORE_CORRECTION}"
    if has_two_classes(summary["partition"]):
        rare = ranked_classes(summary["partition"])[-1]
        text = (
            f"The model gives the risk of “{rare}” where its prevalence is as in training, "
            f"{summary['class_mix'][rare]:.1%}. Unless you set a threshold, it predicts “{rare}” "
            f"at a risk above {decision_threshold(summary):.1%}."
        )
    if has_noisy_scores(summary):
        text += " That prevalence has noise in it, and nothing has checked the risks."
    return text


def decision_threshold(summary: Summary) -> float | None:
    """Return the risk above which the rarer of two classes is predicted, if there is one."""
    prevalence, assumed = summary["class_mix"], summary["decision_mix"]
    if prevalence is None or assumed is None:
        return None
    slope, offsets = 1.0, dict.fromkeys(assumed, 0.0)
    if "risk_correction" in summary:
        slope, offsets = summary["risk_correction"]["slope"], summary["risk_correction"]["offsets"]
    common, rare = (
        prevalence[name] * math.exp(offsets[name]) / math.pow(assumed[name], slope)
        for name in ranked_classes(summary["partition"])
    )
    return rare / (common + rare)


def folds_share_threshold(summary: Summary) -> bool:
    """Return whether the models of any folds decide at about the saved model's threshold."""
    is_corrected_by_fold = "folds" in summary and "risk_correction" in summary
    return not (is_corrected_by_fold or "across_sites" in summary)


def threshold_sentence(summary: Summary) -> str:
    """Return which threshold the counts of a two-class run are at, or "" for any other run."""
    if not has_two_classes(summary["partition"]) or decision_threshold(summary) is None:
        return ""
    threshold = f"the model's default threshold, a risk of {decision_threshold(summary):.1%}"
    if "across_sites" in summary:
        threshold = "the default threshold of the model that was fitted without each site"
    elif not folds_share_threshold(summary):
        threshold = "the default threshold of each fold's model"
    return f"Predictions, sensitivity, specificity, PPV and NPV below are at {threshold}."


def cautions(summary: Summary) -> list[str]:
    """Return what the parts warned of, and a sentence on the totals that lacked some sites."""
    sentences = [f"Warning: {warning}" for warning in summary["warnings"]]
    sentences += noise_warnings(summary)
    missing_by_round: dict[int, set[str]] = {}
    for total in summary["partial_totals"]:
        missing_by_round.setdefault(total["round"], set()).update(total["missing"])
    if missing_by_round:
        rounds = listing(
            f"round {round_number} (without {listing(sorted(missing))})"
            for round_number, missing in sorted(missing_by_round.items())
        )
        which = "that round" if len(missing_by_round) == 1 else "those rounds"
        sentences.append(
            f"A query or a scoring went ahead without some sites in {rounds}, so the settled and "
            f"best scores leave {which} out."
        )
    return sentences


def score_table(run: FinishedRun) -> Table:
    """Return the headline scores of the final model, the settled rounds and the best round."""
    summary = run.summary
    validation = summary["validation"]
    stages: dict[str, Scores] = {"Final model, on test data": run.final}
    notes = []
    if run.folds:
        stages = {"Final, cross-validated": run.final}
        notes.append(
            f"{_cross_validation_sentence(summary)} The saved model is fitted on all the data."
        )
    if has_rounds(summary):
        window = count(option_in(summary["config"], "scoring.window"), "round")
        settled = "Mean" if has_two_classes(summary["partition"]) else "Settled"
        stages[f"{settled} (last {window})"] = run.settled
        if validation is not None:
            stages[f"{settled}, on validation"] = validation["settled"]
        stages[f"Best (round {run.best['round']})*"] = run.best
        notes.append("* Chosen on test data, so it flatters the method.")
    elif validation is not None:
        stages["On validation"] = validation["final"]
    titles = headline_titles(summary["partition"]["groups"])
    rows = [[name, *(percent(scores[key]) for key in titles)] for name, scores in stages.items()]

    if has_noisy_scores(summary):
        notes.append("These scores come from counts with noise in them.")
    if summary.get("multi_label"):
        notes.append(MULTI_LABEL_NOTE)
    if summary["personal"]:
        notes.append(PERSONAL_NOTE)
    title = f"{run_title(summary)}, seed {summary['seed']} (%)"
    return Table("scores", title, ["", *titles.values()], rows, notes)


def personalised_table(run: FinishedRun) -> Table:
    """Return the accuracy that clients get at their own class mixes."""
    stages: dict[str, PersonalisedScores] = {"Final": run.final["personalised"]}
    if has_rounds(run.summary):
        stages["Settled"] = run.settled["personalised"]
    if run.final["own_mix"] is not None:
        stages["Final, retargeted to each client's mix"] = run.final["own_mix"]
    rows = [
        [name, *(percent(scores[key]) for key in PERSONALISED)]
        for name, scores in stages.items()
        if scores["mean"] is not None
    ]
    header = ["", *PERSONAL_HEADER]
    return Table("personalised", "Personalised accuracy (%)", header, rows, [PERSONAL_METHOD])


def settings_table(settings: Mapping[str, Any], with_rounds: bool = True) -> Table:
    """Return the options that have values. A report gets passed around, so paths are cut short."""
    rows = [
        [short_name(key), shown(key, value)]
        for key, value in without_data_folders(settings).items()
        if value not in (None, []) and (with_rounds or not _is_for_training(key, settings))
        if section_of(key) != "study" and not _is_idle(key, settings)
    ]
    return Table("settings", "Options in force", ["Option", "Value"], rows, names=2)


def _is_idle(key: str, settings: Mapping[str, Any]) -> bool:
    """Return whether an option shapes a random test set or a long tail that the run lacks."""
    if key == "data.test_share":
        other_tests = ("data.folds", "data.test_clients", "data.test_source", "data.split_file")
        return any(settings.get(option) for option in other_tests)
    if key != "partition.profile":
        return False
    imbalances = ("partition.imbalance", "partition.local_imbalance")
    return all(settings.get(imbalance) is None for imbalance in imbalances)


def _is_for_training(key: str, settings: Mapping[str, Any]) -> bool:
    """Return whether an option has no bearing on a model that is fitted with no rounds."""
    if section_of(key) == "model":
        return not option_in(settings, "model.frozen")
    return is_about_rounds(key) or key == "data.tail"


def partition_tables(partition: PartitionDescription, most: int = 50) -> list[Table]:
    """Return counts by class, and by client. Only `most` of each are listed."""

    def table(title: str, header: list[str], rows: list[list[str]], names: int) -> Table:
        notes = []
        if len(rows) > most:
            notes.append(f"And {len(rows) - most:,} more; --json lists all.")
        return Table(title.lower(), title, header, rows[:most], notes, names)

    class_header = ["Class", "Group", "Samples", "Clients"]
    client_header = ["Client", "Samples", "Classes", "Few samples", "Imbalance"]
    return [
        table("Classes", class_header, _counts_by_class(partition), names=2),
        table("Clients", client_header, _counts_by_client(partition), names=1),
    ]


def _counts_by_class(partition: PartitionDescription) -> list[list[str]]:
    """Return each class's group, its samples, and the number of clients that have any."""
    label_of = {name: label for label, name in enumerate(partition["classes"])}
    rows = []
    for group, members in partition["groups"].items():
        for name in members:
            held = [counts[label_of[name]] for counts in partition["counts"].values()]
            holders = sum(samples > 0 for samples in held)
            rows.append([name, TITLES[group], amount(sum(held)), amount(holders)])
    return rows


def _counts_by_client(partition: PartitionDescription) -> list[list[str]]:
    """Return each client's samples, classes, samples of the Few classes, and imbalance."""
    in_tail, sizes = tail_samples(partition), counted_samples(partition)
    rows = []
    for client, counts in partition["counts"].items():
        classes_held = sum(samples > 0 for samples in counts)
        imbalance = partition["local_imbalance"][client]
        rows.append(
            [
                client,
                amount(sizes[client]),
                number(classes_held),
                amount(in_tail[client]),
                f"{imbalance:.3g}" if imbalance else NOTHING,
            ]
        )
    return rows
