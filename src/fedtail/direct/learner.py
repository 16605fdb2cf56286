"""The learner `direct`: its options, the statistics that it asks for, and its modules."""

from collections.abc import Sequence
from typing import ClassVar

from pydantic import Field

from fedtail.direct.feature_moments import FeatureSums
from fedtail.direct.features.patch_filters import ClusterSums, PatchMoments
from fedtail.direct.features.patch_layers import LayerClusterSums, LayerMoments, has_two_layers
from fedtail.direct.features.quantile_bins import Histograms
from fedtail.direct.features.random_units import GradientProducts, Spread
from fedtail.direct.features.screening import ColumnSums
from fedtail.direct.features.signal_kernels import ResponsePowers
from fedtail.direct.fit import Source, fit_direct
from fedtail.direct.head_blend import BlendLosses
from fedtail.direct.labels.held_out_labels import LabelDerivatives, ScoreProducts
from fedtail.direct.linear_heads import PenaltyLosses
from fedtail.direct.patient_counts import BinPatients
from fedtail.direct.risk_calibration import RiskSums
from fedtail.direct.row_samples import Repeats, Strata
from fedtail.direct.table_fit import is_screened
from fedtail.direct.trees.gradient_sums import GradientSums
from fedtail.errors import FedtailError
from fedtail.models.class_names import NEEDS
from fedtail.models.classifier import Classifier
from fedtail.models.fixed.unfitted import unfitted_modules
from fedtail.seeds import generator
from fedtail.sums.arguments import in_precision
from fedtail.sums.federation import Federation
from fedtail.sums.learner import Learner, Model
from fedtail.sums.schema import Schema
from fedtail.sums.statistic import Statistic, Tensors
from fedtail.sums.steps import carry_out


class Direct(Learner):
    """Fit the model that pooled rows would give, from sums over clients and with nothing to tune.

    Inputs pass through fixed features: random units for a table, filters of patches for images, and
    random kernels for signals. Linear heads are solved from the features' moments, and a table
    also gets boosted trees, grown from summed gradients. Penalties, the trees' size and the blend
    of the heads are chosen from summed held-out losses, with groups kept whole. The last blend is
    fitted for the quality of the risks.

    Under a frozen image-text backbone or a text encoder, one more head is made from the classes'
    names, or from their descriptions in `--class-names`. Held-out loss sets its weight too. A
    described class with no training sample gets the probability that this head alone gives it.

    The method is fedtail's own. Each of its modules names the work that it builds on.

    Options about training are ignored, with a notice. The run's folder records one round, so its
    scores `settled` and `best` equal `final`. `direct+local` fits each client alone, and
    `direct+pooled` gives the same model as `direct`.
    """

    #: Whether the blended logits are then calibrated as risks.
    calibrates: ClassVar[bool] = True
    reads_class_names: ClassVar[bool] = True

    features: int | None = Field(
        None, ge=1, le=16_384, description="about how many fixed features; none suits the data"
    )
    forest: bool = Field(True, description="whether a table also gets boosted trees")
    only: Source | None = Field(
        None,
        description="`names` uses only the head made from the classes' names, and `samples` leaves "
        "that head out; none blends both",
    )

    def check(self, schema: Schema) -> None:
        if self.only == "names" and schema.names is None:
            raise FedtailError(f"direct(only=names) has no model that reads the names. {NEEDS}")

    def supports_multi_label(self) -> bool:
        return True

    def private(self) -> Learner:
        from fedtail.direct.private import PrivateDirect

        return PrivateDirect(features=self.features, forest=self.forest)

    def statistics(self, schema: Schema) -> Sequence[type[Statistic]]:
        form, several = schema.inputs, schema.target.multi_label
        is_table = form.kind == "table"
        has_bins = is_table and (any(form.numeric) or bool(form.blocks))
        asked: dict[type[Statistic], bool] = {
            Strata: several,
            Repeats: True,
            ColumnSums: is_table and is_screened(form),
            Histograms: has_bins,
            BinPatients: has_bins and form.grouped,
            Spread: is_table,
            PatchMoments: form.kind == "image",
            ClusterSums: form.kind == "image",
            LayerMoments: has_two_layers(schema),
            LayerClusterSums: has_two_layers(schema),
            ResponsePowers: form.kind == "signal",
            FeatureSums: True,
            PenaltyLosses: is_table or not several,
            GradientProducts: is_table,
            GradientSums: is_table and self.forest,
            BlendLosses: not several and form.kind != "image",
            RiskSums: not several and self._calibrates(schema),
            ScoreProducts: several,
            LabelDerivatives: several,
        }
        return [kind for kind, is_asked in asked.items() if is_asked]

    def network(self, schema: Schema) -> Classifier:
        return Classifier(*unfitted_modules(schema.inputs, len(schema.target)), features=0)

    def fit(self, federation: Federation, schema: Schema) -> Model:
        def exchange(statistics: Sequence[Statistic]) -> list[Tensors]:
            # The server computes in double precision, and sites in that of the model.
            return federation.sum(*(in_precision(each, schema.dtype) for each in statistics))

        rng = generator(federation.seed, "before rounds", "direct", 0)
        steps = fit_direct(
            schema,
            rng,
            federation.allows,
            federation.warn,
            self.features,
            self.forest,
            self._calibrates(schema),
            self.only,
        )
        tensors, risks = in_precision(carry_out(steps, exchange), schema.dtype)
        return Model(schema, tensors, schema.target.balanced_mix, held_out_risks=risks)

    def _calibrates(self, schema: Schema) -> bool:
        # With one label, that step also gives a table's trees their weight.
        has_trees = self.forest and schema.inputs.kind == "table"
        return self.calibrates or (has_trees and not schema.target.multi_label)


class UncalibratedDirect(Direct):
    """`direct` for mixing with a trained network's logits. It calibrates only to weigh trees."""

    calibrates: ClassVar[bool] = False
