"""What a site works out for itself, or checks, in the terms that a server sends."""

from fedtail.agreement.declared import declared_scaling
from fedtail.config.declared import read_schema
from fedtail.config.schema import Config
from fedtail.data import declaring
from fedtail.data.dataset import Form
from fedtail.data.split.assignment import Split
from fedtail.deployment.plan import Plan
from fedtail.deployment.terms import JobTerms
from fedtail.errors import RefusalError
from fedtail.models.network import Network


def form_to_read(config: Config, told: Form | None) -> Form | None:
    """Return the form that the samples must take. A private run's follows from its schema."""
    if config.privacy.declared is None:
        return told
    return declaring.form_of(read_schema(config.privacy.declared))


def private_terms(told: JobTerms, network: Network) -> JobTerms:
    """Return a private run's terms, in which the schema decides all that touches a row."""
    assert told.config.privacy.declared is not None
    schema = read_schema(told.config.privacy.declared)
    from_schema = {
        "form": declaring.form_of(schema),
        "preprocessing": declared_scaling(schema, network),
        "classes": schema.classes,
        "left_out": (),
        "grouped": False,
        "has_minimum": False,
    }
    return told.model_copy(update=from_schema)


def check_sizes(terms: JobTerms, plan: Plan | None, site: str, split: Split) -> None:
    """Refuse a masked run that misstates its sites, or this site's number of training samples.

    The floor on weights goes by the sizes. All sites sign the same terms, so each checks its own.
    """
    if plan is not None and sorted(terms.sizes) != sorted(plan.sites):
        raise RefusalError("the run's sites are not those of the plan")
    if terms.sizes.get(site) != len(split.shards.get(site, ())):
        raise RefusalError("the run does not have its true number of training samples")
