"""Parts that misbehave, or that use the rarer hooks. Worker processes can import them."""

import os
import signal
from pathlib import Path

import torch
from torch import nn

import fedtail


class Poison(fedtail.Part):
    """Makes NaN at the clients that have exactly `size` samples."""

    slot = "penalty"
    size: int = 1

    def loss(self, step, state):
        factor = torch.where(step.counts.sum() == self.size, torch.nan, 0.0)
        return factor * step.logits.sum(), state


class Constant(fedtail.Part):
    slot = "weights"
    weight: float = 0.0

    def weigh(self, server):
        return dict.fromkeys(server.weights, self.weight)


class Backwards(fedtail.Part):
    """FedAvg's weights, listed in the opposite order."""

    slot = "weights"

    def weigh(self, server):
        return {name: server.task.sizes[name] for name in reversed(list(server.weights))}


class Leak(fedtail.Part):
    slot = "penalty"

    def report(self, client):
        return {"labels": client.labels}


class Branching(fedtail.Part):
    """Branches on a tensor's value, which vmap cannot follow."""

    slot = "penalty"

    def loss(self, step, state):
        return step.logits.square().mean() * (0.01 if step.labels[0] > 2 else 0.02), state


class Centres(fedtail.Part):
    """A centre loss: it has trainable parameters of its own."""

    slot = "penalty"

    def extras(self, task):
        return {"centres": torch.zeros(len(task.classes), task.features)}

    def loss(self, step, state):
        gaps = step.features - step.extras["centres"][step.labels]
        return 0.1 * step.mean(gaps.square().mean(dim=-1)), state


class Twice(fedtail.Part):
    """Trains twice on each sample of class 9, which reorders the clients by length."""

    slot = "penalty"

    def resample(self, client, order):
        return torch.cat([order, *[order[client.labels[order] == 9]] * 40])


class NoBias(fedtail.Part):
    slot = "penalty"

    def head(self, features, classes):
        return nn.Linear(features, classes, bias=False)


class Stop(fedtail.Part):
    """Stops its own process once, in the middle of the round named in the file `stop`."""

    slot = "server step"

    def update(self, server, average):
        order = Path("stop")
        if order.exists() and int((words := order.read_text().split())[0]) == server.round:
            order.unlink()
            if words[1] == "interrupt":
                raise KeyboardInterrupt
            os.kill(os.getpid(), signal.SIGKILL)
        return average


class Trace(fedtail.Part):
    """Leaves a file named after each process that trains, and can kill a worker or wait."""

    slot = "penalty"

    def resample(self, client, order):
        Path(f"pid-{os.getpid()}").touch()
        order_file = Path("kill-a-worker")
        if order_file.exists() and order_file.read_text() != str(os.getpid()):
            order_file.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return order


class Counts(fedtail.Part):
    """Its `counts` count nothing, and its `losses` have a row for each sample."""

    slot = "weights"

    def discloses(self):
        return {"counts": "any numbers", "losses": "each sample's loss"}

    def report(self, client):
        logits = client.head(client.features())
        losses = nn.functional.cross_entropy(logits, client.labels, reduction="none")
        return {"counts": torch.tensor([-1e3, 1e6]), "losses": losses}

    def weigh(self, server):
        return {name: float(sent["losses"].sum()) for name, sent in server.reports.items()}


class Misspelt(fedtail.Part):
    slot = "served head"

    def serve(self, server):
        return {"head.weights": server.model["head.weight"]}
