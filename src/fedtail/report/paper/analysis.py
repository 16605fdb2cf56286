"""The paragraphs of the methods draft on the model, its validation and its measures."""

import inspect
from collections.abc import Mapping

import numpy as np

from fedtail.analysis.run_facts import has_rounds, has_two_classes, is_multi_label, is_regression
from fedtail.analysis.standings import shown
from fedtail.direct import items
from fedtail.errors import listing
from fedtail.methods.presentation import working_parts
from fedtail.methods.registry import BUILT_IN
from fedtail.methods.registry import DEFAULT_WITHOUT_ROUNDS as DIRECT
from fedtail.models.text_encoder import USUAL_TEXT_MODEL
from fedtail.report.paper.facts import Facts, Sentences, ToAdd
from fedtail.report.tables import run_tables
from fedtail.report.tables.confusion_tables import Confusions
from fedtail.report.tables.privacy_tables import has_noisy_scores
from fedtail.report.tables.regression_tables import NOT_THE_MODEL, regression_sentences
from fedtail.report.tables.table import count
from fedtail.store.summary import scores_own_models
from fedtail.sums.statistic import Item

_FIXED_FEATURES = {
    "image": "linear discriminant analysis on the responses of filters, learned from image patches",
    "signal": "a blend of linear discriminant analysis and ridge regression on random kernels",
    "features": "a blend of linear classifiers on the encoder's features",
}
#: What is said of the measures, for each table or figure that the report has.
_MEASURES: Mapping[str, str] = {
    "ranking": (
        "Discrimination was measured by the area under the ROC curve (AUROC, with an interval from "
        "DeLong's variance) and under the precision-recall curve, and overall accuracy by the "
        "Brier score. These came from fine histograms of the risks, summed over the sites."
    ),
    "calibration": (
        "Calibration was measured by the ratio of observed to expected cases (O/E), and by the "
        "calibration slope and intercept. O/E has an exact Poisson interval, scaled to the "
        "binomial variance. Calibration curves were restricted cubic splines."
    ),
    "risk-distribution": "We show the distribution of risks among cases and non-cases.",
    "net-benefit": (
        "Clinical usefulness was measured by the net benefit over a range of risk thresholds, "
        "against treating all and treating none. Its intervals use the normal approximation."
    ),
    "comparator": (
        "The model was compared with logistic regression on the same folds, by paired differences."
    ),
    "importance": "An input's importance was the loss in log-likelihood when it was shuffled.",
}


def model(facts: Facts) -> Sentences:
    """Say what kind of model it is, how it was fitted, and how it was tuned."""
    summary = facts.summary
    parts = working_parts(summary["parts"], has_rounds(summary))
    yield from _encoders(facts)
    beside_the_learner = [part for part in parts if summary["slots"].get(part) != "whole model"]
    others = parts
    if has_rounds(summary):
        yield from _rounds(facts)
    elif DIRECT in parts:
        yield from _direct(facts)
        others = beside_the_learner
    elif is_regression(summary):
        yield "The model was a logistic regression, with a linear term for each number."
        others = beside_the_learner
    if others:
        noun = "part" if others == parts else "further part"
        yield f"The method had {count(len(others), noun)}, as follows."
    for part in others:
        yield _part(facts, part)
    if "regression" in summary:
        if "comparator" in summary:
            yield f"A logistic regression served as the comparator. {NOT_THE_MODEL}"
        yield from regression_sentences(summary["regression"])
    yield ToAdd("Say why this model was chosen, and name any others that were tried on these data.")


def _encoders(facts: Facts) -> Sentences:
    if facts.option("model.frozen"):
        backbone = shown("model.name", facts.option("model.name"))
        yield f"Images were encoded by the pretrained network {backbone}, which stayed fixed."
    if facts.option("data.text"):
        encoder = shown("data.text_model", facts.option("data.text_model") or USUAL_TEXT_MODEL)
        yield f"Free text was encoded by the pretrained model {encoder}, which stayed fixed."


def _rounds(facts: Facts) -> Sentences:
    def training(name: str) -> str:
        return shown(name, facts.option(f"training.{name}"))

    network = f"a neural network ({shown('model.name', facts.option('model.name'))})"
    if facts.option("model.frozen"):
        network = "a classifier on those features"
    if facts.option("model.adapters"):
        rank = facts.option("model.adapter_rank")
        network = f"a classifier, and low-rank adapters (LoRA) of rank {rank} within {network}"
        network += " whose pretrained weights stayed fixed,"
    yield (
        f"We trained {network} for {count(facts.option('training.rounds'), 'round')}. In each, "
        f"{facts.option('training.participation'):.0%} of the sites ran "
        f"{count(facts.option('training.epochs'), 'epoch')} of stochastic gradient descent on "
        f"their own rows (batch size {training('batch_size')}, learning rate {training('lr')} on "
        f"a {training('lr_schedule')} schedule, momentum {training('momentum')}, weight decay "
        f"{training('weight_decay')}, augmentation: {training('augment')})."
    )
    yield "The run did not tune these settings, and it kept the model of the last round."


def _direct(facts: Facts) -> Sentences:
    summary, scaling = facts.summary, facts.scaling
    if facts.is_private:
        yield (
            "The model was linear discriminant analysis on fixed features, solved from each "
            "class's sums and one matrix of second moments, all with noise. Nothing was tuned."
        )
        return
    yield "The model was fitted by fedtail's method “direct”, from sums over the sites' rows."
    if scaling is None or not summary["states_risks"]:
        yield ToAdd("Describe it from the manual of the version of fedtail that fitted it.")
        return
    if scaling.kind != "table":
        yield f"It was {_FIXED_FEATURES[scaling.kind]}."
    elif not facts.columns:
        yield f"It was {_FIXED_FEATURES['features']}."
    else:
        yield (
            "It was an ensemble of linear discriminant analysis and ridge regression on random "
            "nonlinear features. Numbers entered as clipped standardised values and as ranks, "
            "and categories as indicators."
        )
        # Sites that each fit alone send no sums, and other sites may have withheld the trees'.
        is_alone_with_trees = summary["personal"] and facts.option(f"{DIRECT}.forest")
        if is_alone_with_trees or _direct_asked_for(items.GRADIENT_SUMS, facts):
            yield (
                "The ensemble also had five sets of gradient-boosted trees, each grown without one "
                "of five inner folds."
            )
        yield (
            "The parts' scores were added, with fitted weights and intercepts. The logistic "
            "function, or softmax for over two exclusive classes, made a risk of that sum."
        )
    yield (
        "Its hyperparameters, such as penalties and the ensemble's weights, were chosen by "
        "cross-validation within the training rows, so the test rows took no part in tuning."
    )
    yield (
        "The linear parts were tuned by leaving out one row at a time or, where patients had many "
        "rows, on five inner folds of whole patients (three with over 2,048 features)."
    )


def _direct_asked_for(item: Item, facts: Facts) -> bool:
    return f"{DIRECT}: {item.name}" in facts.summary["sent"]


def _part(facts: Facts, name: str) -> str:
    """Return what one part of a method does, with its options."""
    given = facts.summary["config"].items()
    options = [
        f"{key.rpartition('.')[2]} = {shown(key, value)}"
        for key, value in given
        if key.rpartition(".")[0] == name and value is not None
    ]
    title = f"“{name}” ({', '.join(options)})" if options else f"“{name}”"
    if name not in BUILT_IN:
        return ToAdd(f"Describe {title}, which is not one of fedtail's own parts.")
    return f"{title}: {(inspect.getdoc(BUILT_IN[name]) or '').splitlines()[0]}"


def imbalance(facts: Facts) -> Sentences:
    """Say how the method treats rare classes, and what that does to the risks."""
    summary = facts.summary
    if factor := facts.option("partition.imbalance") or facts.option("partition.local_imbalance"):
        yield f"To simulate imbalance, training rows were cut to a ratio of {factor:g} to 1."
    stated, aimed_at = summary["class_mix"], summary["decision_mix"]
    correcting = [
        part for part, slot in summary["slots"].items() if slot in ("loss", "served head")
    ]
    if correcting:
        yield f"These parts adapt the loss or the last layer: {listing(correcting)}."
    if not summary["states_risks"]:
        yield ToAdd("This run's own files may not hold risks at the real prevalence. Check that.")
    elif is_regression(summary):
        yield "The regression was fitted without weights or resampling, at the observed prevalence."
    elif _direct_asked_for(items.RISK_SUMS, facts):
        yield (
            "The linear classifiers gave all classes the same weight. The output was then "
            "recalibrated to the observed prevalence, by the unweighted log loss of "
            "cross-validated predictions for the training rows."
        )
    elif "risk_correction" in summary:
        yield (
            "The network's probabilities were recalibrated to the training prevalence on the "
            "training rows, by an intercept for each class and a shrinkage factor of "
            f"{summary['risk_correction']['slope']:.2f}. Its classifications were left unchanged."
        )
    elif stated and aimed_at and not np.allclose([*stated.values()], [*aimed_at.values()]):
        yield (
            "The model was fitted for another mix of the classes than the observed one. Its "
            "probabilities were moved back to the training prevalence by Bayes' rule."
        )
    elif stated is None:
        yield "Each site's model gave its risks at that site's own prevalence."
    elif correcting:
        yield "The probabilities were not recalibrated afterwards."
    else:
        yield "No correction for class imbalance was made."


def validation(facts: Facts) -> Sentences:
    """Say which rows the scores come from."""
    summary, partition = facts.summary, facts.summary["partition"]
    if "across_sites" in summary:
        yield from _site_folds(facts)
    elif facts.run.folds:
        yield (
            f"We used {facts.run.folds}-fold cross-validation. Each row was scored by a model "
            "whose scaling, tuning and fit had not seen it, and the measures pool the folds. The "
            "final model was fitted to all folds."
        )
    else:
        yield _test_set(facts)
    if partition["validation"]:
        yield f"Another {count(partition['validation'], 'row')} were held out for validation."
    yield from _kept_together(facts)
    if "clusters" in summary and scores_own_models(summary):
        yield "Each site's test rows were scored by the model of that site's cluster."
    elif summary["personal"]:
        yield "Each site had a model of its own, and the scores are means over those models."
    if has_noisy_scores(summary):
        yield "The scores were computed from counts with noise in them."


def _kept_together(facts: Facts) -> Sentences:
    """Say which rows no split parted. Real sites cannot see whom a held-out site has too."""
    summary = facts.summary
    holds_sites_out = "across_sites" in summary or facts.option("data.test_clients")
    if facts.option("data.split_file") or (summary["runtime"] == "flower" and holds_sites_out):
        return
    if column := summary["data"]["group_column"]:
        yield f"Rows with the same “{column}” were never in both the training and the test rows."
        if "across_sites" in summary:
            yield (
                "Rows that shared it with a held-out site's rows, or were copies of those, were "
                "withheld from that fold's training."
            )
    elif "patients" in summary and facts.option("data.group_column") is None:
        patients = summary["patients"]
        everyone = patients["table"]["groups"][0]
        if everyone["patients"] < everyone["rows"] and not patients.get("has_own_test_set"):
            yield (
                "Within each site, rows that were taken for one patient's or for copies stayed on "
                "one side of every split."
            )
            if "across_sites" in summary:
                yield "Copies of a held-out site's rows were withheld from that fold's training."


def _site_folds(facts: Facts) -> Sentences:
    sites = len(facts.summary["sites"])
    held_out = (
        "each site" if facts.run.folds == sites else f"each of {facts.run.folds} groups of sites"
    )
    yield (
        f"We used internal-external cross-validation: {held_out} was left out in turn, and scored "
        "by a model whose scaling, tuning and fit had used only the other sites. The final model "
        "was fitted to all sites."
    )


def _test_set(facts: Facts) -> str:
    summary = facts.summary
    rows = "the rows" if has_noisy_scores(summary) else count(summary["partition"]["test"], "row")
    tested = f"The model was tested on {rows}"
    if sites := facts.option("data.test_clients"):
        return f"{tested} of sites that took no part in training: {listing(sites, 40)}."
    if facts.option("data.test_source"):
        return f"{tested} of a separate data set."
    if facts.option("data.split_file"):
        return f"{tested} that a prepared split set apart."
    was_given = summary["patients"].get("has_own_test_set") if "patients" in summary else None
    if was_given:
        return f"{tested} that the data set itself marks for testing."
    at_random = (
        f"{tested} that were held out at random, about {facts.option('data.test_share'):.0%}"
    )
    if was_given is None:
        return f"{at_random}, except where the data came with a test set of its own."
    return f"{at_random} of each class."


def between_sites(facts: Facts) -> Sentences:
    """Say how differences between sites were measured."""
    if facts.has_dealt_sites:
        yield "The sites were simulated, so the run says nothing about real ones."
        return
    if facts.showing("across-sites"):
        yield (
            "We pooled the held-out sites' logit AUROC, ln O/E and calibration slope by "
            "random-effects meta-analysis (REML, with Hartung-Knapp intervals). We give the "
            "variance between sites (τ²), and with three sites or more a 95% prediction interval "
            "for a new site, widened to allow for the uncertainty in τ²."
        )
    if facts.showing("within-sites"):
        yield (
            "We give the AUROC within sites, which compares a case only with non-cases at the "
            "same site."
        )
    if facts.showing("sites"):
        yield "The scores are also given by site."
    if "site_models" in facts.summary:
        yield (
            "Beside the shared model, each site got one of its own, by adding an intercept for "
            "each outcome. Those were fitted to the site's training rows and shrunk as random "
            "effects. Unless stated otherwise, the scores are the shared model's."
        )
        if not facts.showing("own-models"):
            yield "This run did not score the sites' own models, so it has no results for them."
    elif "clusters" in facts.summary:
        clusters = count(len(facts.summary["clusters"]), "cluster")
        yield f"The method put the sites into {clusters}, with a model for each."
    elif not facts.summary["personal_models"]:
        yield "All sites shared one model, which had no term for the site."
    if not (facts.showing("across-sites") or facts.option("data.test_clients")):
        yield "No site was left out, so the scores do not show how the model does at a new site."


def measures(facts: Facts) -> Sentences:
    """Name the measures and plots that the report has."""
    summary = facts.summary
    yield from (sentence for key, sentence in _MEASURES.items() if facts.showing(key))
    if has_two_classes(summary["partition"]) or is_multi_label(summary["partition"]):
        yield "The model's yes-or-no predictions were judged by their sensitivity and specificity."
    else:
        yield (
            "Each class was judged against the rest. Balanced accuracy is the mean of the classes' "
            "sensitivities."
        )
    if facts.showing("subgroups-*"):
        yield f"Performance is also given in subgroups, by {listing(summary['subgroups'])}."
        if facts.showing("subgroup-risks-*"):
            yield "That includes each subgroup's AUROC and calibration."
    else:
        yield ToAdd("No subgroups were analysed. For fairness, run again with --subgroup COLUMN.")
    if not has_noisy_scores(summary):
        yield (
            "Sensitivity, specificity and predictive values have Wilson intervals. Intervals are "
            "at 95%. They reflect the sampling of the test rows, and "
            f"{Confusions.of_run(facts.run).intervals_basis}."
        )


def thresholds(facts: Facts) -> Sentences:
    """Say what the model gives, and where its thresholds come from."""
    yield run_tables.run_mix_sentence(facts.summary)
    if facts.showing("operating-points"):
        yield (
            "We also give thresholds that reach a stated sensitivity, with their specificity and "
            "positive predictive value. The held-out rows both chose and scored those thresholds, "
            "which the intervals allow for."
        )
    yield ToAdd("Say which threshold is meant for practice, and why.")
