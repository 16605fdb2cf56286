"""`Learner`, which fits a model from totals, and `Model`, which it returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar

from fedtail.config.schema import Options
from fedtail.data.dataset import Array
from fedtail.models.classifier import Classifier
from fedtail.scoring.calibration.recalibration import Recalibration
from fedtail.scoring.coefficients import Regression
from fedtail.sums.cluster_models import ClusterModels
from fedtail.sums.loaded_model import LoadedModel
from fedtail.sums.schema import Schema
from fedtail.sums.site import Holdings
from fedtail.sums.statistic import Item, Statistic, Tensors

if TYPE_CHECKING:
    from fedtail.direct.held_out_risks import BlendRisks, LabelRisks
    from fedtail.sums.federation import Federation


@dataclass(frozen=True)
class Model:
    """A fitted model. Its file describes its modules, so it opens without its learner."""

    schema: Schema
    #: The state of the learner's `network`, by names such as "head.weight".
    tensors: Tensors
    #: The decision rule: the class shares that its logits assume. The largest logit is the answer,
    #: and Bayes' rule moves the logits to risks. `schema.target.balanced_mix` treats all classes as
    #: equally important. Where sites have only models of their own, each has a row.
    class_mix: Array
    #: The tensors of the sites' own models, stacked in the schema's order. Often there are none.
    personal: Tensors = field(default_factory=dict)
    #: What gives training rows their risks from fits that did not see them, if the learner has it.
    held_out_risks: "BlendRisks | LabelRisks | None" = None
    #: If it is a regression: its coefficients in the inputs' own units.
    regression: Regression | None = None
    #: Where sites are in clusters: those, and their models.
    clusters: ClusterModels | None = None
    #: For a trained network: what corrects its risks, and leaves its decisions as they are.
    risk_correction: Recalibration | None = None

    @property
    def class_mixes(self) -> Array:
        """The class mix as (model, class), also where there is only one."""
        return self.class_mix.reshape(-1, len(self.schema.target))


class Learner(Options):
    """A way to fit a model from statistics. Annotated attributes are its options."""

    #: The precision of its inputs and its model, unless the run names one.
    precision: ClassVar[str] = "float32"
    #: Whether it uses `schema.names` where the schema has them.
    reads_class_names: ClassVar[bool] = False

    def statistics(self, schema: Schema) -> Sequence[type[Statistic]]:
        """Return every kind of statistic that `fit` asks for, on data with this schema."""
        raise NotImplementedError

    def check(self, schema: Schema) -> None:
        """Refuse data that it cannot fit, before any site is asked."""

    def network(self, schema: Schema) -> Classifier:
        """Return the unfitted modules. Their buffers take the shapes of the model's tensors."""
        raise NotImplementedError

    def fit(self, federation: "Federation", schema: Schema) -> Model:
        """Return the model. The same totals must lead to the same questions, so that it resumes."""
        raise NotImplementedError

    def supports_multi_label(self) -> bool:
        """Return whether it also works where a sample may have several labels, or none."""
        return False

    def private(self) -> "Learner | None":
        """Return the learner to use under `--epsilon`, if there is one."""
        return None

    def loaded(self, holdings: Holdings) -> LoadedModel:
        """Return what holds its models at a site."""
        return LoadedModel(holdings, self.network(holdings.schema))

    def items(self, schema: Schema, name: str) -> dict[str, Item]:
        """Return what it discloses, by the statistics' own names. Sites see `name` in front."""
        return {
            item.name: replace(item, name=f"{name}: {item.name}")
            for kind in self.statistics(schema)
            for item in kind.disclosed(schema)
        }
