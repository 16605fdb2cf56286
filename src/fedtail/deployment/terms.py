"""What the server and the sites agree on before round one."""

from typing import Any

from pydantic import BaseModel

from fedtail.config.schema import FORMAT, Config
from fedtail.data.dataset import Form
from fedtail.data.preprocessing import Preprocessing
from fedtail.methods import registry
from fedtail.methods.method import Method, compose
from fedtail.methods.syntax import parse
from fedtail.models.catalogue import BUILT_IN

#: Stands for the data in a deployment's configuration.
SITES = "<sites>"
CLASS_COUNTS, HEAD_GRADIENT, PERSONAL = "class counts", "head gradient", "personal tensors"


class Terms(BaseModel, frozen=True):
    """What the server asks for. The plan adds what it then learns from the sites."""

    format: int = FORMAT
    #: Names the run's folder at each site.
    run: str
    config: Config

    def method(self) -> Method:
        flat = self.config.flat()
        return compose(self.config.method, {k: v for k, v in flat.items() if v is not None})

    def outside_code(self) -> list[str]:
        """The parts and models that a site would have to import or download."""
        parts = {*self.config.parts, *(name for name, _ in parse(self.config.method))}
        model = {self.config.model.name} - set(BUILT_IN)
        return sorted(parts - {*registry.BUILT_IN, *registry.RECIPES} | model)


class JobTerms(Terms, frozen=True):
    form: Form
    preprocessing: Preprocessing
    classes: tuple[str, ...]
    sizes: dict[str, int]
    #: Summed over sites, if the method needs them.
    counts: tuple[int, ...] | None


def needed(method: Method, config: Config) -> list[str]:
    """The entries that a site's `allow` must have for this method."""
    counted = method.needing("tail") and list(config.data.tail) == ["few"]
    usual: dict[str, Any] = {
        CLASS_COUNTS: counted or method.needing("class counts"),
        HEAD_GRADIENT: method.needing("head gradient"),
        PERSONAL: method.using("keeps"),
    }
    own = [f"{name}: {key}" for name, part in method.parts.items() for key in part.discloses()]
    return [*(item for item, used in usual.items() if used), *own]
