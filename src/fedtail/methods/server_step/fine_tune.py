"""Training the average on the server's own samples, which is FedIC's fair baseline."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from fedtail.methods.part import Need, Part
from fedtail.methods.views import Server, Tensors
from fedtail.models.classifier import Classifier


class ServerTraining(Part):
    """A server step that trains on the server's own samples, with Adam."""

    slot = "server step"

    steps: int = Field(100, ge=1, description="Adam steps in each stage of a round")
    lr: float = Field(1e-3, gt=0, description="their rate")
    batch_size: int = Field(20, ge=2, description="labelled samples in a step")
    weight_decay: float = Field(2e-4, ge=0, description="the network's weight decay in them")

    def needs(self) -> set[Need]:
        return {"server samples", "shared head"}

    def balances(self) -> bool:
        return True

    def _labelled_batches(self, server: Server) -> Tensor:
        """Return the positions of each step's labelled samples. Every class is as likely."""
        labels = server.samples.labels
        chances = 1 / labels.bincount()[labels].double()
        drawn = torch.multinomial(chances, self.steps * self.batch_size, replacement=True)
        return drawn.view(self.steps, self.batch_size)

    def _cross_entropies(self, server: Server, network: Classifier) -> Iterator[Tensor]:
        """Yield the network's loss on each step's labelled samples, as that step comes."""
        samples = server.samples
        for rows in self._labelled_batches(server):
            _, logits = network(samples.inputs(rows))
            yield F.cross_entropy(logits, samples.labels[rows].to(logits.device))

    def _fine_tuned(self, server: Server, start: Tensors, adam: dict[int, Any]) -> Tensors:
        """Return a model's tensors after training on the labelled samples alone."""
        network = server.network(start).train()
        losses = self._cross_entropies(server, network)
        descend(network, losses, adam, self.lr, self.weight_decay)
        return tensors_of(network, start)


class ServerFineTune(ServerTraining):
    """Fine-tune the average on labelled samples that the server holds.

    After averaging, each round takes `steps` Adam steps on the cross-entropy of those samples, and
    the result is the next global model. Batches are drawn with replacement, so that every class is
    as likely, and are not augmented. Adam's state lasts across rounds. With `served_only`, clients
    go on from the plain average, and only the model that is scored and saved is fine-tuned.

    Give the samples as `--server-data`. A benchmark can take them from its own data, with
    `--set data.server_per_class=100`. The server needs only the average, so masks can stay on.

    This is the fair baseline of `fedic`, whose server holds the same samples (Shang et al., 2022).
    """

    served_only: bool = Field(False, description="whether clients go on from the plain average")

    def update(self, server: Server, average: Tensors) -> Tensors:
        if self.served_only:
            return average
        return self._fine_tuned(server, average, server.state.setdefault("adam", {}))

    def serve(self, server: Server) -> Tensors:
        if self.served_only:
            return self._fine_tuned(server, dict(server.model), adam={})
        return {}


def descend(
    module: nn.Module,
    losses: Iterable[Tensor],
    adam: dict[int, Any],
    lr: float,
    weight_decay: float = 0.0,
) -> None:
    """Take one Adam step on each loss in turn. `adam` is the optimiser's state, and is updated."""
    optimiser = torch.optim.Adam(module.parameters(), lr, weight_decay=weight_decay)
    optimiser.load_state_dict(optimiser.state_dict() | {"state": adam})
    for loss in losses:
        optimiser.zero_grad()
        torch.autograd.backward(loss)
        optimiser.step()
    for position, moments in optimiser.state_dict()["state"].items():
        adam[position] = {name: tensor.cpu() for name, tensor in moments.items()}


def tensors_of(module: nn.Module, names: Iterable[str]) -> Tensors:
    """Return these tensors of a module, on the CPU."""
    state = module.state_dict()
    return {name: state[name].cpu() for name in names}
