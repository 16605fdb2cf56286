"""`summary.json`: the record of a run, which Python also gets as `result.summary`.

Some keys exist only in some kinds of run, and results are null until the run finishes. Scores are
fractions, and null where they cannot be measured. `final`, `settled` and `best` each have:

- `balanced` (the mean recall over classes) and `accuracy`.
- `many`, `medium` and `few`: the mean recall of the common, middle and rare classes.
- `per_class`: each class's `support`, `recall`, `precision` and `specificity`.

`final` also has:

- `auroc`, `auprc` and `brier`, as means and under `per_class`. There each class also has
  `observed_over_expected`, the calibration `slope` and `intercept`, and 95% `intervals`.
- `corrected`: the recalls at a balanced class mix, in a simulation.
- `by_group`: with several labels, the means over the common, middle and rare ones.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NotRequired

from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from fedtail import files, migrate
from fedtail.agreement.patients import Patients
from fedtail.config.schema import Kind
from fedtail.data.split.census import PartitionDescription
from fedtail.errors import FedtailError
from fedtail.privacy.statement import PrivacyRecord
from fedtail.scoring.across_sites import PooledScores, SiteScores
from fedtail.scoring.coefficients import Regression
from fedtail.scoring.confusion import StoredConfusion
from fedtail.scoring.paired import Differences
from fedtail.scoring.sample_size import SampleSize
from fedtail.scoring.scores import (
    ByClass,
    GroupMeans,
    PersonalisedScores,
    RunScores,
)
from fedtail.scoring.subgroup_counts import SharedSubgroups
from fedtail.scoring.subgroup_scores import SubgroupScores
from fedtail.scoring.within_sites import WithinSites
from fedtail.store.run_folder import REPORT, SUMMARY, read_record
from fedtail.sums.journal import PartialTotal

Status = Literal["running", "interrupted", "finished", "diverged", "failed"]


class FinalScores(RunScores):
    """The saved model's scores on test data, or with folds those of every sample out of fold."""

    #: As in `RankingScores`. None where the sites did not allow score histograms.
    auc: ByClass | None
    auroc: float | None
    auprc: float | None
    brier: float | None
    #: With several labels: the means of `auroc`, `auprc`, `sensitivity` and `specificity`.
    by_group: NotRequired[dict[str, GroupMeans]]
    #: Recalls after retargeting every model to balanced classes. Only a simulation has them.
    corrected: ByClass | None
    #: When each client retargets the model to its own class mix. Only a simulation has them.
    own_mix: PersonalisedScores | None


class BestScores(RunScores):
    """The scores of the round with the highest balanced accuracy."""

    round: int
    chosen_on: str


class ValidationScores(TypedDict):
    final: RunScores
    settled: RunScores


class ConfusionCounts(TypedDict):
    """As in `scoring/confusion.py`. With personal models, `all` is the mean over those models."""

    all: StoredConfusion
    clients: dict[str, StoredConfusion]


class Traffic(TypedDict):
    up: int
    down: int


class DataDescription(TypedDict):
    fingerprint: str
    split: str
    description: list[str]
    notices: list[str]
    #: The column whose rows were kept together, named or found.
    group_column: str | None
    #: Whether the run began by finding patients and copies, and leaving out text that few have.
    protects_patients: bool
    #: Whether it began with each column's plain mean and deviation, whatever its outliers.
    scaled_with_outliers: bool


class RoundCounts(TypedDict):
    """What one round's scoring counted on one split."""

    #: The fields of `OutcomeCounts`, in order.
    outcomes: list[list[float]]
    #: With personal models, each one's hits by class.
    hits_by_model: dict[str, list[float]]


class FoldScores(TypedDict):
    """One fold of a cross-validation. The rest is in its own run folder."""

    final: FinalScores
    settled: RunScores
    bytes: Traffic
    seconds: float


class Comparator(TypedDict, total=False):
    """How `direct` compares with logistic regression on the same folds. It has one of these."""

    #: In the run of one fold: the `paired_sums` of the two models.
    sums: list[list[float]]
    #: In the whole run: `direct` is the first model, and the regression the second.
    differences: Differences
    #: A sentence that says why there is no comparison.
    skipped: str


class OwnModelLosses(TypedDict):
    """The mean log loss on the test rows of the sites that trained, or out of fold."""

    rows: int
    shared: float
    #: With each row scored by its site's own model.
    own: float
    #: That of the paired difference, with patients kept whole.
    standard_error: float
    #: At most how much of the gain is due to test rows that were drawn class by class.
    optimism: float


class SiteModels(TypedDict):
    """What totals say of the sites' own models. The offsets themselves stay at the sites."""

    #: By class: τ², the variance of its offsets between sites.
    variances: dict[str, float]
    #: None if those sites have no test rows.
    log_loss: OwnModelLosses | None


class RiskCorrection(TypedDict):
    """With z the log-odds at the training prevalence c, risks are slope·(z − c) + c + offsets."""

    slope: float
    #: By class.
    offsets: dict[str, float]


@with_config(ConfigDict(extra="allow"))
class Summary(TypedDict):
    """A run's record. The fields that may be None are filled when it finishes."""

    #: The version of this format.
    format: int
    #: The state of the run.
    status: Status
    #: Why it diverged or failed.
    error: str | None
    #: The method as the user typed it.
    method: str
    #: The parts that the method stands for.
    parts: list[str]
    #: The slot that each part fills.
    slots: dict[str, str]
    #: Whether there is no shared model, so that scores are means over the sites' own models.
    personal: bool
    #: Whether the sites' own models are saved, alone or beside a shared one.
    personal_models: bool
    #: The sites of each cluster, if the method gives each cluster a model.
    clusters: NotRequired[list[list[str]]]
    #: False for a model that was fitted with no training, whose folder has one round.
    trains_in_rounds: bool
    #: The seed.
    seed: int
    #: The names of the classes.
    classes: list[str]
    #: True if a sample may have any number of the classes.
    multi_label: NotRequired[bool]
    #: What a sample is: a table's row, an image or a signal.
    input_kind: NotRequired[Kind]
    #: The round from which the run was resumed, if it was.
    resumed_from: int | None
    #: The bytes of tensors sent `up` and `down` in fitting and scoring, without set-up, framing or
    #: personal models. A large argument counts once for each site.
    bytes: Traffic | None
    #: How many samples passed through training, over all rounds and epochs.
    samples_trained: int | None
    #: The time taken, by stage.
    seconds: dict[str, float] | None
    #: The class mix of the probabilities in `predictions.csv`. None for personal models.
    class_mix: dict[str, float] | None
    #: Whether that mix is the training prevalence, so that the probabilities are risks.
    states_risks: bool
    #: The class mix that the decision aims at. None for personal models, and if not `states_risks`.
    decision_mix: dict[str, float] | None
    #: For a trained network: how its risks were corrected. Its decisions do not go by that.
    risk_correction: NotRequired[RiskCorrection]
    #: The saved model's scores on test data, or with folds those of every sample out of fold.
    final: FinalScores | None
    #: The mean scores of the last rounds, which comparisons use.
    settled: RunScores | None
    #: The scores of the round with the highest balanced accuracy, with that `round` and the data
    #: that it was `chosen_on`.
    best: BestScores | None
    #: The `final` and `settled` scores on validation data.
    validation: ValidationScores | None
    #: The confusion counts by split, for `all` sites and for each of the `clients`. Past 128
    #: classes, a matrix lists the `rows`, `columns` and `counts` in use.
    confusion: dict[str, ConfusionCounts] | None
    #: With `--subgroup`: the counts by column, and then by its value or range. Subgroups are
    #: joined, or a class's counts in one are null, so that none of under five patients shows.
    subgroups: NotRequired[SharedSubgroups]
    #: The scores by column, subgroup and class, wherever there are five cases and five other
    #: patients.
    subgroup_scores: NotRequired[dict[str, SubgroupScores]]
    #: Each class's AUROC within sites, if the data has sites of its own.
    within_sites: NotRequired[dict[str, WithinSites]]
    #: With `--folds sites`: the scores by site and then by class, such as `auroc`,
    #: `observed_over_expected` and `slope`.
    sites: NotRequired[dict[str, dict[str, SiteScores]]]
    #: Those scores pooled over the sites, by class and then by measure.
    across_sites: NotRequired[dict[str, dict[str, PooledScores]]]
    #: If sites fitted offsets of their own: the `variances` of those by class, and the `log_loss`
    #: with and without them.
    site_models: NotRequired[SiteModels]
    #: In a cross-validated run: each fold's scores, traffic and time.
    folds: NotRequired[list[FoldScores]]
    #: In the run of one fold: the counts behind its scores, by round and then by split.
    counts_by_round: NotRequired[dict[str, dict[str, RoundCounts]]]
    #: In a cross-validated run of `direct` on a table: its `differences` from logistic regression
    #: on the same folds, or why that was `skipped`.
    comparator: NotRequired[Comparator]
    #: The coefficients, if the model is a logistic regression. With a `comparator`, those of its
    #: fit to all rows.
    regression: NotRequired[Regression]
    #: What the method's parts warned of.
    warnings: list[str]
    #: Each query or scoring that lacked a site. Scores that rest on these are in `metrics.csv`, but
    #: not in `settled` or `best`.
    partial_totals: list[PartialTotal]
    #: In a secure or private run: the facts behind `privacy.txt`.
    privacy: NotRequired[PrivacyRecord]
    #: The versions of fedtail and its main libraries.
    versions: dict[str, str]
    #: The day on which the run ended, such as 2026-01-31.
    ended: NotRequired[str]
    #: The fingerprints of the data and its split, what was read and left out, and the
    #: `group_column` that kept patients together.
    data: DataDescription
    #: The flow of rows and the table of patient characteristics, unless the run is private, is one
    #: fold, or some site withheld them.
    patients: NotRequired[Patients]
    #: What Riley's criteria for the sample size need. Only a table has it, and no private run.
    sample_size: NotRequired[SampleSize]
    #: A hash of each part and model that is not fedtail's own.
    code: dict[str, str]
    #: What each part adds to what the sites send.
    disclosures: dict[str, list[str]]
    #: Each item that the sites did send, by name, with its meaning.
    sent: dict[str, str]
    #: The trips to the sites and back, after the schema was agreed.
    exchanges: int | None
    #: The options that the run used, by their dotted names. Of the data's paths it has only the
    #: last names, and `config.toml` has them whole.
    config: dict[str, Any]
    #: Each site's size and class counts, with `tallies` for several labels. A secure or private run
    #: has `counts` only for `all sites`, and the sites' `sizes`, except in a simulation with no
    #: masks.
    partition: PartitionDescription
    #: The runtime that was used.
    runtime: str
    #: The device that was used.
    device: str | None


_SCHEMA = TypeAdapter(Summary)


def scores_own_models(summary: Summary) -> bool:
    """Return whether sites' test samples were scored by their own models, or their clusters'."""
    clusters, confusion = summary.get("clusters", []), summary["confusion"]
    # A site that a fold leaves out is in no cluster of that fold, and gets the shared model.
    if len(clusters) < 2 or confusion is None or "across_sites" in summary:
        return summary["personal"]
    return any(site in confusion["test"]["clients"] for members in clusters for site in members)


def read_summary(folder: Path) -> Summary:
    """Return a run folder's summary, checked against the schema."""
    path = folder / SUMMARY
    if not path.is_file():
        raise FedtailError(f"{folder} is not a run folder: it has no {SUMMARY}.")
    stored = read_record(path, [])
    if "models" in stored:
        raise FedtailError(f"{folder} holds an evaluation, and no run. Open its {REPORT}.")
    with suppress(KeyError, TypeError, AttributeError):  # The schema names what is damaged.
        stored = migrate.summary(stored)
    try:
        return _SCHEMA.validate_python(stored)
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        reason = f"it lacks {field}" if problem["type"] == "missing" else f"{field} is not valid"
        raise FedtailError(f"{path} is damaged: {reason}.") from None


def stored_summary(folder: Path) -> Summary | None:
    """Return the summary of the run that a folder holds, or None if none has begun there."""
    return read_summary(folder) if (folder / SUMMARY).is_file() else None


def write_summary(folder: Path, summary: Summary) -> None:
    """Replace a run folder's summary."""
    files.write_json(folder / SUMMARY, summary)
