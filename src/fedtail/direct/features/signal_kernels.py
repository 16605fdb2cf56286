"""Kernels for signals: random, of zero mean, over a few channels each, at unit response."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedtail.direct import items
from fedtail.direct.row_samples import Population, Sample, sampled_rows
from fedtail.models.fixed.kernel_map import DILATIONS, KERNEL_LENGTH, KernelMap
from fedtail.sums.site import Site
from fedtail.sums.statistic import Entry, Layout, Statistic, Tensors
from fedtail.sums.steps import Steps, ask

#: About this many signals give the scale of the responses.
_SIGNALS = 1_000
_MOST_CHANNELS = 3


def fit_kernels(
    population: Population, channels: int, count: int, generator: torch.Generator
) -> Steps[KernelMap]:
    """Return a map with `count` kernels at each dilation."""
    shape = (DILATIONS, count, channels)
    kernels = torch.randn(*shape, KERNEL_LENGTH, generator=generator, dtype=torch.float64)
    kernels -= kernels.mean(dim=-1, keepdim=True)
    ranks = torch.rand(shape, generator=generator).argsort(dim=-1)
    widths = torch.randint(1, _MOST_CHANNELS + 1, (DILATIONS, count, 1), generator=generator)
    kernels *= (ranks < widths)[..., None]
    totals = yield from ask(ResponsePowers(population.sample(_SIGNALS), kernels))
    powers = totals["response_powers"].clamp_min(1e-8)
    return KernelMap(kernels=kernels * torch.rsqrt(powers)[..., None, None])


@dataclass(frozen=True)
class ResponsePowers(Statistic):
    """Each kernel's mean squared response, with the classes weighed equally."""

    name = "responses"
    items = (items.RESPONSE_POWERS,)

    sample: Sample
    kernels: Tensor

    def layout(self) -> Layout:
        return {"response_powers": Entry(tuple(self.kernels.shape[:2]))}

    def compute(self, site: Site) -> Tensors:
        kernel_map, balance = KernelMap(kernels=self.kernels), self.sample.balance.double()
        powers = balance.new_zeros(self.kernels.shape[:2])
        for rows in sampled_rows(site, self.sample):
            for signals, labels in zip(rows.inputs.split(32), rows.labels.split(32), strict=True):
                for index, response in enumerate(kernel_map.responses(signals)):
                    powers[index] += balance[labels] @ response.square().mean(dim=2).double()
        return {"response_powers": powers}
