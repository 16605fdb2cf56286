"""`fedtail deploy pin`: a site's owner reads a plan, and approves it."""

import json
from dataclasses import dataclass
from pathlib import Path

import tomlkit

from fedtail import files
from fedtail.config.deployment_options import SiteOptions, read_site
from fedtail.data.read import paths, sources
from fedtail.data.read.reading import Reading
from fedtail.deployment import records
from fedtail.deployment.at_site.conditions import check_agreed, check_protection
from fedtail.deployment.pages.data_protection import planned_document, write_page
from fedtail.deployment.plan import Plan
from fedtail.deployment.signing_keys import read_identity
from fedtail.errors import FedtailError, RefusalError, listing
from fedtail.migrate import SITE_FORMAT
from fedtail.privacy.key_roster import check_cohort, public_text
from fedtail.report.document import Document
from fedtail.spreadsheet import read_csv

_APPROVALS = "approvals.csv"
_HEADER = ("time", "account", "plan", "level", "sites")
_SUBTRACTION = (
    "Totals with and without a site reveal that site's own sums by subtraction, so masks do not "
    "hide {who} from a server that has the results of both."
)


@dataclass(frozen=True)
class Approval:
    """A plan that suits a site's file, and that its owner has yet to approve."""

    path: Path
    site: SiteOptions
    plan: Plan
    #: The plan in words.
    document: Document

    @classmethod
    def of(cls, path: Path, plan_file: Path) -> "Approval":
        """Return the approval to ask for, or refuse a plan that the site could not take part in."""
        site, plan = read_site(path), Plan.read(plan_file)
        if site.name not in plan.sites:
            raise FedtailError(f"{plan_file} is for {listing(plan.sites)}, and not {site.name!r}.")
        if plan.is_masked:
            _check_keys(site, plan, path, plan_file)
        try:
            check_agreed(site, plan.config.data, None)
            # Whether the owner gives up masks is asked once they have read the plan.
            check_protection(site.model_copy(update={"secure": False}), plan.config)
        except RefusalError as error:
            raise FedtailError(f"{site.name} would refuse this plan: {error}.") from None
        return cls(path, site, plan, planned_document(plan, _own_columns(site, plan)))

    def warnings(self) -> list[str]:
        """Return what the owner should know beside the plan."""
        return [*self._doubts_about_privacy(), *self._change_of_sites()]

    def _doubts_about_privacy(self) -> list[str]:
        """Return what a private plan would make of the site's data, and its ledger's balance."""
        site, config = self.site, self.plan.config
        if config.privacy.epsilon is None:
            return []
        if not Path(site.data).exists():
            return [f"{site.data} is not there. Once it is, pin the plan again to check the data."]
        from fedtail.deployment.at_site.ledger import Ledger
        from fedtail.deployment.at_site.private_check import doubts_about_cells, doubts_about_unit

        doubts = [*doubts_about_cells(site, config), *doubts_about_unit(site, config)]
        return [*doubts, Ledger(site).balance()]

    def _change_of_sites(self) -> list[str]:
        """Return what a change of sites since the site's last approval gives away."""
        log = Path(self.site.out, _APPROVALS)
        earlier = read_csv(log) if log.exists() else []
        if not self.plan.is_masked:
            return []
        if earlier:
            changed = sorted(set(json.loads(earlier[-1]["sites"])) ^ set(self.plan.sites))
            if changed:
                cause = f"Since the last approval, {listing(changed)} joined or left."
                return [f"Warning: {cause} {_SUBTRACTION.format(who=listing(changed))}"]
        elif self.site.roster and self.site.roster != self.plan.key_roster.digest:
            cause = "These are not the sites or keys that were pinned before."
            return [f"Warning: {cause} {_SUBTRACTION.format(who='one that joined or left')}"]
        return []

    def check_level(self, by_site: bool) -> None:
        """Refuse a plan without masks, unless the owner agrees to that now or has done so."""
        if self.site.secure and not self.plan.is_masked and not by_site:
            raise FedtailError(
                f"This plan has no masks, so the server would see {self.site.name}'s own sums. "
                "Nothing is approved. If the site's owner accepts that, add --no-secure."
            )

    def pin(self) -> Path:
        """Write the plan's hash into the site's file, log that, and return the officer's page."""
        text = tomlkit.parse(self.path.read_text(encoding="utf-8-sig"))
        for replaced in ("allow", "roster"):
            text.pop(replaced, None)
        text["format"] = SITE_FORMAT
        text["plan"] = self.plan.digest
        text["secure"] = self.plan.is_masked
        is_shared = bool(self.path.stat().st_mode & 0o077)
        files.write(self.path, tomlkit.dumps(text), shared=is_shared)
        out, level = Path(self.site.out), "totals" if self.plan.is_masked else "by site"
        sites = json.dumps(self.plan.sites, ensure_ascii=False)
        row = [records.now(), records.account(), self.plan.digest, level, sites]
        records.append_rows(out / _APPROVALS, _HEADER, [row])
        return write_page(out, self.document)


def _check_keys(site: SiteOptions, plan: Plan, path: Path, plan_file: Path) -> None:
    """Refuse a masked plan that lacks some site's key, or has another for this site."""
    check_cohort(len(plan.sites))
    if plan.keys.keys() != set(plan.sites):
        raise FedtailError(
            f"{plan_file} does not have one key for each site. Ask the operator for the one that "
            "fedtail deploy admit writes once it has every site's key."
        )
    if site.identity is None:
        raise FedtailError(f"{path} needs a line for `identity`. Add it, and run deploy key.")
    if plan.keys[site.name] != public_text(read_identity(Path(site.identity))):
        raise FedtailError(f"{plan_file} does not have this site's key under {site.name!r}.")


def _own_columns(site: SiteOptions, plan: Plan) -> list[str] | None:
    """Return the columns that the site offers, if its file lists them or its table is there."""
    if site.columns is not None:
        return list(site.columns)
    if plan.columns is not None or plan.models or not Path(site.data).exists():
        return None
    reading = Reading(site.data_options(plan.config.data), site=site.name)
    found = paths.find(sources.locate(site.data), reading)
    if not isinstance(found, list):
        return None
    tables = paths.table_roles(found, reading).values()
    return list(dict.fromkeys(column for table in tables for column in table.others))
