"""The end of a run: the model that it saves, and the scores in its summary."""

from collections.abc import Iterable
from pathlib import Path
from typing import cast

import numpy as np

from fedtail import files, migrate
from fedtail.data.dataset import Array
from fedtail.errors import FedtailError
from fedtail.methods import registry
from fedtail.methods.method import Method
from fedtail.models.architecture import Architecture
from fedtail.models.joined_features import Encoders
from fedtail.rounds.learner import Rounds
from fedtail.runs.class_names import described_only, warnings_of_names
from fedtail.runs.cross_validation import OutOfFold
from fedtail.runs.disclosure import sent_to
from fedtail.runs.own_models import with_losses_of_folds
from fedtail.runs.scoreboard import Scoreboard
from fedtail.runs.setup import Setup
from fedtail.scoring.across_sites import across_sites
from fedtail.scoring.evidence import ScoreEvidence, measures_by_group, ranking_scores
from fedtail.scoring.intervals import wilson
from fedtail.scoring.promises import HeldOutScores
from fedtail.scoring.risks import reliability
from fedtail.scoring.scores import settled
from fedtail.scoring.subgroup_counts import shared_subgroups
from fedtail.scoring.subgroup_scores import subgroup_scores
from fedtail.scoring.within_sites import warnings_of_sites, within_sites
from fedtail.store import model_file, run_folder, trust
from fedtail.store.evidence_file import held_out_scores, read_evidence
from fedtail.store.summary import FinalScores, Summary
from fedtail.sums.learner import Model
from fedtail.sums.statistic import Tensors

#: A smaller gap between a model's confidence and its accuracy draws no warning.
_OVERCONFIDENCE = 0.1


def conclude(
    folder: Path, summary: Summary, scoreboard: Scoreboard, model: Model, folds: OutOfFold | None
) -> None:
    """Write the model, and fill in the summary of the finished run."""
    setup, progress, journal = scoreboard.setup, scoreboard.progress, scoreboard.federation.journal
    census = setup.census
    if setup.has_global_model:
        prevalence, assumed = setup.training_mix().tolist(), model.class_mixes[0].tolist()
        summary["class_mix"] = dict(zip(census.classes, prevalence, strict=True))
        summary["decision_mix"] = dict(zip(census.classes, assumed, strict=True))
    if model.risk_correction is not None:
        offsets = dict(zip(census.classes, model.risk_correction.offsets, strict=True))
        summary["risk_correction"] = {"slope": model.risk_correction.slope, "offsets": offsets}
    summary["input_kind"] = setup.schema.form.kind
    summary["sent"] = {**setup.agreement.sent, **sent_to(scoreboard.federation)}
    if folds is not None:
        summary["folds"] = folds.scores()
        for fold in folds.folds:
            progress.partial_totals += fold.summary["partial_totals"]
            summary["sent"] |= fold.summary["sent"]
        if setup.config.data.leaves_sites_out:
            summary["sites"] = folds.sites()
            summary["across_sites"] = across_sites(summary["sites"], census.classes)

    evidence = read_evidence(folder, summary)
    tested = progress.window["test"]
    ranking = ranking_scores(
        evidence, tested[-1]["per_class"], census.groups, census.multi_label, folds is not None
    )
    final = cast(FinalScores, {**tested[-1], **ranking, "own_mix": None, "corrected": None})
    if census.multi_label:
        final["by_group"] = measures_by_group(ranking["per_class"], census.groups)
    summary["final"] = final
    summary["confusion"] = progress.confusion
    if model.clusters is not None:
        summary["clusters"] = sorted(sorted(members) for members in model.clusters.sites)
    if evidence is not None and evidence.site_pairs is not None:
        scores, out_of_fold = final["per_class"], folds is not None
        within = within_sites(evidence.site_pairs, scores, census.multi_label, out_of_fold)
        summary["within_sites"] = within
        # A fold has too few cases to judge by, and the whole run judges them all.
        if setup.config.data.fold is None:
            for text in warnings_of_sites(within, scores, census.multi_label):
                scoreboard.warn(text)

    held_out = None
    # An excluded client's test samples are among the evidence, and must leave no trace in the file.
    # Nor may a private model hold exact scores.
    if evidence is not None and not (setup.config.exclude.clients or setup.method.private):
        held_out = held_out_scores(evidence, summary)
    if evidence is not None and setup.has_global_model:
        _warn_if_overconfident(evidence, scoreboard)
    if census.known == "sizes" and model.risk_correction is None:
        _warn_if_mix_is_guessed(scoreboard, model)
    for text in warnings_of_names(setup.config, setup.method, model):
        scoreboard.warn(text)
    save_model(folder, setup, model, held_out)

    summary["settled"] = settled(tested)
    summary["best"] = progress.best
    if "validation" in progress.window:
        validated = progress.window["validation"]
        summary["validation"] = {"final": validated[-1], "settled": settled(validated)}
    if progress.subgroups and setup.config.data.fold is not None:
        exact = {"format": migrate.FORMAT, "subgroups": progress.subgroups}
        files.write_json(folder / run_folder.SUBGROUP_COUNTS, exact)
    elif progress.subgroups:
        summary["subgroups"] = shared = shared_subgroups(progress.subgroups, evidence)
        if evidence is not None and evidence.by_subgroup:
            summary["subgroup_scores"] = subgroup_scores(
                evidence, setup.schema.subgroups, shared, census.classes, folds is not None
            )
    if progress.site_models is not None:
        summary["site_models"] = progress.site_models
        if folds is not None:
            summary["site_models"] = with_losses_of_folds(progress.site_models, folds.folds)
    if progress.counts_by_round:
        summary["counts_by_round"] = progress.counts_by_round
    summary["warnings"] = progress.warnings
    summary["partial_totals"] = progress.partial_totals
    summary["bytes"] = {"up": journal.bytes_up, "down": journal.bytes_down}
    summary["exchanges"] = journal.exchanges
    summary["samples_trained"] = scoreboard.samples_trained
    summary["seconds"] = scoreboard.seconds()
    summary["status"] = run_folder.FINISHED


def save_model(folder: Path, setup: Setup, model: Model, held_out: HeldOutScores | None) -> None:
    """Write the model with all that is needed to use it."""
    config, method, schema = setup.config, setup.method, model.schema
    personal, mixes, client_mixes = _sites_own(setup, model)
    global_mix = model.class_mixes[0].tolist() if setup.has_global_model and personal else None
    architecture = Architecture.of(setup.learner.network(schema))
    head_from = _users_part(method, method.choosing_head())
    model_from = _users_part(method, method.using("whole_model"))
    if model_from in method.learners:
        model_from = None
        _check_described(architecture)
    companion_from = _users_part(method, method.using("companion"))
    needs_network = architecture.backbone is None and model_from is None
    joined = None
    if schema.form.needs_encoding:
        joined = model_file.Joined(
            texts=schema.form.texts,
            image=schema.form.image,
            image_column=schema.form.image_column,
            encoders=Encoders.of(config.data, setup.network),
        )
    metadata = model_file.ModelMetadata(
        classes=tuple(schema.target.classes),
        multi_label=schema.target.multi_label,
        clients=tuple(schema.order),
        preprocessing=schema.preprocessing,
        architecture=architecture,
        model=config.model if needs_network else None,
        method=config.method,
        parts=method.options,
        class_mix=mixes.tolist(),
        global_mix=global_mix,
        training_mix=setup.training_mix().tolist(),
        client_mixes=client_mixes.tolist(),
        group_shares=config.scoring.group_shares,
        head_from=head_from,
        model_from=model_from,
        input_form=schema.inputs if model_from or companion_from else None,
        companion_from=companion_from,
        pretrained=setup.network.pretrained,
        images=schema.form if setup.network.frozen and joined is None else None,
        joined=joined,
        feature_precision=setup.agreement.feature_precision,
        all_dicom_settings=True,
        reading=model_file.reading_of(config.data),
        group_column=setup.agreement.group_column,
        held_out=held_out,
        risk_correction=model.risk_correction,
        described_only=described_only(model),
    )
    model_file.save(folder / run_folder.MODEL, metadata, model.tensors, personal)
    trust.remember(metadata)


def _sites_own(setup: Setup, model: Model) -> tuple[Tensors, Array, Array]:
    """Return the sites' own tensors, the class mixes that their logits assume, and prevalences.

    Where sites have no models of their own, the only class mix is the shared model's.
    """
    clusters, order = model.clusters, model.schema.order
    if clusters is not None and clusters.stacks:
        assert isinstance(setup.learner, Rounds)
        shared = model.class_mixes[0]
        by_cluster = np.array([setup.learner.cluster_mixes(s, shared) for s in clusters.sites])
        cluster_of = clusters.cluster_of
        by_site = by_cluster[[cluster_of[site] for site in order]]
        return clusters.of_sites(order), by_site[:, 0], by_site[:, 1]
    if not model.personal:
        return {}, model.class_mixes, np.empty(0)
    prevalences = setup.client_mixes()
    return model.personal, prevalences if setup.has_global_model else model.class_mixes, prevalences


def _check_described(architecture: Architecture) -> None:
    """Refuse a learner's model that could not be opened again, since only its file rebuilds it."""
    if architecture.backbone is None or architecture.head is None:
        raise FedtailError(
            "A learner's network() must be made of the modules that models/architecture.py lists."
        )


def _users_part(method: Method, names: Iterable[str]) -> str | None:
    """Return the one of these parts that is not built in, if there is one."""
    return next((name for name in names if name in method.outside_parts), None)


def _warn_if_mix_is_guessed(scoreboard: Scoreboard, model: Model) -> None:
    """Warn where the stated class mix would depend on class counts that secure sums hide."""
    sizes, weights = model.schema.sizes, scoreboard.progress.weights
    per_sample = [weights.get(name, 0.0) / size for name, size in sizes.items()]
    if np.ptp(model.class_mix) and not np.allclose(per_sample, per_sample[0], atol=0):
        scoreboard.warn(
            "Sites are not weighed by their sizes, and their class counts are hidden, so the "
            "risks are approximate. To correct them, use --calibrated."
        )


def _warn_if_overconfident(evidence: ScoreEvidence, scoreboard: Scoreboard) -> None:
    """Warn of a model whose risks above a half are far higher than how often they come true."""
    risks = [evidence.risks.of_class(label) for label in range(evidence.risks.classes)]
    samples, stated, right = reliability(risks, np.array([0.5]))[:, 1]
    if not samples or stated / samples - wilson(right, samples)[1] < _OVERCONFIDENCE:
        return
    text = (
        f"On the test samples the model is {stated / samples:.0%} sure of its confident answers on "
        f"average, and right in {right / samples:.0%}, so its risks are too extreme."
    )
    if scoreboard.setup.method.trains_in_rounds:
        text += (
            " It has probably learned its training samples by heart. Try --method "
            f"{registry.DEFAULT_WITHOUT_ROUNDS}, or fewer --rounds."
        )
    scoreboard.warn(text)
