"""`with-direct`: the model of `direct`, served beside a trained network."""

from pydantic import Field
from torch import Tensor, nn

from fedtail.direct.learner import UncalibratedDirect
from fedtail.methods.learner_part import FittingPart
from fedtail.methods.part import Need
from fedtail.methods.views import Server, Tensors
from fedtail.models.classifier import COMPANION
from fedtail.models.fixed.second_opinion import SecondOpinion
from fedtail.models.fixed.unfitted import unfitted_modules
from fedtail.models.input_form import InputForm
from fedtail.sums.learner import Learner


class WithDirect(FittingPart):
    """Serve (1 − share)·(the trained network's logits) + share·(those of `direct`).

    `direct` is fitted once, before round one, and training goes on as it would without it. Learned
    and fixed features err on different samples, so their mean can beat both. The share is an option
    and is not fitted: the network has seen every training sample, so their loss would favour it.

    For the same reason the two sets of features do not share one head. The default share was chosen
    on CIFAR-10-LT's validation images. With a network that is much weaker than `direct`, raise it,
    or choose it with `--select`.

    It costs the time and the disclosure of both models. It works under `--secure`, and with any
    part but those that give personal models.

    The part is fedtail's own, so it departs from no source.
    """

    features: int | None = Field(None, ge=1, le=16_384, description="as in direct")
    forest: bool = Field(True, description="as in direct")
    share: float = Field(0.6, gt=0, lt=1, description="weight of direct against the network")

    @property
    def learner(self) -> Learner:
        return UncalibratedDirect(features=self.features, forest=self.forest)

    def needs(self) -> set[Need]:
        return super().needs() | {"shared head"}

    def served_mix(self, mix: Tensor, training_mix: Tensor) -> Tensor:
        return mix.pow(1 - self.share)

    def companion(self, form: InputForm, classes: int) -> nn.Module:
        return SecondOpinion(*unfitted_modules(form, classes), self.share)

    def serve(self, server: Server) -> Tensors:
        return {f"{COMPANION}.{name}": tensor for name, tensor in server.state["model"].items()}
