"""What the server and the sites agree on before round one."""

from typing import Any

from pydantic import BaseModel

from fedtail.config.schema import Config
from fedtail.data.dataset import Form
from fedtail.data.preprocessing import Preprocessing
from fedtail.federation.disclosure import meanings, optional_items, required_items
from fedtail.federation.messages import CATEGORY_NAMES
from fedtail.methods import registry
from fedtail.methods.method import Method, compose
from fedtail.methods.syntax import parse
from fedtail.migrate import FORMAT
from fedtail.models.catalogue import BUILT_IN
from fedtail.models.text_encoder import USUAL_TEXT_MODEL

#: Stands for the data in a deployment's configuration.
SITES = "<sites>"


class Terms(BaseModel, frozen=True):
    """What the server asks for."""

    format: int = FORMAT
    #: Names the run's folder at each site.
    run: str
    config: Config
    #: The classes that too few patients have, as any site spells them.
    left_out: tuple[str, ...] = ()

    def method(self) -> Method:
        """Return the method. This imports any outside parts."""
        settings = {key: value for key, value in self.config.flat().items() if value is not None}
        return compose(self.config.method, settings)


class JobTerms(Terms, frozen=True):
    """The terms with what the server has learned from the sites. A site stores them."""

    form: Form
    preprocessing: Preprocessing
    classes: tuple[str, ...]
    sizes: dict[str, int]
    #: The tally of all sites, if the method needs class counts.
    counts: tuple[int, ...] | None
    #: The optional items that every site allows.
    allowed: tuple[str, ...] = ()
    #: The server's `pretrained_digests`.
    pretrained: dict[str, str] = {}
    #: Whether any site found samples that belong together.
    grouped: bool = False


def outside_code(config: Config) -> list[str]:
    """Return the parts and models that a site would have to import or download."""
    parts = {*config.parts, *(name for name, _ in parse(config.method))}
    outside_parts = parts - {*registry.BUILT_IN, *registry.RECIPES}
    outside_model = {config.model.name} - set(BUILT_IN)
    if config.data.text:
        outside_model.add(config.data.text_model or USUAL_TEXT_MODEL)
    return sorted(outside_parts | outside_model)


def consent_for(method: Method, config: Config) -> dict[str, Any]:
    """Return the entries of a site that agrees to all this run can use, and to no less privacy."""
    allow = [*required_items(method, config.data), *optional_items(method)]
    entries: dict[str, Any] = {"allow": allow, "code": outside_code(config)}
    if method.secure:
        entries["secure"] = True
    if method.secure and not method.private:
        allow.append(CATEGORY_NAMES)
    if method.private:
        entries["epsilon_limit"] = config.privacy.epsilon
        entries["delta"] = config.privacy.delta_in_force
    if method.private and config.data.named_group is not None:
        entries["group_column"] = config.data.named_group
    return entries


def explained_items(method: Method) -> dict[str, str]:
    """Return the comment that a site's file has on each item."""
    optional = optional_items(method)
    return {
        item: f"{'Optional' if item in optional else 'Needed'}: {meaning}."
        for item, meaning in meanings(method).items()
    }
