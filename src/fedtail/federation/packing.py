"""Packing a model's shared tensors into vectors, and averaging such vectors."""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor

from fedtail.federation.messages import Packed
from fedtail.methods.views import Tensors


class Packing:
    """Where each shared tensor lies in a `Packed` model."""

    def __init__(self, shared: Mapping[str, Tensor]) -> None:
        self._forms = {name: (tensor.shape, tensor.dtype) for name, tensor in shared.items()}
        self._floats = [name for name, tensor in shared.items() if tensor.is_floating_point()]
        self._integers = [name for name in shared if name not in self._floats]

    def pack(self, state: Mapping[str, Tensor], *stack: int) -> Packed:
        """Copy one model to the CPU, or `stack` models whose tensors have a leading dimension."""
        floats = [state[name].detach().reshape(*stack, -1) for name in self._floats]
        integers = [state[name].long().reshape(*stack, -1) for name in self._integers]
        return Packed(
            torch.cat(floats or [torch.empty(*stack, 0)], dim=-1).cpu(),
            torch.cat(integers or [torch.empty(*stack, 0, dtype=torch.int64)], dim=-1).cpu(),
        )

    def unpack(self, packed: Packed) -> Tensors:
        """One model's tensors, each with its own shape and dtype."""
        state = {}
        for names, vector in zip((self._floats, self._integers), packed, strict=True):
            pieces = vector.split([self._forms[name][0].numel() for name in names])
            for name, piece in zip(names, pieces, strict=True):
                shape, dtype = self._forms[name]
                state[name] = piece.view(shape).to(dtype)
        return state


class Average:
    """A running weighted mean of models, summed in double precision in the order of arrival."""

    def __init__(self, like: Packed) -> None:
        self._dtype = like.floats.dtype
        self._sums = [torch.zeros(len(vector), dtype=torch.float64) for vector in like]
        self.weight = 0.0

    def add(self, model: Packed, weight: float) -> None:
        for total, vector in zip(self._sums, model, strict=True):
            if vector.numel():
                total.add_(vector, alpha=weight)
        self.weight += weight

    def without(self, model: Packed, weight: float) -> "Average":
        """A copy with one model taken back out."""
        rest = copy.deepcopy(self)
        rest.add(model, -weight)
        return rest

    def mean(self) -> Packed:
        """Integer buffers are rounded to the nearest whole number."""
        floats, integers = (total / self.weight for total in self._sums)
        return Packed(floats.to(self._dtype), integers.round().long())
