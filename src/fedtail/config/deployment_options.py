"""The options of a deployment's server, and of each of its sites."""

import tomllib
from pathlib import Path
from typing import Literal

from pydantic import Field

from fedtail.config.mends import FORMS
from fedtail.config.schema import (
    FORMAT,
    NOTATION,
    Count,
    Data,
    Names,
    Options,
    check_format,
    validated,
    with_changes,
)
from fedtail.errors import FedtailError


class ServerOptions(Options):
    """Which sites take part, and how long the server waits for them."""

    sites: Names
    #: Seconds that the server waits for the sites' answers to one request.
    timeout: float = Field(600.0, gt=0)
    #: A request needs this many good answers. Unset means more than half of those asked.
    min_sites: Count | None = None


class SiteOptions(Options):
    """A site's own file. Nothing in it can be set by the server."""

    name: str = Field(min_length=1)
    data: str
    test_data: str | None = None
    #: A `.npy` file with a whole number for each sample's group, in place of the group column.
    groups: str | None = None
    #: In a rehearsal, a `.npz` file with each sample's fold and subgroups in the simulation.
    dealt: str | None = None
    #: The folder for its state, its logs and its per-sample files.
    out: str
    #: What may leave, beyond what every method sends.
    allow: Names = ()
    #: Parts and models from outside fedtail that the server may ask for.
    code: Names = ()
    #: Whether to hold out test and validation samples where the data has none.
    hold_out: bool = True
    device: str = "auto"
    decimal: Literal[".", ","] | None = None
    date_order: Literal["day-first", "month-first"] | None = None
    encoding: str | None = None
    sheet: str | None = None
    header: bool | None = None
    #: As in `data`. They come before any that the server gives.
    rename: Names = ()
    missing: Names = ()
    map: Names = ()
    rescale: Names = ()

    def data_options(self, shared: Data) -> Data:
        """Return the run's data options with this site's files, and the way it writes them."""
        changes: dict[str, object] = {"source": self.data, "test_source": self.test_data}
        if self.groups is not None:
            changes["group_column"] = None
        if self.dealt is not None:
            changes["subgroups"] = None
        for name in NOTATION:
            if getattr(self, name) is not None:
                changes[name] = getattr(self, name)
        for name in FORMS:
            if getattr(self, name):
                changes[name] = (*getattr(self, name), *(getattr(shared, name) or ()))
        return with_changes(shared, "data", changes)


def read_site(path: Path) -> SiteOptions:
    """Return a site's options. Relative paths are read from the file's own folder."""
    try:
        tree = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise FedtailError(f"Cannot read the site's configuration {path}: {error}") from None
    check_format(tree.pop("format", FORMAT), path)
    for name in ("name", "data", "out"):
        if name not in tree:
            raise FedtailError(f"{path} needs a line for {name}.")
    site = validated(SiteOptions, tree, "site")
    folder = path.resolve().parent
    absolute = {}
    for name in ("data", "test_data", "groups", "dealt", "out"):
        given = getattr(site, name)
        if given:
            absolute[name] = str(folder / Path(given).expanduser())
    return with_changes(site, "site", absolute)
