"""What `--secure` and `--epsilon` rule out, and what a server knows under them before round one."""

import math
from collections.abc import Sequence

import numpy as np

from fedtail.config.declared import Schema
from fedtail.config.layers import flag
from fedtail.config.schema import Config, Data
from fedtail.data import declaring
from fedtail.data.dataset import Array, Form
from fedtail.data.preprocessing import Preprocessing
from fedtail.errors import FedtailError
from fedtail.federation.job import Job
from fedtail.federation.messages import CLASS_COUNTS, Headcount, Request
from fedtail.federation.protected.releases import budget_of
from fedtail.federation.totals import Clients
from fedtail.methods.protected.bounded import COUNT_SHARE, Bounded
from fedtail.models.frozen import feature_columns
from fedtail.models.joined_features import Encoders
from fedtail.models.network import Network
from fedtail.models.pretrained import build_encoder
from fedtail.privacy.fixed_point import Slot
from fedtail.privacy.statement import PrivacyRecord, privacy_record

_OTHER_SITES = "totals over different sites give a site away by subtraction"
_NOT_SECURE = {
    "exclude.clients": _OTHER_SITES,
    "exclude.dropped_in": _OTHER_SITES,
    "data.test_clients": "the scores would be those sites' own",
    "scoring.audit_every": "the audit needs each client's own model",
}
_MORE_RELEASES = "each further fit or scoring would add to ε"
_NOT_PRIVATE = {
    "data.folds": _MORE_RELEASES,
    "data.validation": "nothing is tuned, so those samples would go unused",
    "data.validation_per_class": "nothing is tuned, so those samples would go unused",
    "data.text": "a schema declares no free text",
    "data.label_separator": "it needs one class a sample",
    "data.subgroups": _MORE_RELEASES,
    "data.test_clients": "every site is in every release",
    "exclude.clients": "every site is in every release",
    "exclude.dropped_in": "every site is in every release",
}
#: A private model's second moments are a matrix of this side at most.
_MOST_PRIVATE_INPUTS = 4096


def check_privacy(config: Config) -> None:
    """Refuse the options that the run's privacy does not cover."""
    privacy, given = config.privacy, config.flat()
    if privacy.epsilon is not None:
        for key, reason in _NOT_PRIVATE.items():
            if given[key]:
                raise FedtailError(f"--epsilon cannot go with {flag(key)}: {reason}.")
    if not privacy.secure:
        return
    for key, reason in _NOT_SECURE.items():
        if given[key]:
            raise FedtailError(f"--secure cannot go with {flag(key)}: {reason}.")
    if config.training.participation < 1:
        raise FedtailError(f"--secure cannot go with --participation below 1: {_OTHER_SITES}.")


def form_in_training(form: Form, network: Network, options: Data | None = None) -> Form:
    """Return the form of the samples after any frozen backbone, and the encoders in `options`."""
    if form.needs_encoding:
        assert options is not None
        return Encoders.of(options, network).form_in_training(form)
    if network.pretrained is None or not network.frozen:
        return form
    _, width = build_encoder(network.pretrained, weights=False)
    return Form(
        "table",
        (width,),
        feature_columns(width),
        form.white,
        pixels=False,
        multi_label=form.multi_label,
    )


def declared_scaling(schema: Schema, network: Network) -> Preprocessing:
    """Return a private run's preprocessing, which no sample has shaped."""
    form = form_in_training(declaring.form_of(schema), network)
    if form.kind != "table":
        raise FedtailError(
            "--epsilon works on tables, and on images under a frozen backbone, such as --model "
            "facebook/dinov2-small."
        )
    scaling = declaring.scaling_of(schema, form)
    if scaling.shape[0] > _MOST_PRIVATE_INPUTS:
        raise FedtailError(
            f"--epsilon takes up to {_MOST_PRIVATE_INPUTS:,} inputs, and the schema gives "
            f"{scaling.shape[0]:,}. Leave out some columns or categories."
        )
    return scaling


def headcount_slots(classes: int, _: Request) -> list[Slot]:
    """Return the slots of a private run's one total before training."""
    return [Slot(CLASS_COUNTS, "training", (classes,))]


def noisy_counts(clients: Clients, names: Sequence[str]) -> Array:
    """Return the released number of each class's training units, as whole numbers from 1."""
    total = clients.total(Headcount(), names, everyone=True)
    counts: Array = total.sums[CLASS_COUNTS]["training"].numpy().round().clip(1).astype(np.int64)
    return counts


def record_for(config: Config, job: Job, simulated: bool) -> PrivacyRecord | None:
    """Return what a run's summary says of its privacy, if it has any."""
    method, sites = job.method, len(job.order)
    if not (method.secure or method.private):
        return None
    budget = budget_of(config.privacy, sites) if method.private else None
    record = privacy_record(config, budget, sites, list(method.using("report")), simulated)
    for part in method.parts.values():
        if isinstance(part, Bounded):
            shares = {"count": COUNT_SHARE, "sum": part.class_sum_share(), "hits": 1.0}
            record["noise"] = {key: job.task.noise / math.sqrt(s) for key, s in shares.items()}
            record["features"] = math.prod(job.task.form.shape)
    return record
