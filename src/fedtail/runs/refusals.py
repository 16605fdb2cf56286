"""The options, methods and data that cannot go together, each refused with its reason."""

from fedtail.config.schema import Config
from fedtail.data.dataset import Form
from fedtail.data.preprocessing import Preprocessing
from fedtail.data.split.assignment import IF_EMPTY
from fedtail.data.split.census import Census
from fedtail.errors import CannotMaskError, FedtailError, listing
from fedtail.methods.method import Method
from fedtail.methods.presentation import multi_label_parts
from fedtail.models.classifier import HEAD_WEIGHT
from fedtail.rounds.job import Job
from fedtail.sums.policy import Disclosure
from fedtail.sums.statistic import Level


def check_protected(config: Config, disclosure: Disclosure) -> None:
    """Refuse an item that the run's masks or its noise cannot protect."""
    needed = [item for item in disclosure.items.values() if not item.optional]
    for item in needed:
        if config.privacy.secure and item.level is Level.BY_SITE:
            raise CannotMaskError(
                f"--secure shows the server only totals, and “{item.name}” is each site's own."
            )
        if config.privacy.epsilon is not None and item.budget_share is None:
            raise FedtailError(f"--epsilon cannot go with “{item.name}”, since nothing bounds it.")


def check_server_samples(config: Config, method: Method) -> None:
    """Refuse a method that trains at the server, if the options give the server no samples."""
    needy = method.needing("server samples")
    if needy and not (config.data.server_source or config.data.server_per_class):
        raise FedtailError(
            f"{needy[0]} trains on labelled samples that the server holds. Give them as "
            "--server-data. A benchmark can take them from its training set instead, with "
            "--set data.server_per_class=100."
        )


def check_census(config: Config, census: Census) -> None:
    """Refuse a split that lacks a side which the run needs."""
    if not census.tallies.any():
        raise FedtailError("No client has any training samples.")
    if census.multi_label and not census.target.others(census.tally).any():
        raise FedtailError(f"No training sample is known to lack any label. {IF_EMPTY}")
    if config.data.fold and not census.test:
        raise FedtailError(f"Fold {config.data.fold} has no samples. Lower --folds.")
    if config.data.folds and config.scoring.audit_every:
        raise FedtailError("The audit needs a test set, so it cannot go with --folds.")
    if not (census.test or config.data.folds):
        raise FedtailError(
            "No sample is left for testing. Each class needs two samples or more, from different "
            "patients."
        )
    if config.data.validation and not census.validation:
        raise FedtailError("No sample fell into the validation split. Raise --validation.")


def check_needs(
    config: Config, method: Method, census: Census, form: Form, preprocessing: Preprocessing
) -> None:
    """Refuse a method or an option that this data does not suit."""
    if census.multi_label:
        check_multi_label(config, method)
    if config.training.augment != "none" and form.kind != "image":
        raise FedtailError(
            f"training.augment works on images, and this data holds {form.kind}s. "
            "Add --set training.augment=none."
        )
    needy = method.needing("pixels")
    needy += [name for name, part in method.parts.items() if part is method.taught]
    if needy and preprocessing.kind != "image":
        seen = "a frozen backbone's features" if form.kind == "image" else f"{form.kind}s"
        raise FedtailError(f"{needy[0]} needs the pixels of images, and training sees {seen}.")
    needy = method.needing("validation rows")
    if needy and not census.validation:
        raise FedtailError(f"{needy[0]} asks about validation samples. Add --validation 0.2.")
    if config.scoring.audit_every is not None and not method.trains_in_rounds:
        raise FedtailError(f"The audit judges rounds of training, and {method.text} has none.")


def check_multi_label(config: Config, method: Method) -> None:
    """Refuse what needs each sample to have exactly one class."""
    needy = method.single_label_parts
    if method.private:
        needy = ["--epsilon"]
    if config.scoring.audit_every is not None:
        needy.append("The audit")
    if needy:
        raise FedtailError(
            f"{needy[0]} needs one class a sample, and this data has several labels. These parts "
            f"take several: {listing(multi_label_parts(), 30)}."
        )


def check_job(config: Config, job: Job) -> None:
    """Refuse what the job's model does not allow."""
    method = job.method
    if config.scoring.audit_every is not None and not job.has_global_model:
        keeper = min(method.using("keeps"))
        raise FedtailError(f"The audit scores a global model, and {keeper} has none.")
    if config.data.leaves_sites_out and not job.has_global_model:
        raise FedtailError(
            f"--folds sites scores a global model at a site that took no part, and {method.text} "
            "has none. Give a number, such as --folds 5."
        )
    if config.scoring.audit_every is not None and method.using("train_clusters"):
        trainer = min(method.using("train_clusters"))
        raise FedtailError(f"The audit scores one average, and {trainer} has one for each cluster.")
    readers = list(method.using("report")) if method.secure else method.needing("head gradient")
    if readers and HEAD_WEIGHT not in job.task.shapes:
        raise FedtailError(
            f"{readers[0]} compares how clients move the head's weight, and this head has no "
            "`weight` that trains, so every client would score 0."
        )
