"""FedIC, distillation from a calibrated ensemble of the clients' models (Shang et al., 2022)."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from fedtail.methods.losses import divergences
from fedtail.methods.part import Need
from fedtail.methods.server_step.fine_tune import ServerTraining, descend, tensors_of
from fedtail.methods.views import Server, Tensors

_NO_UNLABELLED = (
    "The server has no unlabelled samples, so fedic distils on the inputs of its labelled ones. "
    "Give others as --server-unlabelled."
)


class Opinions(NamedTuple):
    """What a round's models make of some of the server's samples."""

    #: z_k, as (sample, client, class).
    client_logits: Tensor
    #: The mean of the clients' h_k, as (sample, feature).
    mean_features: Tensor
    #: z_f, as (sample, class).
    fine_tuned_logits: Tensor

    def of(self, rows: Tensor) -> "Opinions":
        """Return the opinions on some of the samples."""
        return Opinions(*(values[rows] for values in self))


class CalibratedEnsemble(nn.Module):
    """FedIC's teacher, which maps `Opinions` to z_T."""

    def __init__(self, classes: int, features: int) -> None:
        super().__init__()
        self.client_weight = nn.Parameter(torch.ones(classes))  # a
        self.client_bias = nn.Parameter(torch.zeros(()))  # b
        self.scale = nn.Parameter(torch.ones(classes))  # s
        self.offset = nn.Parameter(torch.zeros(classes))  # o
        self.gate_weight = nn.Parameter(torch.zeros(features))  # u
        self.gate_bias = nn.Parameter(torch.zeros(()))  # u₀

    def forward(self, opinions: Opinions) -> Tensor:
        scores = opinions.client_logits @ self.client_weight + self.client_bias
        # This is σ(score)/Σσ(score), and stays finite where every σ rounds to zero.
        weights = F.logsigmoid(scores).softmax(dim=1)
        ensemble = (weights[..., None] * opinions.client_logits).sum(dim=1)
        calibrated = self.scale * ensemble + self.offset
        gate = torch.sigmoid(opinions.mean_features @ self.gate_weight + self.gate_bias)[:, None]
        return gate * calibrated + (1 - gate) * opinions.fine_tuned_logits


class FedIc(ServerTraining):
    """Distil a calibrated ensemble of the clients' models, on samples that the server holds.

    The server has labelled samples L and unlabelled ones V. After averaging, each round has three
    stages of `steps` Adam steps, whose optimisers last across rounds:

    1. A copy of the average is fine-tuned on L. Its logits are z_f.
    2. A teacher is trained on L by cross-entropy. With client k's logits z_k and features h_k,
       w_k ∝ σ(aᵀz_k + b), z_e = s ⊙ Σ_k w_k·z_k + o, g = σ(uᵀ·mean_k h_k + u₀), and
       z_T = g·z_e + (1 − g)·z_f. Only a, b, s, o, u and u₀ learn, and they last across rounds.
    3. From the average, the next global model minimises λ·KL(softmax(z_T/T) ‖ softmax(z/T)) on V,
       plus (1 − λ) times the cross-entropy on L.

    Give L as `--server-data` and V as `--server-unlabelled`. In a benchmark,
    `--set data.server_per_class=100` takes L from the data, and V is then what `--imbalance` cuts.
    The server runs each client's own model, so masks cannot be used. L may have more of a rare
    class than all clients together, so compare it with `server-fine-tune`, and not with `fedavg`.

    Source: Shang et al., ICME 2022, as in the released code. Departures: batches of L are drawn so
    that every class is as likely, so L need not be balanced. The gate's u and u₀ start at zero.
    The source's V is another data set, CIFAR-100. With no V at all, the inputs of L serve as V.
    """

    unlabelled_batch_size: int = Field(128, ge=2, description="unlabelled samples in a step")
    weight: float = Field(0.5, ge=0, le=1, description="λ, the share of distillation in the loss")
    temperature: float = Field(2.0, gt=0, description="T, which softens both sets of logits")

    def needs(self) -> set[Need]:
        return super().needs() | {"uploads"}

    def update(self, server: Server, average: Tensors) -> Tensors:
        """Return the average after the three stages."""
        state = server.state
        fine_tuned = self._fine_tuned(server, average, state.setdefault("fine-tuning adam", {}))
        teacher = self._trained_teacher(server, fine_tuned)
        batches = self._unlabelled_batches(server)
        with torch.no_grad():
            targets = teacher(opinions_on(server, fine_tuned, batches.flatten()))
        student = server.network(average).train()

        def losses() -> Iterator[Tensor]:
            by_step = targets.split(self.unlabelled_batch_size)
            cross_entropies = self._cross_entropies(server, student)
            for rows, target in zip(batches, by_step, strict=True):
                _, logits = student(server.samples.inputs(rows))
                distillation = divergences(target.to(logits), logits, self.temperature).mean()
                yield self.weight * distillation + (1 - self.weight) * next(cross_entropies)

        descend(student, losses(), state.setdefault("student adam", {}), self.lr, self.weight_decay)
        return tensors_of(student, average)

    def _trained_teacher(self, server: Server, fine_tuned: Tensors) -> CalibratedEnsemble:
        """Return the last round's teacher, trained further on this round's models."""
        state, batches = server.state, self._labelled_batches(server)
        opinions = opinions_on(server, fine_tuned, batches.flatten())
        labels = server.samples.labels[batches.flatten()]
        teacher = CalibratedEnsemble(len(server.task.classes), server.task.features)
        teacher.to(opinions.client_logits.dtype)
        if "teacher" in state:
            teacher.load_state_dict(state["teacher"])
        by_step = torch.arange(len(labels)).split(self.batch_size)
        losses = (F.cross_entropy(teacher(opinions.of(rows)), labels[rows]) for rows in by_step)
        descend(teacher, losses, state.setdefault("teacher adam", {}), self.lr)
        state["teacher"] = dict(teacher.state_dict())
        return teacher

    def _unlabelled_batches(self, server: Server) -> Tensor:
        """Return the positions of each step's samples of V."""
        samples = server.samples
        first = len(samples.labels)
        if first == samples.size:
            server.warn(_NO_UNLABELLED)
            first = 0
        return torch.randint(first, samples.size, (self.steps, self.unlabelled_batch_size))


def opinions_on(server: Server, fine_tuned: Tensors, rows: Tensor) -> Opinions:
    """Return the models' outputs for these samples. A repeated one passes through each once."""
    distinct, where = rows.unique(return_inverse=True)
    network = server.network(fine_tuned)
    _, fine_tuned_logits = server.samples.outputs(network, distinct)
    client_logits = []
    summed_features = fine_tuned_logits.new_zeros(len(distinct), server.task.features)
    for upload in server.uploads.values():
        network.load_state_dict(upload, strict=False)
        features, logits = server.samples.outputs(network, distinct)
        summed_features += features
        client_logits.append(logits)
    mean_features = summed_features / len(client_logits)
    return Opinions(torch.stack(client_logits, dim=1), mean_features, fine_tuned_logits).of(where)
