"""What has been spent of ε on a body of data. A release is charged before it leaves.

The ledger is the data's own path with `.ledger.json` added, unless the site's file names a
`ledger`. So every study of that data finds the same one. Each study keeps a copy in
`out/ledger.json`, whose charges count too, so that they outlast a move of the data.

Runs are composed as Gaussian releases, so their total is less than the sum of their ε. The ledger
counts each run's stated ε, and `deploy check` also shows the total if all other sites collude.

For a private run, `deploy init` writes an `epsilon_limit` that allows that one run. A site that
agrees to more runs raises its own limit. No site is charged until all have read their data. A run
that stops resumes at no further cost, so do not delete its folder.
"""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel

from fedtail import files, migrate
from fedtail.config.deployment_options import SiteOptions
from fedtail.config.schema import USUAL_DELTA
from fedtail.deployment import wire
from fedtail.deployment.terms import Terms
from fedtail.deployment.wire import Response
from fedtail.errors import FedtailError, RefusalError
from fedtail.migrate import FORMAT
from fedtail.privacy.accounting import Budget, spent
from fedtail.privacy.key_roster import FEWEST_SITES
from fedtail.sums.arguments import digest_of
from fedtail.sums.guard import Work
from fedtail.sums.noise import budget_of, check_bounded, noised, share_of
from fedtail.sums.statistic import Reply, Statistic

LEDGER = "ledger.json"
#: Finding σ from ε and back is exact only to this share.
_ROUNDING = 1e-6


class Charge(BaseModel):
    """One run. Its first release is charged for all three."""

    #: When the run began, in UTC.
    time: str
    #: The column whose rows were protected together, or null if each row was protected alone.
    unit: str | None
    #: The run's ε.
    epsilon: float
    #: The run's δ.
    delta: float
    #: The standard deviation of the noise that gives that guarantee. The ε of all runs together is
    #: worked out from these.
    sigma: float
    #: The standard deviation of the noise that this site added itself.
    own_sigma: float
    #: A hash of the run's options.
    options: str
    #: A hash of each request that has been answered.
    releases: dict[str, str] = {}
    #: The share of the budget that those have taken, on each side of the split.
    shares: dict[str, float] = {}


class _Book(BaseModel):
    format: int = FORMAT
    runs: dict[str, Charge] = {}


class Ledger:
    def __init__(self, site: SiteOptions) -> None:
        self._site = site
        self._path = Path(site.ledger or f"{Path(site.data).resolve()}.{LEDGER}")
        self._copy = Path(site.out, LEDGER)
        self._delta = site.delta or USUAL_DELTA

    def balance(self) -> str:
        """Return a sentence on what has been spent."""
        try:
            with self._opened() as book:
                charges = book.runs.values()
        except RefusalError as error:
            raise FedtailError(f"Cannot use {self._path}: {error}.") from None
        used = spent((charge.sigma for charge in charges), self._delta)
        alone = spent((charge.own_sigma for charge in charges), self._delta)
        limit = "no limit" if self._site.epsilon_limit is None else f"{self._site.epsilon_limit:g}"
        return (
            f"Its ledger {self._path} has ε = {used:.3g} spent at δ = {self._delta:g}, against "
            f"{limit}. If all other sites collude, that is {alone:.3g}."
        )

    def check(self, run: str, charge: Charge) -> None:
        """Refuse a run that would pass the limit. Nothing is charged."""
        with self._opened() as book:
            book.runs.setdefault(run, charge)
            self._check_limit(book)

    def release(
        self, run: str, charge: Charge, request: Statistic, with_noise: Callable[[], Reply]
    ) -> Reply:
        """Return a release. Its noise is drawn once, and any retry gets the stored values."""
        path = Path(self._site.out, run, f"released-{files.slug(request.name)}.safetensors")
        digest = digest_of(request)
        with self._opened() as book:
            entry = book.runs.setdefault(run, charge)
            if (entry.options, entry.own_sigma) != (charge.options, charge.own_sigma):
                raise RefusalError("it has released values for this run under other options")
            if request.name in entry.releases:
                if entry.releases[request.name] != digest or not path.exists():
                    raise RefusalError(f"it has made this run's one release for {request.name}")
                return wire.decode(Response, path.read_bytes()).replies[0]
            self._check_limit(book)
            taken = entry.shares.get(request.budget_side, 0.0) + share_of(request)
            if taken > 1 + _ROUNDING:
                raise RefusalError(f"{request.name} would take more than the run's budget has left")
            reply = with_noise()
            files.make_folder(self._copy.parent)
            files.make_folder(path.parent)
            files.write(path, wire.encode(Response(self._site.name, None, [reply])))
            files.sync_folder(path.parent)
            entry.releases[request.name] = digest
            entry.shares[request.budget_side] = taken
            for kept in (self._path, self._copy):
                _write(kept, book)
        return reply

    @contextmanager
    def _opened(self) -> Iterator[_Book]:
        """Lock the ledger and yield it, once it has every charge that this study's copy has."""
        with ExitStack() as stack:
            try:
                stack.enter_context(FileLock(f"{self._path}.lock", mode=0o600))
                book = _read(self._path)
                for run, charge in _read(self._copy).runs.items():
                    book.runs.setdefault(run, charge)
                _write(self._path, book)
            except OSError as error:
                raise RefusalError(
                    f"its privacy ledger cannot be written ({error.strerror}). The site's file "
                    "must name a writable `ledger`, the same in every study of these patients"
                ) from None
            yield book

    def _check_limit(self, book: _Book) -> None:
        limit = self._site.epsilon_limit
        total = spent((charge.sigma for charge in book.runs.values()), self._delta)
        if limit is not None and total > limit * (1 + _ROUNDING):
            raise RefusalError(
                f"this run would take its ε to {total:.3g}, and its `epsilon_limit` is {limit:g}"
            )


def _read(path: Path) -> _Book:
    if not path.exists():
        return _Book()
    try:
        return _Book.model_validate(migrate.readable(json.loads(path.read_bytes()), path))
    except (ValueError, AttributeError):
        raise FedtailError(f"The ledger {path} is damaged. Restore it.") from None


def _write(path: Path, book: _Book) -> None:
    files.write_json(path, book.model_dump())
    files.sync_folder(path.parent)


def charge_for(budget: Budget, unit: str | None, options: str) -> Charge:
    """Return the entry of a run that begins now."""
    return Charge(
        time=datetime.now(UTC).isoformat(timespec="seconds"),
        unit=unit,
        epsilon=budget.epsilon,
        delta=budget.delta,
        sigma=budget.sigma,
        own_sigma=budget.at_site,
        options=options,
    )


@dataclass(frozen=True)
class ChargedNoise:
    """A real site's noise. It comes from the system, and each release is charged to the ledger."""

    site: SiteOptions
    terms: Terms

    def check_limit(self) -> None:
        """Refuse a run that the ledger has no room for. The limit goes by σ, whatever the sites."""
        Ledger(self.site).check(self.terms.run, self._charge(FEWEST_SITES))

    def release(self, statistic: Statistic, work: Work, sites: int) -> Reply:
        check_bounded(statistic)
        budget = budget_of(self.terms.config.privacy, sites)
        return Ledger(self.site).release(
            self.terms.run,
            self._charge(sites),
            statistic,
            lambda: noised(statistic, work(statistic), budget, os.urandom(32)),
        )

    def _charge(self, sites: int) -> Charge:
        config = self.terms.config
        budget = budget_of(config.privacy, sites)
        return charge_for(budget, config.data.named_group, files.digest(config.flat()))
