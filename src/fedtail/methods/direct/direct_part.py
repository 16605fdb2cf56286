"""The parts `direct` and `with-direct`: a model fitted from sums, alone or beside a network."""

from collections.abc import Mapping

import torch
from pydantic import Field
from torch import Tensor, nn

from fedtail.methods.direct.direct_fit import HISTOGRAMS, SPLIT_COUNTS, fit_direct
from fedtail.methods.direct.feature_moments import answer_moments
from fedtail.methods.direct.features.patch_filters import answer_clusters, answer_patches
from fedtail.methods.direct.features.quantile_bins import answer_histograms
from fedtail.methods.direct.features.random_units import answer_gradients, answer_spread
from fedtail.methods.direct.features.signal_kernels import answer_responses
from fedtail.methods.direct.forest_counts import answer_splits
from fedtail.methods.direct.head_blend import answer_blends
from fedtail.methods.direct.labels.label_blend import answer_newton, answer_scores
from fedtail.methods.direct.labels.label_forest import answer_leaves
from fedtail.methods.direct.linear_heads import answer_penalties
from fedtail.methods.direct.patient_counts import PATIENT_COUNTS, answer_patients
from fedtail.methods.direct.questions import Named, prefixed, under
from fedtail.methods.direct.risk_calibration import RISK_SUMS, answer_risks
from fedtail.methods.direct.row_samples import answer_repeats, answer_strata
from fedtail.methods.part import Need, Part
from fedtail.methods.views import Client, Server, Tensors
from fedtail.models.classifier import COMPANION, HEAD_WEIGHT
from fedtail.models.fixed.second_opinion import SecondOpinion
from fedtail.models.fixed.unfitted import unfitted_modules
from fedtail.models.input_form import InputForm

_ANSWERS = {
    "repeats": answer_repeats,
    "histograms": answer_histograms,
    "spread": answer_spread,
    "patches": answer_patches,
    "clusters": answer_clusters,
    "responses": answer_responses,
    "moments": answer_moments,
    "penalties": answer_penalties,
    "gradients": answer_gradients,
    "splits": answer_splits,
    "patients": answer_patients,
    "blends": answer_blends,
    "risks": answer_risks,
    "strata": answer_strata,
    "scores": answer_scores,
    "leaves": answer_leaves,
    "newton": answer_newton,
}


class FitFromSums(Part):
    """The fit before round one, and the clients' answers to it."""

    slot = "whole model"

    features: int | None = Field(
        None, ge=1, le=16_384, description="about how many fixed features; none suits the data"
    )
    forest: bool = Field(True, description="whether a table also gets a forest")

    def supports_multi_label(self) -> bool:
        return True

    def balances(self) -> bool:
        return True

    def needs(self) -> set[Need]:
        return {"class counts"}

    def discloses(self) -> Mapping[str, str]:
        return {
            "repeat_signs": "for each class, summed bits of its samples' hashes",
            HISTOGRAMS: "for a table, fine histograms of its numbers, which can show single values",
            "spread": "for a table, the sums of its encoded columns and of their squares",
            "patch_moments": "for images, one second-moment matrix of their patches",
            "cluster_sums": "for images, a weighted sum of the patches nearest to each filter",
            "response_powers": "for signals, their summed squared responses to random kernels",
            "fold_counts": "its class counts, by fold if there are groups",
            "class_sums": "each class's summed features, which for a lone sample are that sample's",
            "moments": "second-moment matrices of its features, which can reveal a few samples",
            "penalty_losses": "its summed held-out loss for each penalty and temperature",
            "gradient_products": "for a table, one second-moment matrix of the scores' gradients",
            SPLIT_COUNTS: "for a table, its class counts at the forest's splits, which can be 1",
            PATIENT_COUNTS: "for a table with groups, its rows in each bin and leaf, by a hash of "
            "the group",
            "blend_losses": "its summed held-out loss for each blend of heads",
            "label_sums": "with several labels, the summed features of each one's cases and others",
            "score_moments": "with several labels, summed products of each one's held-out scores",
        }

    def sample_counts(self) -> set[str]:
        return {"fold_counts"}

    def optional_disclosures(self) -> set[str]:
        return {HISTOGRAMS, SPLIT_COUNTS, PATIENT_COUNTS}

    def before_rounds(self, server: Server) -> None:
        task = server.task
        assert task.counts is not None
        precision = server.model[HEAD_WEIGHT].dtype

        def query(announced: Named) -> Named:
            return server.query(_rounded(announced, precision))

        model = fit_direct(
            query,
            task.counts,
            task.form,
            server.rng,
            server.withheld,
            server.warn,
            self.features,
            self.forest,
            task.others,
            calibrates=RISK_SUMS in self.discloses(),
        )
        server.state["model"] = _rounded(model, precision)

    @torch.no_grad()
    def answer(self, client: Client) -> Tensors:
        answers: Tensors = {}
        for question, answer in _ANSWERS.items():
            asked = under(question, client.announced)
            if asked:
                answers |= answer(client, asked)
        return answers


class Direct(FitFromSums):
    """Fit the model that pooled rows would give, from sums over clients and with nothing to tune.

    Inputs pass through fixed features: random units for a table, filters of patches for images, and
    random kernels for signals. Linear heads are solved from the features' moments, and a table
    also gets a forest grown from counts. Penalties, temperatures and the blend of the heads are
    chosen from summed held-out losses, with groups kept whole. The same held-out scores then
    calibrate the risks.

    The part is fedtail's own. Each of its modules names the work that it builds on.
    """

    def discloses(self) -> Mapping[str, str]:
        calibration = {RISK_SUMS: "its held-out risks and their products, summed by class"}
        return {**super().discloses(), **calibration}

    def optional_disclosures(self) -> set[str]:
        return super().optional_disclosures() | {RISK_SUMS}

    def trains_in_rounds(self) -> bool:
        return False

    def whole_model(self, form: InputForm, classes: int) -> tuple[nn.Module, nn.Module]:
        return unfitted_modules(form, classes)

    def serve(self, server: Server) -> Tensors:
        return dict(server.state["model"])


class WithDirect(FitFromSums):
    """Serve (1 − share)·(the trained network's logits) + share·(those of `direct`).

    `direct` is fitted once, before round one, and training goes on as it would without it. Learned
    and fixed features err on different samples, so their mean can beat both. The share is an option
    and is not fitted: the network has seen every training sample, so their loss would favour it.

    The part is fedtail's own, so it departs from no source.
    """

    share: float = Field(0.6, gt=0, lt=1, description="weight of direct against the network")

    def needs(self) -> set[Need]:
        return super().needs() | {"shared head"}

    def served_mix(self, mix: Tensor, training_mix: Tensor) -> Tensor:
        return mix.pow(1 - self.share)

    def companion(self, form: InputForm, classes: int) -> nn.Module:
        return SecondOpinion(*unfitted_modules(form, classes), self.share)

    def serve(self, server: Server) -> Tensors:
        return prefixed(COMPANION, server.state["model"])


def _rounded(tensors: Named, precision: torch.dtype) -> Tensors:
    """Return tensors in the precision that clients compute in. The server's is always double."""
    return {
        name: tensor.to(precision) if tensor.is_floating_point() else tensor
        for name, tensor in tensors.items()
    }
