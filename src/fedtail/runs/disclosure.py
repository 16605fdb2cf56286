"""All that a run asks of its sites once the schema is agreed, from what its statistics declare."""

from dataclasses import replace

from fedtail.agreement.counts import CLASS_COUNTS
from fedtail.config.schema import Config
from fedtail.evaluation.score import (
    CROSS_SCORING,
    SCORE_HISTOGRAMS,
    SUBGROUP_COUNTS,
    SUBGROUP_HISTOGRAMS,
    NoisyScore,
    Score,
)
from fedtail.evaluation.shuffle import Shuffle
from fedtail.logistic.comparator import comparator_disclosure
from fedtail.methods.method import Method
from fedtail.methods.registry import DEFAULT_WITHOUT_ROUNDS
from fedtail.models.classifier import HEAD_WEIGHT
from fedtail.rounds.items import items_of
from fedtail.rounds.statistics import ROUND_STATISTICS
from fedtail.scoring.subgroup_scores import MOST_SUBGROUP_CLASSES
from fedtail.site_models import MOST_NETWORK_CLASSES, OwnModel, SiteSpread, TrainingDerivatives
from fedtail.sums.federation import Federation
from fedtail.sums.masks import SESSION_KEY
from fedtail.sums.policy import Disclosure
from fedtail.sums.schema import Schema


def needs_class_counts(config: Config, method: Method) -> bool:
    """Return whether every site must allow its class counts."""
    counts_the_tail = method.needing("tail") and list(config.data.tail) == ["few"]
    # Otherwise they are guessed from held-out samples, which those runs' sites do not all have.
    cannot_guess = method.secure or config.data.leaves_sites_out
    return bool(counts_the_tail or method.needing("class counts") or cannot_guess)


def fit_disclosure(config: Config, method: Method, schema: Schema) -> Disclosure:
    """Return what the method asks for in order to fit its model."""
    disclosure = Disclosure()
    if method.sole_learner is None:
        disclosure = Disclosure.of(ROUND_STATISTICS, items_of(method))
    each_fits_alone = not method.trains_in_rounds and method.keeping(HEAD_WEIGHT)
    if not each_fits_alone:
        for name, learner in method.learners.items():
            disclosure |= Disclosure.of(learner.statistics(schema), learner.items(schema, name))
    if needs_class_counts(config, method) and not method.private:
        disclosure |= Disclosure(items={CLASS_COUNTS.name: replace(CLASS_COUNTS, optional=False)})
    return disclosure


def run_disclosure(
    config: Config, method: Method, schema: Schema, is_simulated: bool = False
) -> Disclosure:
    """Return what a run asks for in order to fit its model, and then to score it."""
    disclosure = fit_disclosure(config, method, schema) | session_disclosure(config)
    # A simulation's scores are the experimenter's, so they are exact even in a private run.
    if method.private and not is_simulated:
        return disclosure | Disclosure.of([NoisyScore])
    if wants_comparator(config, method, schema):
        disclosure |= comparator_disclosure(schema)
    disclosure |= _risks_disclosure(method, schema)
    items = [*Score.disclosed(schema), *Shuffle.disclosed(schema)]
    if config.data.leaves_sites_out:
        items.append(replace(SCORE_HISTOGRAMS, optional=False))
    if config.data.subgroups:
        items.append(SUBGROUP_COUNTS)
    if config.data.subgroups and len(schema.target) <= MOST_SUBGROUP_CLASSES:
        items.append(SUBGROUP_HISTOGRAMS)
    if method.using("keeps") or method.using("personalise"):
        items.append(CROSS_SCORING)
    if method.using("serve_clusters") and is_simulated:
        items.append(CROSS_SCORING)
    return disclosure | Disclosure.of([Score, Shuffle], {item.name: item for item in items})


def wants_comparator(config: Config, method: Method, schema: Schema) -> bool:
    """Return whether a run is compared with logistic regression, if its table allows that."""
    is_direct = method.sole_learner is not None and DEFAULT_WITHOUT_ROUNDS in method.learners
    return is_direct and bool(config.data.folds) and schema.inputs.kind == "table"


def _risks_disclosure(method: Method, schema: Schema) -> Disclosure:
    """Return what the sites send to correct a network's risks, and to have models of their own."""
    own_models = Disclosure.of([SiteSpread, OwnModel] if method.gives_site_models else [])
    if not method.trains_in_rounds:
        return own_models
    is_not_shared = method.keeping(HEAD_WEIGHT) or method.using("serve_clusters")
    if is_not_shared or len(schema.target) > MOST_NETWORK_CLASSES:
        return Disclosure()
    return Disclosure.of([TrainingDerivatives]) | own_models


def session_disclosure(config: Config) -> Disclosure:
    """Return what sites send so that their masks cancel, in a secure run."""
    return Disclosure(items={SESSION_KEY.name: SESSION_KEY} if config.privacy.secure else {})


def sent_to(federation: Federation) -> dict[str, str]:
    """Return the items that the sites have sent so far, with their meanings."""
    meanings = federation.disclosure.meanings | {SESSION_KEY.name: SESSION_KEY.meaning}
    return {name: meaning for name, meaning in meanings.items() if name in federation.journal.items}
