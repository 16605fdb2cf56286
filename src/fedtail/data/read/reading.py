"""What a reader is asked for."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedtail.config.schema import Data
from fedtail.data.dataset import Form
from fedtail.data.targets import NO, UNKNOWN

#: The side to which larger images are scaled down, unless the model asks for more.
USUAL_SIDE = 64
#: In a private run, this stands for every class or category that the schema does not have.
UNDECLARED = "(not in the schema)"


@dataclass(frozen=True)
class Reading:
    """The options for reading data, and what the result is for."""

    options: Data
    #: The form that the samples must take, when they are for a model or a run that has one.
    form: Form | None = None
    labelled: bool = True
    #: Columns whose text goes into `Dataset.carried`.
    carry: Sequence[str] = ()
    #: Whether new, unlabelled rows keep their inputs' text in `Dataset.typed`.
    keeps_typed: bool = False
    largest_side: int = USUAL_SIDE
    #: Whether the result may stay in the cache.
    cached: bool = True
    #: The site that all the rows are from, if there is one.
    site: str | None = None
    #: Whether the images that a table lists may join its other columns, and not replace them.
    joins_images: bool = False
    #: The column that grouped a model's training rows. New data need not have it.
    known_group: str | None = None
    #: Whether unlabelled rows get their `Dataset.identifiers` too, as labelled ones do.
    finds_ids: bool = False
    #: Whether DICOM images follow all their display settings. A stored model may go by fewer.
    all_dicom_settings: bool = True
    #: At a private run's site: the classes of its schema.
    declared_classes: Sequence[str] = ()

    @property
    def each_alone(self) -> bool:
        """Whether no sample may fail the reading or change another, as at a private run's site."""
        return bool(self.declared_classes)

    @property
    def exact(self) -> bool:
        return bool(self.options.exact_names)

    @property
    def unlisted(self) -> int:
        return unlisted_mark(self.options)

    def identity(self) -> object:
        """Return all that a reader's result depends on, besides the files."""
        options = self.options.model_dump(exclude=_NOT_FOR_READING)
        purpose = [self.labelled, self.largest_side, self.site, self.joins_images]
        return [options, repr(self.form), *purpose]


def unlisted_mark(options: Data) -> int:
    """Return what a file or a site says of one of several labels by never naming it."""
    return NO if options.label_separator is not None or options.empty_label == "no" else UNKNOWN


_NOT_FOR_READING = {
    "source",
    "test_source",
    "server_source",
    "server_unlabelled",
    "server_per_class",
    "test_clients",
    "split_file",
    "test_share",
    "validation",
    "validation_per_class",
    "folds",
    "fold",
    "tail",
    "keep_small_classes",
    "class_names",
    "rehearsed",
    "text_model",
    "word_buckets",
}
