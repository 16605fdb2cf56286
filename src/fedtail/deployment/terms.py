"""What the server and the sites agree on before round one."""

from pydantic import BaseModel

from fedtail.config.schema import Config
from fedtail.data.dataset import Form
from fedtail.data.preprocessing import Preprocessing
from fedtail.methods import registry
from fedtail.methods.method import Method, compose
from fedtail.methods.syntax import parse
from fedtail.methods.taught import Taught
from fedtail.migrate import FORMAT
from fedtail.models.catalogue import BUILT_IN
from fedtail.models.teacher import USUAL_TEACHER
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
    #: Whether any site found samples that belong together.
    grouped: bool = False
    #: As in `Schema`.
    groups_only_in_test: bool = False
    #: Whether any site has a minimum count, which sums over a few groups would fall below.
    has_minimum: bool = False


def outside_code(config: Config) -> list[str]:
    """Return the parts and models that a site would have to import or download."""
    parts = {*config.parts, *(name for name, _ in parse(config.method))}
    outside_parts = parts - {*registry.BUILT_IN, *registry.RECIPES}
    outside_model = {config.model.name} - set(BUILT_IN)
    if config.data.text:
        outside_model.add(config.data.text_model or USUAL_TEXT_MODEL)
    for name, in_place in parse(config.method):
        if name in registry.BUILT_IN and issubclass(registry.BUILT_IN[name], Taught):
            options = config.parts.get(name, {}) | in_place
            outside_model.add(str(options.get("teacher") or USUAL_TEACHER))
    return sorted(outside_parts | outside_model)
