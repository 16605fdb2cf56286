"""`fedtail.load`: opening a saved model, at the class mix and with the promises asked for."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedtail.analysis.run_facts import knows_clients
from fedtail.data.dataset import Array
from fedtail.errors import FedtailError, FedtailWarning, listing, unknown
from fedtail.events import Notice
from fedtail.models.classifier import Tensors
from fedtail.scoring.class_mix import CLIENT, given_mix
from fedtail.scoring.decisions import usual_decision
from fedtail.scoring.promises import HeldOutScores
from fedtail.serving.held_out_recalls import recall_notices
from fedtail.serving.local_rules import local_rule, meaning_of
from fedtail.serving.operating_aims import Aim, ByClass, aims_of
from fedtail.serving.output_rule import OutputRule
from fedtail.serving.predictor import WARNING, Predictor
from fedtail.serving.promised_decisions import with_promises
from fedtail.serving.served_model import rebuild
from fedtail.store import model_file, trust
from fedtail.store.evidence_file import held_out_scores, read_evidence
from fedtail.store.model_file import ModelMetadata, OwnOffsets
from fedtail.store.run_folder import MODEL, SUMMARY
from fedtail.store.site_offsets import read_offsets
from fedtail.store.summary import read_summary


def load(
    model: str | os.PathLike[str],
    *,
    client: str | None = None,
    class_mix: str | Mapping[str, float] | None = None,
    network: Any = None,
    trust_code: bool = False,
    calibrated: bool = False,
    threshold: ByClass | None = None,
    sensitivity: ByClass | None = None,
    specificity: ByClass | None = None,
    coverage: float | None = None,
) -> Predictor:
    """Open a run's result or folder, or its `model.safetensors` alone.

    `client` gives that site's own model. Under `direct` and `fedtail` it is the shared one with the
    site's offsets, which a simulation keeps in the run's folder. A personalised method such as
    `fedper` has other weights for each client.

    `predict_proba` gives risks at the training prevalence. `predict` is the method's own decision,
    which for `direct` and `fedtail` treats all classes as equally important. A trained network's
    risks are corrected for overfitting and its decision is not, also under a `class_mix`.

    `class_mix` moves both to other class shares: "balanced", "training", "client:NAME" for that
    client's shares, or a share for each class. `notices` then gives each class's recall.

    `calibrated` corrects the risks by how they did on held-out samples. The decision stays.

    One of three keywords sets a class's operating point. `threshold={"ill": 0.05}` predicts that
    class exactly when its stated risk is 5% or more, and needs no held-out scores.
    `sensitivity={"ill": 0.9}` chooses the threshold that finds this share of its cases, and
    `specificity={"ill": 0.95}` the one that leaves this share of the other samples unflagged.
    `coverage=0.9` gives `predict_candidates` sets that hold the true class at this rate, for every
    class. `promises` says what to expect of them. With several labels a sample, each label can
    have an operating point of its own, and there is no `coverage`.

    A model whose network or head is your own code loads where you trained it, and elsewhere only
    with `trust_code`. `network` gives again a network that was passed from Python, or a folder with
    the pretrained backbone or the text encoder.
    """
    if not isinstance(model, str | os.PathLike):
        raise FedtailError(
            f"load takes a run's result, folder or model file, and got a {type(model).__name__}."
        )
    path = Path(model).expanduser()
    metadata, tensors = model_file.load(path)
    if not trust_code:
        trust.check(metadata, own_network=network is not None)
    if client is not None and client not in metadata.clients:
        error = unknown("client", client, metadata.clients)
        raise FedtailError(f"{error} For a site that took no part, use fedtail adapt.")
    state = _state_for(client, metadata, tensors)
    lacking: list[str] = []
    if client is not None and not model_file.split_personal(tensors)[1]:
        metadata, lacking = _with_own_offsets(client, metadata, path)
    elif client is not None:
        # The correction was fitted for the global model, and not for a personal one.
        metadata = metadata.model_copy(update={"risk_correction": None})
    aims = aims_of(metadata.target, threshold, sensitivity, specificity)
    if metadata.adaptation is not None:
        aims = aims or [Aim(*stored) for stored in metadata.adaptation.aims]
        if calibrated:
            raise FedtailError("This model is calibrated by its adapting. Leave out --calibrated.")
    needs_scores = calibrated or any(aim.rate for aim in aims) or coverage is not None
    held_out = None
    # An export quotes a threshold's rates, so a threshold alone takes no scores from the folder.
    if needs_scores or class_mix is not None or (aims and metadata.held_out is not None):
        held_out = _held_out(metadata, path, client, needs_scores)

    rule = local_rule(_plain_rule(client, metadata, held_out), metadata)
    if class_mix == "training" and metadata.is_for_one_site:
        rule = replace(rule, class_mix=rule.prevalence)
    elif class_mix is not None:
        rule = replace(rule, class_mix=_wanted_mix(class_mix, metadata, path))
    if held_out is not None and calibrated:
        if held_out.calibration is None:
            raise FedtailError("Personal models cannot be calibrated, as their scores are pooled.")
        rule = replace(rule, calibration=held_out.calibration)
    rule, promises = with_promises(rule, held_out, aims, coverage)

    notices = [*lacking, *meaning_of(rule, metadata)]
    if class_mix is not None or aims:
        notices += recall_notices(rule, held_out, path)
    served = rebuild(metadata, state, rule, network)
    for text in notices:
        if text.startswith(WARNING):
            warnings.warn(text.removeprefix(WARNING), FedtailWarning, stacklevel=2)
    folder = path if path.is_dir() else path.parent
    return Predictor(served, folder, promises, list(map(Notice, notices)))


def _with_own_offsets(
    client: str, metadata: ModelMetadata, path: Path
) -> tuple[ModelMetadata, list[str]]:
    """Return the metadata of a site's own model, or else the shared one's with a warning."""
    if metadata.adaptation is not None:
        raise FedtailError("This model is adapted to one site already. Leave out --client.")
    if metadata.own_offsets is not None:
        if client != metadata.own_offsets.site:
            raise FedtailError(
                f"This is the own model of {metadata.own_offsets.site}. That of {client} is only "
                "at that site."
            )
        return metadata, []
    folder = path.parent if path.name == MODEL else path
    change = read_offsets(folder, client)
    if change is None:
        return metadata, [
            f"{WARNING}{client} has no model of its own here, so this is the shared one. Under "
            "direct and fedtail, it is in a simulation's run folder, or at that real site. fedtail "
            "adapt makes one from any model."
        ]
    offsets = OwnOffsets(site=client, change=change)
    return metadata.model_copy(update={"own_offsets": offsets}), []


def _plain_rule(
    client: str | None, metadata: ModelMetadata, held_out: HeldOutScores | None
) -> OutputRule:
    """Return the rule that gives a model's risks and its own decision."""
    assumed, prevalence = _assumed_mix(client, metadata), _prevalence(client, metadata)
    threshold_mix = prevalence if held_out is None or held_out.are_risks else assumed
    decision = usual_decision(metadata.target)
    return OutputRule(metadata.target, assumed, prevalence, threshold_mix, decision)


def _held_out(
    metadata: ModelMetadata, path: Path, client: str | None, needed: bool
) -> HeldOutScores | None:
    """Return the scores on held-out samples, if they are those of the model that is opened."""
    held_out = _stored_scores(metadata, path, needed)
    if held_out is None or metadata.global_mix is None:
        return held_out
    are_the_clients = held_out.scored_by == "personal models"
    if are_the_clients == (client is not None):
        return held_out
    if not needed:
        return None
    if are_the_clients:
        raise FedtailError(
            "The held-out scores are those of the clusters' models, so add --client."
        )
    raise FedtailError("The held-out scores are the global model's, so leave out --client.")


def _stored_scores(metadata: ModelMetadata, path: Path, needed: bool) -> HeldOutScores | None:
    """Return the run's scores on held-out samples. Where the file has none, the folder may."""
    if metadata.held_out is not None:
        return metadata.held_out
    if (path / SUMMARY).is_file():
        summary = read_summary(path)
        evidence = read_evidence(path, summary)
        if evidence is not None:
            return held_out_scores(evidence, summary)
    if not needed:
        return None
    raise FedtailError(
        "This model has no held-out scores to choose thresholds or calibrate risks by. If you gave "
        "the model file alone, give its run's folder, which may have them. A deployment needs "
        "“score histograms” under allow in each site's file, and a private one has none. "
        "--threshold, which takes a risk, needs no scores."
    )


def _state_for(client: str | None, metadata: ModelMetadata, tensors: Tensors) -> Tensors:
    """Return the shared weights, with the client's personal ones if the model has any."""
    state, personal = model_file.split_personal(tensors)
    if not personal or (client is None and metadata.global_mix is not None):
        return state
    if client is None:
        raise FedtailError(
            f"This run has a model for each client. Choose one: {listing(metadata.clients)}."
        )
    position = metadata.clients.index(client)
    return state | {name: stack[position] for name, stack in personal.items()}


def _assumed_mix(client: str | None, metadata: ModelMetadata) -> Array:
    """Return the class shares that the global model, or a client's own, was trained to."""
    if client is None and metadata.global_mix is not None:
        return np.array(metadata.global_mix)
    if client is not None and len(metadata.class_mix) > 1:
        return np.array(metadata.class_mix[metadata.clients.index(client)])
    return np.array(metadata.class_mix[0])


def _prevalence(client: str | None, metadata: ModelMetadata) -> Array:
    """Return the class shares of the samples that trained the global model, or a client's own."""
    if client is not None and metadata.client_mixes:
        return np.array(metadata.client_mixes[metadata.clients.index(client)])
    # Without those, personal models that assume different mixes each assume their client's.
    if client is not None and len(set(metadata.class_mix)) > 1:
        return _assumed_mix(client, metadata)
    return np.array(metadata.training_mix)


def _wanted_mix(mix: str | Mapping[str, float], metadata: ModelMetadata, model: Path) -> Array:
    """Return the class shares that `load`'s `class_mix` stands for."""
    if mix == "balanced":
        return metadata.target.balanced_mix
    if mix == "training":
        return np.array(metadata.training_mix)
    if not (isinstance(mix, str) and mix.startswith(CLIENT)):
        return given_mix(mix, metadata.target)
    # A model file gets passed around, so it does not hold each client's class counts.
    if not model.is_dir():
        raise FedtailError("Clients' class mixes are in the run folder. Give that, or the shares.")
    partition = read_summary(model)["partition"]
    if not knows_clients(partition):
        raise FedtailError("This run's privacy hides each client's class mix. Give the shares.")
    counts = partition.get("tallies", partition["counts"])
    client = mix.removeprefix(CLIENT)
    if client not in counts:
        raise unknown("client", client, counts)
    return metadata.target.shares(counts[client])
