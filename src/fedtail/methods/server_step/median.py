"""The coordinate-wise median (Yin et al., 2018)."""

import torch
from pydantic import Field

from fedtail.methods.part import Need
from fedtail.methods.server_step.server_momentum import ServerMomentum
from fedtail.methods.views import Server, Tensors


class Median(ServerMomentum):
    """Take each value's median over the uploaded models, which a minority cannot move far.

    With an even number it is the mean of the middle two. Every upload counts alike, whatever its
    weight. A class that only a minority of clients holds is outvoted as a faulty client would be.

    Departure, off by default: the options of `server-momentum` act on the median as they do there
    on the average.
    """

    momentum: float = Field(0.0, ge=0, lt=1, description="the share of v that is kept")

    def needs(self) -> set[Need]:
        return {"uploads"}

    def update(self, server: Server, average: Tensors) -> Tensors:
        median = dict(average)
        count = len(server.uploads)
        for name, tensor in average.items():
            if tensor.is_floating_point():
                values = torch.stack([model[name] for model in server.uploads.values()], dim=-1)
                ordered = values.sort(dim=-1).values
                median[name] = (ordered[..., (count - 1) // 2] + ordered[..., count // 2]) / 2
        return super().update(server, median)
