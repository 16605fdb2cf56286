"""The plan of a run, which each site's owner approves by its hash. This imports no torch."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from fedtail import files, migrate
from fedtail.config.schema import Config
from fedtail.errors import FedtailError
from fedtail.privacy.key_roster import KeyRoster

#: How much of a hash a message shows. That is enough to tell plans apart, and not to approve one.
_SHOWN_LETTERS = 12


class PlannedItem(BaseModel, frozen=True, extra="forbid"):
    """One thing that may leave a site. The site sends it only if its own fedtail says the same."""

    name: str
    meaning: str
    size: str = ""
    #: Whether the server sees each site's own value even under masks.
    is_clear: bool = False
    #: The data for which it is sent, in words. Empty if it is sent for any.
    only_for: str = ""


class PlannedModel(BaseModel, frozen=True, extra="forbid"):
    """A finished model to score. A site checks each of these facts against the model's file."""

    #: The SHA-256 of the file.
    digest: str
    method: str
    classes: tuple[str, ...]
    #: The columns that it reads, and the corrections that it makes to them.
    columns: tuple[str, ...] = ()
    corrections: tuple[str, ...] = ()
    #: The column by which it takes rows to be one patient's.
    group_column: str | None = None
    #: The parts, networks and encoders from outside fedtail that it needs.
    code: tuple[str, ...] = ()


class Plan(BaseModel, frozen=True, extra="forbid"):
    """All that a site agrees to: the other sites, the options, the columns and what leaves."""

    format: int = migrate.FORMAT
    #: The version of fedtail that listed the items.
    version: str
    sites: tuple[str, ...] = ()
    #: Under masks, each site's signing key.
    keys: dict[str, str] = {}
    #: The run's options. Their defaults depend on the kind of data, so there may be several sets.
    configs: tuple[Config, ...]
    #: The only columns that the run may use, if the server has named them.
    columns: tuple[str, ...] | None = None
    items: tuple[PlannedItem, ...]
    #: The parts and models from outside fedtail that a site must load.
    code: tuple[str, ...] = ()
    #: A hash of the files of each pretrained model.
    pretrained: dict[str, str] = {}
    #: In an evaluation, which trains nothing: the one or two models to score.
    models: tuple[PlannedModel, ...] = ()

    @classmethod
    def parse(cls, text: str | bytes) -> Self:
        """Return the plan that has this `text`, or raise ValueError."""
        stored = json.loads(text)
        if not isinstance(stored, dict) or not stored.get("configs"):
            raise ValueError("it has no options")
        return cls.model_validate(migrate.readable(stored, "The plan"))

    @classmethod
    def read(cls, path: Path) -> Self:
        """Return the plan in a `roster.json` file."""
        try:
            return cls.parse(path.read_bytes())
        except ValueError:
            raise FedtailError(
                f"{path} holds no plan. Ask the server's operator for the roster.json that this "
                "version of fedtail writes."
            ) from None

    @cached_property
    def text(self) -> str:
        stated = self.model_dump(mode="json", exclude_defaults=True)
        return json.dumps({"format": self.format, **stated}, indent=1, ensure_ascii=False) + "\n"

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of its content, which each site pins."""
        return files.digest(json.loads(self.text))

    @property
    def config(self) -> Config:
        """The options to show. Every set has the same data options and the same privacy."""
        return self.configs[-1]

    @property
    def is_masked(self) -> bool:
        return bool(self.config.privacy.secure)

    @property
    def key_roster(self) -> KeyRoster:
        return KeyRoster(self.keys)

    @property
    def lacking_keys(self) -> list[str]:
        """The sites whose signing key a masked run still waits for."""
        return [site for site in self.sites if self.is_masked and site not in self.keys]

    def with_sites(self, sites: Sequence[str], keys: Mapping[str, str]) -> Self:
        """Return the same plan for these sites. It has their keys only if it is masked."""
        used = {site: keys[site] for site in sites if site in keys and self.is_masked}
        fields = {name: getattr(self, name) for name in type(self).model_fields}
        return type(self)(**fields | {"sites": tuple(sites), "keys": used})

    def covers(self, config: Config) -> bool:
        """Return whether these are its options, or those of one of its folds.

        Options that only suit another kind of data must leave the data and the privacy as shown.
        """
        held_out = () if config.data.is_fold_of_sites else config.data.test_clients
        whole = config.changed("data", fold=None, test_clients=held_out)
        is_as_shown = all(
            getattr(whole, name) == getattr(self.config, name)
            for name in ("method", "parts", "seed", "data", "partition", "exclude", "privacy")
        )
        return is_as_shown and any(whole.flat() == planned.flat() for planned in self.configs)


def shortened(digest: str) -> str:
    """Return the start of a plan's hash, by which messages name it."""
    return digest[:_SHOWN_LETTERS]
