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
    """A site's own file. Nothing in it can be set by the server."""

    name: str = Field(min_length=1)
    data: str
    test_data: str | None = None
    #: A `.npy` file with a whole number for each sample's group, in place of the group column.
    groups: str | None = None
    #: In a rehearsal, a `.npz` file with what the simulation decided for its samples.
    dealt: str | None = None
    #: In the rehearsal of an evaluation: whether `data` has the other sites' rows too, and any
    #: column that says whose each row is.
    shares_data: bool = False
    client_column: str | None = None
    #: The folder for its state, its logs and its per-sample files.
    out: str
    #: The label that a run must have, and the only columns that it may use.
    label: str | None = None
    columns: Names | None = None
    #: Columns of free text, which a run may only encode or ignore.
    text: Names = ()
    #: No class or category with fewer samples is described.
    min_count: Count | None = None
    #: For `deploy site`: the server's address, the certificate that vouches for it, and the
    #: site's private key. Without a certificate, it trusts the public authorities.
    server: str | None = None
    authority: str | None = None
    key: str | None = None
    #: The SHA-256 of the one plan that its owner has approved.
    plan: Annotated[str | None, AfterValidator(lambda text: text or None)] = None
    #: Whether it refuses a run without masks, and its private signing key for one that has them.
    secure: bool = True
    identity: str | None = None
    #: In place of a plan: the items that may leave in any run, and the SHA-256 of the signing keys
    #: among which it masks. Beside a plan, the list limits that too.
    allow: Names | None = None
    roster: str | None = None
    #: The most ε that all its runs may add up to at this δ. With a limit, every run needs an ε.
    epsilon_limit: Epsilon | None = None
    delta: Delta | None = None
    #: The file of all that runs have spent on these patients. Unset, it lies beside the data.
    ledger: str | None = None
    #: The column whose rows a private run must protect together.
    group_column: str | None = None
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
    label_separator: str | None = Field(None, min_length=1)
    #: As in `data`. They come before any that the server gives.
    rename: Names = ()
    missing: Names = ()
    map: Names = ()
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
