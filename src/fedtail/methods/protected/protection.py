"""Which methods can run under `--secure` and `--epsilon`.

`--secure` takes every method that needs only totals. It also takes `crepa`, `ci` and `influence`,
which read one number from each site. They then drop no more sites than leave three. With weights
other than the sites' sizes, the class mix that the model states is approximate.

`--secure` refuses personal models, clusters of sites and `pooled`. It also refuses a part of your
own that reads `report`, head gradients or uploads, or that asks only some clients.

`--epsilon` takes only `direct`, which is then the default, has no trees and ignores its options.
"""

from collections.abc import Mapping

from fedtail.config.schema import Privacy
from fedtail.errors import CannotMaskError, FedtailError
from fedtail.methods import registry
from fedtail.methods.intervention.ci import CausalIntervention
from fedtail.methods.intervention.influence import Influence
from fedtail.methods.intervention.random_drop import RandomDrop
from fedtail.methods.learner_part import LearnerPart, part_for
from fedtail.methods.part import Need, Part, overrides
from fedtail.methods.protected.secure_variants import (
    SecureCi,
    SecureCrepa,
    SecureInfluence,
    SecureRandomDrop,
)
from fedtail.methods.weights.crepa import Crepa

_SECURE: dict[type[Part], type[Part]] = {
    Crepa: SecureCrepa,
    CausalIntervention: SecureCi,
    Influence: SecureInfluence,
    RandomDrop: SecureRandomDrop,
}
_NEEDS_OF_EACH: dict[Need, str] = {
    "pooled data": "needs all samples in one place",
    "uploads": "needs each site's own model",
    "head gradient": "needs each site's head gradient",
}


def protected_parts(parts: Mapping[str, Part], privacy: Privacy) -> dict[str, Part]:
    """Return the parts in the form that these options call for, or refuse one with the reason."""
    chosen = dict(parts)
    for name, part in parts.items():
        variant = None
        if privacy.epsilon is not None and name != registry.DEFAULT_WEIGHTS:
            variant = _private_form(part)
            if variant is None:
                raise FedtailError(
                    f"--epsilon cannot go with {name}, since nothing bounds what it sends. It "
                    f"works with --method {registry.DEFAULT_WITHOUT_ROUNDS}."
                )
        elif privacy.secure:
            variant = _SECURE.get(type(part))
            reason = None if variant else _more_than_totals(part)
            if reason is not None:
                raise CannotMaskError(
                    f"--secure shows the server only totals, and {name} {reason}."
                )
        if variant is not None:
            chosen[name] = variant(**dict(part))
    if privacy.epsilon is not None and set(chosen) == {registry.DEFAULT_WEIGHTS}:
        raise FedtailError(
            "--epsilon cannot go with training in rounds, since nothing bounds a trained model. "
            f"It works with --method {registry.DEFAULT_WITHOUT_ROUNDS}."
        )
    return chosen


def _private_form(part: Part) -> type[Part] | None:
    """Return the part whose statistics all declare a sensitivity, if this one has such a form."""
    learner = part.learner.private() if isinstance(part, LearnerPart) else None
    return None if learner is None else part_for(type(learner))


def _more_than_totals(part: Part) -> str | None:
    """Return what a part needs of single sites, if anything."""
    if overrides(type(part), "serve_clusters"):
        return "needs the totals of each cluster, which can show a single site's"
    if part.by_site_disclosures():
        return "needs each site's own answers"
    for need, reason in _NEEDS_OF_EACH.items():
        if need in part.needs():
            return reason
    if overrides(type(part), "report"):
        return "needs each site's report"
    if overrides(type(part), "keeps") or overrides(type(part), "personalise"):
        return "sends each site's personal model"
    return None
