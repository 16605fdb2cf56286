"""The part `with-direct`: a trained network and `direct`'s model, answering together."""

from pydantic import Field
from torch import Tensor, nn

from fedtail.methods.direct.direct_part import FitFromSums
from fedtail.methods.direct.questions import prefixed
from fedtail.methods.part import Need
from fedtail.methods.views import InputForm, Server, Tensors
from fedtail.models.classifier import COMPANION
from fedtail.models.fixed.second_opinion import SecondOpinion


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
        return SecondOpinion(*self.unfitted(form, classes), self.share)

    def serve(self, server: Server) -> Tensors:
        return prefixed(COMPANION, server.state["model"])
