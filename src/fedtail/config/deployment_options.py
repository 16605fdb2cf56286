"""The options of a deployment's server, and of each of its sites."""

import ipaddress
import json
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field

from fedtail import migrate
from fedtail.config.mends import FORMS
from fedtail.config.schema import NOTATION, Count, Data, Delta, Epsilon, Names, Options
from fedtail.config.validation import validated, with_changes
from fedtail.errors import FedtailError

_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[0-9a-fA-F:.]+)\]|(?P<host>[\w.-]+)):(?P<port>[0-9]{1,5})")


@dataclass(frozen=True)
class Address:
    """A host's name or number, and a port."""

    host: str
    port: int

    @classmethod
    def of(cls, text: str) -> Self:
        """Return the address that is written as HOST:PORT."""
        match = _ADDRESS.fullmatch(text.strip())
        if match is None or not 0 < int(match["port"]) < 65536:
            raise FedtailError(
                f"{text!r} is not an address. Write HOST:PORT, such as study.example.org:8443."
            )
        return cls(match["ipv6"] or match["host"], int(match["port"]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def to_listen_on(self) -> "Address":
        """Return where a server must listen to be reached at this address."""
        try:
            number = ipaddress.ip_address("127.0.0.1" if self.host == "localhost" else self.host)
        except ValueError:
            return Address("0.0.0.0", self.port)
        if number.is_loopback:
            return Address(str(number), self.port)
        return Address("::" if number.version == 6 else "0.0.0.0", self.port)


class ServerOptions(Options):
    """Which sites take part, and how long the server waits for them."""

    sites: Names
    #: Seconds that the server waits for the sites' answers to one request.
    timeout: float = Field(600.0, gt=0)
    #: A request needs this many good answers. Unset means more than half of those asked.
    min_sites: Count | None = None
    #: A site is not believed if it has more than this many times the samples of all the others.
    size_ratio: float = Field(1000.0, ge=1)
    #: Whether a new run waits for its sites to connect, however long that takes.
    wait_for_all: bool = False
    #: For a secure run: the signing keys that have been admitted, as JSON.
    roster: str | None = None
    #: The run's plan as JSON, without its sites and their keys.
    plan: str | None = None

    @classmethod
    def from_run_config(cls, run_config: Mapping[str, Any]) -> Self:
        """Return the options in a Flower app's run config."""
        given = migrate.app_settings(run_config)
        options = {
            "sites": json.loads(str(given["sites"])),
            "timeout": given["timeout"],
            "min_sites": given["min-sites"] or None,
            "size_ratio": given["size-ratio"],
            "wait_for_all": given["wait-for-all"],
            "roster": given.get("roster"),
            "plan": given.get("plan"),
        }
        return validated(cls, options, "deploy")


class SiteOptions(Options):
    """A site's own TOML file. The server can set nothing in it.

    It is read again for each request, so a change to what may leave holds at once. Relative paths
    start from its folder.
    """

    #: The site's name, for which its key was admitted.
    name: str = Field(min_length=1)
    #: The site's samples, in any form that `--data` takes.
    data: str
    #: Separate test data, if the site has any.
    test_data: str | None = None
    #: A `.npy` file with a whole number for each sample's patient, in place of the run's group
    #: column.
    groups: str | None = None
    #: Written by `deploy local`: a `.npz` file with each sample's fold, patient and subgroups in
    #: the simulation.
    dealt: str | None = None
    #: Written for the rehearsal of an evaluation: whether `data` has the other sites' rows too.
    shares_data: bool = False
    #: With `shares_data`, the column that names each row's site.
    client_column: str | None = None
    #: The folder for the site's state, logs, models and predictions.
    out: str
    #: A run that predicts another column is refused.
    label: str | None = None
    #: The only columns that a run may learn from, score by, group by or correct, besides `label`,
    #: `text` and `group_column`. Others are not even named to the server. `deploy check` prints the
    #: line. With this or `label`, a run may rename columns only as `rename` does.
    columns: Names | None = None
    #: Columns of free text. A run that does anything but encode or ignore them is refused.
    text: Names = ()
    #: No class or category with fewer patients than this is named or counted.
    min_count: Count | None = None
    #: The server's address, as `HOST:PORT`. A change to this, `authority` or `key` needs a restart.
    server: str | None = None
    #: The certificate that vouches for the server. Unset, the public authorities are trusted.
    authority: str | None = None
    #: The path of the private key with which the site connects.
    key: str | None = None
    #: The SHA-256 of the one plan that the site's owner has approved. `deploy pin` sets it.
    plan: Annotated[str | None, AfterValidator(lambda text: text or None)] = None
    #: Whether to refuse a run without secure aggregation.
    secure: bool = True
    #: The path of the private key with which the site signs its keys for secure aggregation.
    identity: str | None = None
    #: In place of a plan: the items that may leave in any run that is not private. Beside a plan,
    #: it limits that too. `deploy pin` removes it.
    allow: Names | None = None
    #: In place of a plan: the SHA-256 of all sites' signing keys. `deploy pin` removes it.
    roster: str | None = None
    #: The most ε that all runs together may spend. With a limit, a run with no ε is refused, and so
    #: is an evaluation.
    epsilon_limit: Epsilon | None = None
    #: The δ at which that limit holds. Unset means 1e-5.
    delta: Delta | None = None
    #: The file that records the ε spent on these patients. Unset, it lies beside the data. Set it
    #: if that folder is read-only.
    ledger: str | None = None
    #: The column that names each row's patient. A private run that does not protect a patient's
    #: rows together is refused.
    group_column: str | None = None
    #: The parts, networks and pretrained models from outside fedtail that the site will load.
    code: Names = ()
    #: Whether to hold out test and validation samples where the data has none. False takes the
    #: data's own split as it is.
    hold_out: bool = True
    #: As `running.device`, for this site.
    device: str = "auto"
    #: As `data.decimal`, for this site.
    decimal: Literal[".", ","] | None = None
    #: As `data.date_order`, for this site.
    date_order: Literal["day-first", "month-first"] | None = None
    #: As `data.encoding`, for this site.
    encoding: str | None = None
    #: As `data.sheet`, for this site.
    sheet: str | None = None
    #: As `data.header`, for this site.
    header: bool | None = None
    #: As `data.label_separator`, in place of the run's.
    label_separator: str | None = Field(None, min_length=1)
    #: As `data.rename`. The site's corrections apply before the run's.
    rename: Names = ()
    #: As `data.missing`.
    missing: Names = ()
    #: As `data.map`.
    map: Names = ()
    #: As `data.rescale`, such as `["chol=38.67"]`.
    rescale: Names = ()

    def data_options(self, shared: Data) -> Data:
        """Return the run's data options with this site's files, and the way it writes them."""
        changes: dict[str, object] = {"source": self.data, "test_source": self.test_data}
        if self.shares_data:
            changes["client_column"] = self.client_column
        if self.groups is not None:
            changes["group_column"] = None
        if self.dealt is not None:
            changes["subgroups"] = None
        for name in (*NOTATION, "label_separator"):
            if getattr(self, name) is not None:
                changes[name] = getattr(self, name)
        for name in FORMS:
            if getattr(self, name):
                site_mends = getattr(self, name)
                run_mends = [item for item in getattr(shared, name) or () if item not in site_mends]
                changes[name] = (*site_mends, *run_mends)
        return with_changes(shared, "data", changes)


def read_site(path: Path) -> SiteOptions:
    """Return a site's options. Relative paths are read from the file's own folder."""
    try:
        tree = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise FedtailError(f"Cannot read the site's configuration {path}: {error}") from None
    tree = migrate.site_file(tree, path)
    for name in ("name", "data", "out"):
        if name not in tree:
            raise FedtailError(f"{path} needs a line for {name}.")
    site = validated(SiteOptions, tree, "site")
    folder = path.resolve().parent
    absolute = {}
    for name in ("data", "test_data", "groups", "dealt", "out", "key", "identity", "ledger"):
        given = getattr(site, name)
        if given:
            absolute[name] = str(folder / Path(given).expanduser())
    return with_changes(site, "site", absolute)
