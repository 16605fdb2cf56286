"""Whether a site's owner has approved a run, and which items may then leave."""

from collections.abc import Mapping

from fedtail.config.deployment_options import SiteOptions
from fedtail.config.schema import Config
from fedtail.deployment.consent import planned_item
from fedtail.deployment.plan import Plan, shortened
from fedtail.errors import RefusalError
from fedtail.sums.policy import Disclosure

_HOW = "Its owner must read the server's roster.json, and approve it with fedtail deploy pin"


def check_approved(site: SiteOptions, plan: Plan | None, config: Config) -> None:
    """Refuse a run unless its plan is the pinned one, and its options are the plan's.

    A file with an `allow` list and no plan approves any run that keeps to the list. That does not
    extend to a private run, where the schema decides what a reply or a failure shows, or to an
    evaluation, where the model does.
    """
    is_private, is_evaluation = config.privacy.epsilon is not None, bool(plan and plan.models)
    if is_private and is_evaluation:
        raise RefusalError("an evaluation's sums are exact, so no ε covers them")
    if site.plan is None:
        if site.allow is None or is_private or is_evaluation:
            raise RefusalError(f"it has approved no plan. {_HOW}")
        return
    if plan is None or plan.digest != site.plan:
        raise RefusalError(f"it has approved another plan, {shortened(site.plan)}. {_HOW}")
    if site.name not in plan.sites or not plan.covers(config):
        raise RefusalError("the run is not the one in the plan that it has approved")


def allowed_items(site: SiteOptions, plan: Plan | None, disclosure: Disclosure) -> list[str]:
    """Return the names of the items that may leave, for a run that `check_approved` has passed.

    The server wrote the plan's words. So an item of this disclosure counts as approved only if
    those are the words that the site's own fedtail has for it.
    """
    if site.plan is None or plan is None:
        return list(site.allow or ())
    own_words = {item.name: planned_item(item) for item in disclosure.items.values()}
    allowed = []
    for item in plan.items:
        as_approved = item.model_copy(update={"only_for": ""})
        is_as_described = own_words.get(item.name, as_approved) == as_approved
        if is_as_described and (site.allow is None or item.name in site.allow):
            allowed.append(item.name)
    return allowed


def check_pretrained(plan: Plan | None, digests: Mapping[str, str]) -> None:
    """Refuse a run if the site's copy of a pretrained model is not the one in the plan."""
    for what, digest in digests.items():
        if plan is not None and plan.pretrained.get(what) != digest:
            raise RefusalError(f"its {what} has the name of the server's, but other files")


def pinned_roster(site: SiteOptions, plan: Plan | None) -> str | None:
    """Return the hash of the signing keys among which the site has agreed to mask."""
    if site.plan is None or plan is None:
        return site.roster
    return plan.key_roster.digest
