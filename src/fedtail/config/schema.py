"""Every option of a run, with its type, range and default."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from fedtail.config.mends import FORMS, Mend, names_a_column, parse_mend
from fedtail.config.validation import with_changes
from fedtail.errors import unknown

Kind = Literal["table", "image", "signal"]

USUAL_DELTA = 1e-5
#: With more sites than this, `--folds sites` holds out several in each fold.
MOST_SITE_FOLDS = 20


def _none(value: object) -> object:
    """Return None for the word `none`, and any other value as it is."""
    return None if isinstance(value, str) and value.lower() == "none" else value


def _many(value: object) -> object:
    """Return a lone name or number as a tuple, and any other value as it is."""
    return (value,) if isinstance(value, str | int) else value


def _number_or_sites(value: object) -> object:
    """Refuse any word but `sites`, with a message that names both choices."""
    if isinstance(value, str) and value != "sites" and any(map(str.isalpha, value)):
        raise ValueError("should be a number of folds, or sites")
    return value


def _commas(value: object) -> object:
    """Return the items of text that is joined by commas, or else what `_many` does."""
    return value.split(",") if isinstance(value, str) else _many(value)


Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(gt=0, lt=1)]
Side = Annotated[int, Field(ge=8, le=4096)]
Factor = Annotated[Annotated[float, Field(ge=1)] | None, BeforeValidator(_none)]
Names = Annotated[tuple[str, ...], BeforeValidator(_many)]
Folds = Annotated[
    Annotated[int, Field(ge=2, le=100)] | Literal["sites"], BeforeValidator(_number_or_sites)
]
Epsilon = Annotated[float, Field(ge=0.001, le=1000)]
Delta = Annotated[float, Field(ge=1e-15, le=0.01)]


class Options(BaseModel):
    """A frozen group of options that refuses unknown names."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )


class Data(Options):
    """What to read and how to hold samples out."""

    source: str
    label: str | None = None
    label_separator: Annotated[str, Field(min_length=1)] | None = None
    #: What an empty cell says of one of several labels. Unset means unknown.
    empty_label: Literal["unknown", "no"] | None = None
    #: True keeps marks as several labels, even if every sample has exactly one.
    multi_label: bool | None = None
    client_column: str | None = None
    #: Unset looks for a patient id and for copies. `none` does not, unless a column has that name.
    group_column: str | None = None
    test_source: str | None = None
    test_clients: Names = ()
    split_file: str | None = None
    test_share: float = Field(0.2, gt=0, lt=1)
    validation: float = Field(0.0, ge=0, lt=1)
    validation_per_class: Count | None = None
    folds: Folds | None = None
    #: Set in the run of one of the `folds`, whose samples it tests on. It counts from 1. A fold of
    #: sites also names them in `test_clients`.
    fold: Count | None = None
    subgroups: Names | None = None
    tail: Names = ("few",)
    #: Whether a deployment keeps the classes that under five patients have.
    keep_small_classes: bool | None = None

    ignore: Names = ()
    keep: Names = ()
    text: Names | None = None
    #: A sentence encoder's name or folder, and how many hashed word counts join its features.
    text_model: str | None = None
    word_buckets: Annotated[int, Field(ge=0, le=8192)] | None = None
    categorical: Names = ()
    missing: Names | None = None
    rename: Names | None = None
    map: Names | None = None
    rescale: Names | None = None
    exact_names: bool | None = None
    decimal: Literal[".", ","] | None = None
    date_order: Literal["day-first", "month-first"] | None = None
    encoding: str | None = None
    sheet: str | None = None
    header: bool | None = None
    layout: Literal["class", "client/class"] | None = None
    image_size: Side | None = None

    # Not options, but facts in a saved model: how its training data was read, as new rows must be.
    #: Whether each of `missing` is a text for all columns, so that 9999 does not match 9999.0.
    marks_are_literal: bool = Field(False, exclude=True)
    #: Whether typed durations and times of day are read as their text, and not as seconds.
    durations_are_text: bool = Field(False, exclude=True)

    @field_validator("rename", "map", "rescale")
    @classmethod
    def _well_written(
        cls, items: tuple[str, ...] | None, info: ValidationInfo
    ) -> tuple[str, ...] | None:
        for item in items or ():
            parse_mend(str(info.field_name), item)
        return items

    @model_validator(mode="after")
    def _folds_are_the_test(self) -> Self:
        if self.fold is not None and self.fold > self.fold_count(MOST_SITE_FOLDS):
            raise ValueError("fold must be one of those that --folds gives")
        if self.is_fold_of_sites and not self.test_clients:
            raise ValueError("a fold of sites must name them in test_clients")
        if self.folds and (self.test_source or (self.test_clients and not self.is_fold_of_sites)):
            raise ValueError(
                "--folds tests on every sample, so it cannot go with --test-data or --test-client. "
                "Score other data afterwards, with fedtail evaluate"
            )
        return self

    @model_validator(mode="after")
    def _encodes_some_text(self) -> Self:
        if not self.text and (self.text_model or self.word_buckets is not None):
            raise ValueError("--text-model and word_buckets need --text, which names a column")
        return self

    @property
    def leaves_sites_out(self) -> bool:
        """Whether the folds are made of whole sites."""
        return self.folds == "sites"

    @property
    def is_fold_of_sites(self) -> bool:
        """Whether this is the run of one such fold."""
        return self.leaves_sites_out and self.fold is not None

    def fold_count(self, sites: int) -> int:
        """Return the number of folds for data at so many sites. Most runs have none."""
        return min(sites, MOST_SITE_FOLDS) if self.folds == "sites" else self.folds or 0

    @property
    def declines_groups(self) -> bool:
        """Whether the user says that every sample is independent."""
        return self.group_column is not None and _none(self.group_column) is None

    @property
    def named_group(self) -> str | None:
        """The group column that the user named, if any."""
        return None if self.declines_groups else self.group_column

    @property
    def missing_marks(self) -> tuple[str, ...] | None:
        """The marks for an empty cell in any column, or None if the usual ones apply."""
        if not self.missing or self.marks_are_literal:
            return self.missing
        return tuple(mark for mark in self.missing if not names_a_column(mark)) or None

    @property
    def mends(self) -> list[Mend]:
        """What to change in a table, in the order that it is done."""
        items = {option: getattr(self, option) or () for option in FORMS}
        items["missing"] = [
            item for item in items["missing"] if item not in (self.missing_marks or ())
        ]
        return [parse_mend(option, item) for option in FORMS for item in items[option]]


#: The options of `Data` that say how one file is written, so that the next may differ in them.
NOTATION = ("decimal", "date_order", "encoding", "sheet", "header")


class Partition(Options):
    """How training samples are cut to a long tail and spread over clients."""

    clients: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    imbalance: Factor = None
    local_imbalance: Factor = None
    alpha: float | Literal["iid"] | None = None
    profile: Literal["exponential", "pareto"] = "exponential"
    equal_sizes: bool | None = None
    classes_each: Count | None = None

    @field_validator("alpha", mode="before")
    @classmethod
    def _positive_or_iid(cls, value: Any) -> object:
        if value is None:
            return None
        if str(value).lower() == "iid":
            return "iid"
        try:
            number = float(value)
        except (TypeError, ValueError):
            number = math.nan
        if not 0 < number < math.inf:
            raise ValueError("should be a number above 0, or iid")
        return number


class Exclude(Options):
    """Clients that take no part in the run."""

    clients: Names = ()
    dropped_in: str | None = None
    count: Count | None = None
    first_round: Count | None = None
    last_round: Count | None = None

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if self.dropped_in is None and (self.count or self.first_round or self.last_round):
            raise ValueError("count, first_round and last_round need exclude.dropped_in")
        return self


class Model(Options):
    """The network."""

    #: A built-in name, `package.module:factory`, or a pretrained backbone's name or folder.
    name: str
    widths: Annotated[tuple[Count, ...], BeforeValidator(_commas)] = ()
    head: str | None = None
    frozen: bool | None = None
    resolution: Side | None = None
    backbone_rate: Annotated[float, Field(gt=0, le=1)] | None = None


class Training(Options):
    """The rounds, and the SGD that each client runs in one."""

    rounds: Count
    participation: float = Field(1.0, gt=0, le=1)
    epochs: Count = 1
    batch_size: Count = 32
    lr: float = Field(gt=0, le=1e30)
    lr_schedule: Literal["constant", "cosine", "step"] = "constant"
    momentum: float = Field(0.0, ge=0, lt=1)
    weight_decay: float = Field(0.0, ge=0, le=1e30)
    augment: Literal["none", "flip", "crop", "crop-flip", "strong"] = "none"
    precision: Literal["float32", "float64", "mixed"] = "float32"


class Scoring(Options):
    """When the model is scored."""

    eval_every: Count = 5
    window: Count = 9
    audit_every: Count | None = None
    tail_level: Annotated[float, Field(ge=0, le=1)] | None = None
    #: The shares of the classes at which Many and Medium end.
    group_shares: Annotated[tuple[Share, Share] | None, BeforeValidator(_commas)] = None

    @field_validator("group_shares")
    @classmethod
    def _rising(cls, shares: tuple[float, float] | None) -> tuple[float, float] | None:
        if shares is not None and shares[0] > shares[1]:
            raise ValueError("should give where Many ends and then where Medium ends, as 0.2,0.6")
        return shares


class Privacy(Options):
    """Whether totals are masked, and how much they may reveal of one record or patient."""

    secure: bool | None = None
    epsilon: Annotated[Epsilon | None, BeforeValidator(_none)] = None
    delta: Delta | None = None
    #: A schema's file. Once that is read, the schema itself as JSON.
    declared: str | None = None

    @field_validator("secure")
    @classmethod
    def _false_is_unset(cls, value: bool | None) -> bool | None:
        return value or None

    @property
    def delta_in_force(self) -> float:
        return self.delta or USUAL_DELTA


class Running(Options):
    """Where the work is done."""

    runtime: Literal["auto", "general", "batched"] = "auto"
    workers: Count | None = None
    device: str = "auto"

    @field_validator("workers", mode="before")
    @classmethod
    def _auto(cls, value: object) -> object:
        return None if value == "auto" else value

    @field_validator("device")
    @classmethod
    def _known_device(cls, value: str) -> str:
        kind, _, index = value.partition(":")
        if value not in ("auto", "cpu", "cuda", "mps") and not (kind == "cuda" and index.isdigit()):
            raise ValueError("should be auto, cpu, cuda, cuda:N or mps")
        return value


class Study(Options):
    """The authors' own words for the model card and the methods draft. They change no result."""

    #: Who should use the model, on whom, and for which decision.
    intended_use: str | None = None
    #: What counts as a case, and how and when that is assessed.
    outcome: str | None = None


class Cluster(Options):
    """The Ray cluster of a comparison, and what each run gets there."""

    address: str
    cpus: Count = 1
    gpus: float = Field(0.0, ge=0, le=1)


class Config(Options):
    """One run, fully resolved: no preset or default remains to be applied."""

    method: str
    seed: int = Field(0, ge=0, lt=2**63)
    data: Data
    partition: Partition = Partition()
    exclude: Exclude = Exclude()
    model: Model
    training: Training
    scoring: Scoring = Scoring()
    privacy: Privacy = Privacy()
    running: Running = Running()
    study: Study = Study()
    parts: dict[str, dict[str, Any]] = Field(default_factory=dict)

    def fits(self, sites: int) -> int:
        """Return how many models the run trains: one for each fold, and the one that it saves."""
        return self.data.fold_count(sites) + 1

    def rounds_in_all(self, sites: int) -> int:
        """Return the rounds of all those fits, for data at so many sites."""
        return self.fits(sites) * self.training.rounds

    def changed(self, section: str, **options: Any) -> "Config":
        """Return the configuration with some of one section's options changed and checked."""
        if section not in SECTIONS:
            raise unknown("section", section, SECTIONS)
        group = with_changes(getattr(self, section), section, options)
        return self.model_copy(update={section: group})

    def flat(self) -> dict[str, Any]:
        """Return every option by its dotted name, as plain values."""
        tree = self.model_dump(mode="json")
        tree.update(tree.pop("parts"))
        flat = {name: tree.pop(name) for name in ("method", "seed")}
        for section, options in tree.items():
            flat.update({f"{section}.{name}": value for name, value in options.items()})
        return flat


SECTIONS: dict[str, type[Options]] = {
    "data": Data,
    "partition": Partition,
    "exclude": Exclude,
    "model": Model,
    "training": Training,
    "scoring": Scoring,
    "privacy": Privacy,
    "running": Running,
    "study": Study,
}


def options_of(group: type[Options]) -> list[str]:
    """Return the names of the options that a user can set in a section or a part."""
    return [name for name, field in group.model_fields.items() if not field.exclude]
