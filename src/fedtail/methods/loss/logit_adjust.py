"""Logit adjustment (Menon et al., 2021) with the federation's class shares."""

from pydantic import Field
from torch import Tensor

from fedtail.methods.losses import cross_entropy
from fedtail.methods.part import Need, Part
from fedtail.methods.views import Server, Step, Tensors


class LogitAdjust(Part):
    """Let the global class shares explain the imbalance, so that the model need not.

    Trains on z_j + τ·ln π_j and predicts with z, where π_j is class j's share of all clients'
    samples. Its probabilities then assume the class mix π^(1 − τ). With several labels, π_j is
    label j's odds among the samples where it is known.

    Departure: a class with no sample counts as half of one, which keeps it finite.

    The method `fedtail` sets τ a little above 1, which makes up for the rare classes being
    overfitted. Its parts and their options were chosen on the benchmarks' validation data, apart
    from CIFAR-100, and on the pooling study's tuning tables.
    """

    slot = "loss"

    tau: float = Field(1.0, ge=0, description="τ, the strength of the correction")

    def supports_multi_label(self) -> bool:
        return True

    def needs(self) -> set[Need]:
        return {"class counts"}

    def balances(self) -> bool:
        return self.tau > 0

    def served_mix(self, mix: Tensor, training_mix: Tensor) -> Tensor:
        return mix / training_mix.pow(self.tau)

    def announce(self, server: Server) -> Tensors:
        assert server.task.counts is not None
        counts = server.task.counts.float().clamp_min(0.5)
        if server.task.multi_label:
            assert server.task.others is not None
            return {"shares": counts / server.task.others.clamp_min(0.5)}
        return {"shares": counts / counts.sum()}

    def loss(self, step: Step, state: Tensors) -> tuple[Tensor, Tensors]:
        return cross_entropy(step, step.logits + self.tau * step.announced["shares"].log()), state
