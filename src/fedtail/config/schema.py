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

from fedtail.config.class_names import descriptions_in
from fedtail.config.mends import FORMS, Mend, names_a_column, parse_mend
from fedtail.config.validation import with_changes
from fedtail.errors import unknown

Kind = Literal["table", "image", "signal"]
FeaturePrecision = Literal["auto", "float32", "bfloat16"]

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
    """What to read, and which samples to hold out."""

    #: The data: a table, a folder, a zip or `.npz` file, or a name such as `cifar10` or Hugging
    #: Face's `owner/name`.
    source: str
    #: The column to predict. Columns of 0 and 1 are given as `A,B,C` or `dx_*`. In a file with no
    #: header, columns go by their position from 1.
    label: str | None = None
    #: The character that joins a row's several labels in one column, such as `;`.
    label_separator: Annotated[str, Field(min_length=1)] | None = None
    #: What an empty cell means in a column of 0 and 1, when there are several labels. Unset, it
    #: means unknown, and the label is left out of that row's loss and scores.
    empty_label: Literal["unknown", "no"] | None = None
    #: True treats columns of 0 and 1 as several labels even if every row has exactly one 1. Unset,
    #: such columns are one class a row.
    multi_label: bool | None = None
    #: The column that names each row's site.
    client_column: str | None = None
    #: The column that names each row's patient. A patient's rows stay together in every split.
    #: Unset, fedtail looks for a patient id and for duplicates. `none` treats all rows as
    #: independent, unless a column has that name.
    group_column: str | None = None
    #: Separate test data. No test set is then held out of `data.source`.
    test_source: str | None = None
    #: Labelled samples that the server holds, for a method that trains there. Any form of `source`.
    server_source: str | None = None
    #: Unlabelled samples that the server holds, for a method that distils on them.
    server_unlabelled: str | None = None
    #: In a benchmark: how many training samples of each class go to the server, before the long
    #: tail is cut. The samples that are then cut are its unlabelled ones.
    server_per_class: Count | None = None
    #: Sites that are held out whole as the test set.
    test_clients: Names = ()
    #: A `split.csv` that gives each sample's site, and whether it is for training, validation or
    #: testing.
    split_file: str | None = None
    #: The share of samples held out for testing, if nothing else gives a test set.
    test_share: float = Field(0.2, gt=0, lt=1)
    #: The share of training samples held out for validation.
    validation: float = Field(0.0, ge=0, lt=1)
    #: Hold out this many samples of each class as a balanced validation set, before the classes are
    #: cut to a long tail.
    validation_per_class: Count | None = None
    #: Cross-validate with this many folds, or with `sites` leave each site out in turn. Every
    #: sample is scored out of fold, and the saved model is fitted on all.
    folds: Folds | None = None
    #: Run only this one of the folds, counted from 1, as each folder under `folds/` does. A fold of
    #: sites also names them in `test_clients`.
    fold: Count | None = None
    #: Columns by whose values or ranges the scores are also given.
    subgroups: Names | None = None
    #: The classes that methods such as `crepa` treat as the tail: their names, `few` for the rarest
    #: by count, or `estimate` to infer them from the model's last layer.
    tail: Names = ("few",)
    #: True makes a deployment keep the classes that under five patients have.
    keep_small_classes: bool | None = None
    #: A table of `class` and `description`, for a model that reads the classes' names. Once the
    #: file is read, the option holds the descriptions themselves, as JSON.
    class_names: str | None = None
    #: Written by `deploy local`, as JSON: the options under which the table was read and corrected
    #: before its rows were dealt to the sites. The model reads new rows in the same way.
    rehearsed: str | None = None

    #: Columns to leave out.
    ignore: Names = ()
    #: Columns to use although they look like identifiers, row counters or free text.
    keep: Names = ()
    #: Columns of free text to learn from.
    text: Names | None = None
    #: The sentence encoder for free text: a name on Hugging Face, or a folder. Unset, it is
    #: `sentence-transformers/all-MiniLM-L6-v2`.
    text_model: str | None = None
    #: How many hashed word counts join the encoder's features. Unset means 2,048, and 0 leaves them
    #: out.
    word_buckets: Annotated[int, Field(ge=0, le=8192)] | None = None
    #: Columns of numeric codes to treat as categories.
    categorical: Names = ()
    #: The values that mean an empty cell, in place of the usual `?`, `NA`, `N/A`, `NaN` and `null`.
    #: They then apply to the label too. `COLUMN[@SITE]=VALUE` adds one for a single column.
    missing: Names | None = None
    #: Columns to rename, each as `COLUMN[@SITE]=NAME`.
    rename: Names | None = None
    #: Labels or categories to replace, each as `COLUMN[@SITE]:OLD=NEW`.
    map: Names | None = None
    #: Columns to convert to other units, each as `COLUMN[@SITE]=FACTOR[,OFFSET]`.
    rescale: Names | None = None
    #: True keeps names apart that differ only in letter case or spacing.
    exact_names: bool | None = None
    #: The decimal mark. Unset, it is detected.
    decimal: Literal[".", ","] | None = None
    #: How to read a date such as 01/02/2024. Unset, it is detected.
    date_order: Literal["day-first", "month-first"] | None = None
    #: The encoding of a text file, such as `cp1250`. Unset, it is detected.
    encoding: str | None = None
    #: The workbook's sheet that has the table. Unset, it is detected.
    sheet: str | None = None
    #: Whether the table's first row names its columns. Unset, it is detected.
    header: bool | None = None
    #: What the folders above the image files stand for. Unset, it is detected.
    layout: Literal["class", "client/class"] | None = None
    #: The side in pixels that image files are scaled to. Unset, it follows from the images and the
    #: model.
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

    @field_validator("class_names")
    @classmethod
    def _holds_descriptions(cls, option: str | None) -> str | None:
        descriptions_in(option)
        return option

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
    def _has_one_server_set(self) -> Self:
        if self.server_per_class and (self.server_source or self.folds):
            raise ValueError(
                "server_per_class takes the server's samples from the training set, so it cannot "
                "go with --server-data or --folds"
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
    """How training samples are cut to a long tail and spread over simulated sites."""

    #: How many sites to simulate. Data with no sites of its own gets 10.
    clients: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    #: Cut the training classes to a long tail with this imbalance factor: the largest class's size
    #: over the smallest's. The test set is never cut.
    imbalance: Factor = None
    #: Give each simulated site a long tail of its own with this imbalance factor, each from another
    #: head class. This is Type 3 of Chen et al.
    local_imbalance: Factor = None
    #: The Dirichlet concentration with which each class is spread over simulated sites (Type 2).
    #: Smaller values make the sites differ more, and `iid` makes them alike (Type 1). Data with no
    #: sites of its own gets 0.5.
    alpha: float | Literal["iid"] | None = None
    #: How class sizes fall along the tail: exponentially, or by a power law.
    profile: Literal["exponential", "pareto"] = "exponential"
    #: True gives all simulated sites the same size, to within one sample.
    equal_sizes: bool | None = None
    #: Give each simulated site this many classes, in place of `alpha`.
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
    """Sites that take no part in the run."""

    #: The sites to leave out, by name.
    clients: Names = ()
    #: Leave out the sites that another run dropped most often. Give its folder, or in a comparison
    #: the label of its method.
    dropped_in: str | None = None
    #: How many of those to leave out. Unset, as many as that run dropped in one round.
    count: Count | None = None
    #: The first round whose drops count. Unset, a third of the way through that run.
    first_round: Count | None = None
    #: The last round whose drops count. Unset, that run's last.
    last_round: Count | None = None

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if self.dropped_in is None and (self.count or self.first_round or self.last_round):
            raise ValueError("count, first_round and last_round need exclude.dropped_in")
        return self


class Model(Options):
    """The network that SGD trains, or the pretrained backbone that supplies features."""

    #: A built-in network (`linear`, `mlp`, `cnn`, `compact`, `resnet8`, `resnet18`, `resnet34`,
    #: `resnet1d`), your own as `package.module:factory`, or a pretrained backbone's name or folder.
    name: str
    #: The widths of a built-in network's layers, or of hidden layers on a frozen backbone. Unset,
    #: each network has its own.
    widths: Annotated[tuple[Count, ...], BeforeValidator(_commas)] = ()
    #: The name of the layer that gives your own network's logits. Unset, it is detected.
    head: str | None = None
    #: False fine-tunes a pretrained backbone. Unset, the backbone is frozen and only supplies
    #: features.
    frozen: bool | None = None
    #: True fine-tunes a pretrained backbone through low-rank adapters (LoRA) on its linear layers
    #: and convolutions. Only they and the head are trained, sent and saved. Each site, and whoever
    #: uses the model, loads the backbone's own weights, which are checked against their hash.
    adapters: bool | None = None
    #: The rank of each adapter. Traffic grows in proportion to it. Unset means 2.
    adapter_rank: Annotated[int, Field(ge=1, le=256)] | None = None
    #: The side in pixels at which a pretrained backbone sees images. Unset, it is the backbone's
    #: own.
    resolution: Side | None = None
    #: In fine-tuning, the backbone's learning rate as a share of the head's. Unset means 0.01, or
    #: 0.15 for adapters.
    backbone_rate: Annotated[float, Field(gt=0, le=1)] | None = None

    @model_validator(mode="after")
    def _adapters_are_trained(self) -> Self:
        if self.adapters and self.frozen:
            raise ValueError("--adapters fine-tunes the backbone, so leave out frozen=true")
        if self.adapter_rank is not None and not self.adapters:
            raise ValueError("adapter_rank needs --adapters")
        return self

    @property
    def fine_tunes(self) -> bool:
        """Whether a pretrained backbone is trained, as a whole or through adapters."""
        return self.frozen is False or bool(self.adapters)


class Training(Options):
    """The rounds, and the SGD that each site runs in one."""

    #: Rounds of training.
    rounds: Count
    #: The share of sites that train in each round.
    participation: float = Field(1.0, gt=0, le=1)
    #: Local epochs in each round.
    epochs: Count = 1
    #: Samples in each local step.
    batch_size: Count = 32
    #: The learning rate of local SGD.
    lr: float = Field(gt=0, le=1e30)
    #: How the rate changes over the rounds. `step` divides it by ten at half and at three quarters
    #: of them.
    lr_schedule: Literal["constant", "cosine", "step"] = "constant"
    #: The momentum of local SGD. Tables get 0 unless it is given.
    momentum: float = Field(0.0, ge=0, lt=1)
    #: The weight decay of local SGD.
    weight_decay: float = Field(0.0, ge=0, le=1e30)
    #: The augmentation of training images. `crop` shifts by up to an eighth of the side. `strong`
    #: adds AutoAugment's operations and a black square to a crop and flip.
    augment: Literal["none", "flip", "crop", "crop-flip", "strong"] = "none"
    #: The precision of training. `mixed` runs the forward pass in bfloat16.
    precision: Literal["float32", "float64", "mixed"] = "float32"


class Scoring(Options):
    """When the model is scored, and how its classes are grouped."""

    #: Rounds between evaluations.
    eval_every: Count = 5
    #: How many of the last rounds are all evaluated, and averaged for the `settled` scores.
    window: Count = 9
    #: Rounds between audits, which measure each site's exact leave-one-out effect on the tail
    #: classes. An audit never feeds training.
    audit_every: Count | None = None
    #: A comparison counts each method's rounds above this recall of the Few classes. Unset, it is
    #: the baseline's.
    tail_level: Annotated[float, Field(ge=0, le=1)] | None = None
    #: The shares of the classes, from the commonest on, at which the groups Many and Medium end.
    #: The rest are Few. Unset means `0.2,0.6`.
    group_shares: Annotated[tuple[Share, Share] | None, BeforeValidator(_commas)] = None

    @field_validator("group_shares")
    @classmethod
    def _rising(cls, shares: tuple[float, float] | None) -> tuple[float, float] | None:
        if shares is not None and shares[0] > shares[1]:
            raise ValueError("should give where Many ends and then where Medium ends, as 0.2,0.6")
        return shares


class Privacy(Options):
    """Whether totals are masked, and how much they may reveal of one record or patient."""

    #: Secure aggregation: sites mask what they send, so that the server learns only totals. Unset,
    #: it is on in a deployment and off in a simulation.
    secure: bool | None = None
    #: The ε of differential privacy, for `direct`. It protects a patient where there is a group
    #: column, and otherwise a row.
    epsilon: Annotated[Epsilon | None, BeforeValidator(_none)] = None
    #: The δ that goes with ε. Unset means 1e-5.
    delta: Delta | None = None
    #: The file that declares the classes, columns and ranges for a private run. A run stores the
    #: schema itself, as JSON.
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

    #: `batched` trains many sites' copies of a small network in one step, and `general` one after
    #: another. `auto` picks `batched` up to 50,000 parameters, or 250,000 for a perceptron with no
    #: momentum, weight decay or penalty, unless the network has BatchNorm or a part cannot be
    #: batched.
    runtime: Literal["auto", "general", "batched"] = "auto"
    #: How many processes to use. Results do not depend on it. Unset or `auto`, fedtail chooses.
    workers: Count | None = None
    #: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
    device: str = "auto"
    #: The precision in which a frozen backbone or a text encoder computes features. Unset or
    #: `auto`, it is bfloat16 on a CPU with AVX-512 BF16 or a GPU that supports it, and float32
    #: elsewhere. Each real site decides for itself, unless this is `float32`. A model that was
    #: fitted on bfloat16 features predicts with them where the processor has the instructions, or
    #: everywhere if this was `bfloat16`, which is slow without them. Any other model, any that real
    #: sites made, and every ONNX file use float32. Only float32 gives the same risks on every
    #: machine.
    feature_precision: FeaturePrecision | None = None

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
    """Your own words for the model card and the draft of a paper's methods.

    They change no result, so you can add them to a finished run's `config.toml`.
    """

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
