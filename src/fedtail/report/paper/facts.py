"""What a paper's files are written from: a finished run, its model, and what its report shows."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from fedtail.analysis.run_facts import FinishedRun
from fedtail.config.options import option_in
from fedtail.config.schema import Study
from fedtail.data.dataset import Column
from fedtail.data.preprocessing import Preprocessing
from fedtail.errors import FedtailError
from fedtail.store import model_file, run_folder
from fedtail.store.study import read_study
from fedtail.store.summary import Summary


class ToAdd(str):
    """What the authors must add, where the draft would have a sentence."""


#: The sentences of one paragraph.
Sentences = Iterator[str]


@dataclass(frozen=True)
class Exhibit:
    """A table or a figure that the report has."""

    #: The stem of its files.
    key: str
    section: str
    #: Its name for a reader, such as: table “Sample size”.
    name: str


@dataclass(frozen=True)
class Facts:
    run: FinishedRun
    exhibits: Sequence[Exhibit]

    @property
    def summary(self) -> Summary:
        return self.run.summary

    def option(self, key: str) -> Any:
        """Return one of the run's options, by its dotted name."""
        return option_in(self.summary["config"], key)

    def showing(self, *keys: str) -> list[Exhibit]:
        """Return the report's tables and figures that have one of these keys, or match one."""
        return [one for key in keys for one in self.exhibits if fnmatchcase(one.key, key)]

    @cached_property
    def study(self) -> Study:
        return read_study(self.run.folder)

    @cached_property
    def _metadata(self) -> model_file.ModelMetadata | None:
        with suppress(FedtailError):
            return model_file.load(self.run.folder)[0]
        return None

    @property
    def scaling(self) -> Preprocessing | None:
        """How the inputs were prepared. None if the model file is gone or damaged."""
        return None if self._metadata is None else self._metadata.preprocessing

    @property
    def columns(self) -> list[Column]:
        """The table's own columns that the model reads, without any features of an encoder."""
        if self._metadata is None or self._metadata.images is not None:
            return []
        return [column for column in self._metadata.preprocessing.columns if not column.is_feature]

    @property
    def is_private(self) -> bool:
        return "epsilon" in self.summary.get("privacy", {})

    @property
    def is_deployed(self) -> bool:
        """Whether each site held its own rows, as it does not in a simulation or a rehearsal."""
        is_rehearsal = (self.run.folder / run_folder.REHEARSAL).is_dir()
        return self.summary["runtime"] == "flower" and not is_rehearsal

    @property
    def has_dealt_sites(self) -> bool:
        """Whether the sites are simulated ones, to which the rows were dealt."""
        return isinstance(self.summary["partition"]["type"], int)
