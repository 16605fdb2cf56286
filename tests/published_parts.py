"""Small versions of published methods, which between them use every hook of the protocol."""

from dataclasses import replace

import torch
from torch import nn
from torch.nn import functional as F

import fedtail


class Scaffold(fedtail.Part):
    """Control variates: parameter shapes, the rate, the step count and a state after training."""

    slot = "penalty"

    def discloses(self):
        return {"change": "the change in its control"}

    def client_state(self, task):
        size = sum(torch.Size(shape).numel() for shape in task.shapes.values())
        return {"control": torch.zeros(size), "change": torch.zeros(size)}

    def announce(self, server):
        first = self.client_state(server.task)["control"].double()
        return {"control": server.state.setdefault("control", first)}

    def loss(self, step, state):
        flat = torch.cat([parameter.flatten() for parameter in step.parameters.values()])
        return flat @ (step.announced["control"] - state["control"]), state

    def after_training(self, client):
        moved = [
            (client.received[name] - client.trained[name]).flatten() for name in client.trained
        ]
        change = torch.cat(moved) / (client.steps_taken * client.rate) - client.announced["control"]
        return {"control": client.state["control"] + change, "change": change}

    def tally(self, client):
        return {"change": client.state["change"]}

    def update(self, server, average):
        server.state["control"] += server.totals["change"] / len(server.task.sizes)
        return average


class Distil(fedtail.Part):
    """Keeps the logits near those of the received parameters: a forward pass with others."""

    slot = "penalty"

    def loss(self, step, state):
        _, teacher = step.forward(parameters=step.received)
        return step.mean((step.logits - teacher.detach()).square().mean(dim=-1)), state


class Mirrored(fedtail.Part):
    """Also learns from each mirrored image: a second view from raw pixels."""

    slot = "penalty"

    def needs(self):
        return {"pixels"}

    def loss(self, step, state):
        _, logits = step.forward(step.scaled(step.pixels.flip(-1)))
        return step.mean(F.cross_entropy(logits, step.labels, reduction="none")), state


class Smoothing(fedtail.Part):
    """Label smoothing, through soft labels."""

    slot = "penalty"
    share: float = 0.2

    def transform(self, batch, state):
        classes = torch.arange(len(batch.counts))
        hard = (batch.labels[:, None] == classes).to(batch.mask.dtype)
        return replace(
            batch, soft_labels=(1 - self.share) * hard + self.share / len(classes)
        ), state


class Visits(fedtail.Part):
    """Counts each sample's visits by its index, and sums the step numbers and rates."""

    slot = "penalty"

    def discloses(self):
        return {"summary": "its least and most visits, and the sums"}

    def columns(self, task):
        return ["least", "most", "steps", "rates"]

    def client_state(self, task):
        return {"visits": torch.zeros(max(task.sizes.values())), "sums": torch.zeros(2)}

    def transform(self, batch, state):
        visits = state["visits"].index_add(0, batch.indices, batch.mask)
        sums = state["sums"] + torch.tensor([batch.steps_taken, batch.rate])
        return batch, {"visits": visits, "sums": sums}

    def report(self, client):
        visits = client.state["visits"][: len(client.labels)]
        return {"summary": torch.stack([visits.min(), visits.max(), *client.state["sums"]])}

    def update(self, server, average):
        for index, column in enumerate(self.columns(server.task)):
            reports = server.reports.items()
            server.columns[column] = {name: float(sent["summary"][index]) for name, sent in reports}
        return average


class Median(fedtail.Part):
    """The coordinate-wise median, which needs each upload."""

    slot = "server step"

    def needs(self):
        return {"uploads"}

    def update(self, server, average):
        models = server.uploads.values()
        return {name: torch.stack([m[name] for m in models]).median(dim=0)[0] for name in average}


class Asker(fedtail.Part):
    """Asks for sample counts from every server hook, and warns with what it heard."""

    slot = "server step"

    def needs(self):
        return {"validation rows"}

    def discloses(self):
        return {"heard": "its number of samples, and of rounds trained"}

    def client_state(self, task):
        return {"rounds": torch.zeros(())}

    def after_training(self, client):
        return {"rounds": client.state["rounds"] + 1}

    def answer(self, client):
        return {"heard": torch.stack([client.counts.sum(), client.state["rounds"]])}

    def before_rounds(self, server):
        self._tell(server, "before", server.query())

    def announce(self, server):
        self._tell(server, "announce", server.query(clients=server.participants[:1]))
        return {}

    def update(self, server, average):
        self._tell(server, "update", server.query(rows="validation"))
        return average

    def _tell(self, server, hook, answers):
        samples, rounds = answers["heard"].long().tolist()
        server.warn(f"{hook} {server.round}: {samples} {rounds} {'+'.join(answers.contributors)}")


class NearestMeanHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("means", torch.zeros(0, 0))

    def forward(self, inputs):
        return -(inputs[:, None] - self.means).square().sum(dim=-1)


class NearestMean(fedtail.Part):
    """The nearest class mean: a whole model from one query, with no training rounds."""

    slot = "whole model"

    def trains_in_rounds(self):
        return False

    def discloses(self):
        return {"sums": "its summed inputs by class", "counts": "its class counts"}

    def whole_model(self, form, classes):
        return nn.Flatten(), NearestMeanHead()

    def answer(self, client):
        members = F.one_hot(client.labels, len(client.counts)).to(client.counts)
        return {"sums": members.T @ client.inputs().flatten(1), "counts": client.counts}

    def before_rounds(self, server):
        totals = server.ask()
        server.state["means"] = (totals["sums"] / totals["counts"][:, None]).float()

    def serve(self, server):
        return {"head.means": server.state["means"]}


class OwnBias(fedtail.Part):
    """Trains a bias at each client beside the global head, and serves both kinds of model."""

    slot = "personalisation"

    def extras(self, task):
        return {"bias": torch.zeros(len(task.classes))}

    def keeps(self, name):
        return name.startswith("extras.")

    def loss(self, step, state):
        logits = step.logits.detach() + step.extras["bias"]
        return 5 * step.mean(F.cross_entropy(logits, step.labels, reduction="none")), state

    def personalise(self, client):
        return {"head.bias": client.received["head.bias"] + client.extras["bias"]}


class Inert(fedtail.Part):
    """Changes nothing, so it must fail the contract."""

    slot = "penalty"

    def loss(self, step, state):
        return 0 * step.logits.sum(), state
