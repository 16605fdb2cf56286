"""A model's shared tensors as two vectors, which is how a trained model is parked and uploaded."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fedtail.methods.views import Tensors

FLOATS, INTEGERS = "floats", "integers"
#: Far coarser than any sum's error, and finer than float32 for all but tiny values.
_GRID = 2.0**-40


def with_ties_settled(mean: Tensors) -> Tensors:
    """Return a mean of packed models that rounds to the same float32 however it was summed.

    A mean by sizes can lie exactly halfway between two float32 values, where the sum's last bit
    would decide. Training magnifies that, so a secure run would drift from the plain one.
    """
    if FLOATS not in mean:
        return mean
    values = mean[FLOATS]
    on_grid = (values / _GRID).round() * _GRID
    return mean | {FLOATS: torch.where(values.abs() < _GRID * 2**24, values, on_grid)}


class Packing:
    """Where each shared tensor lies in the vectors. An empty vector is left out."""

    def __init__(self, shared: Mapping[str, Tensor]) -> None:
        self._shapes = {name: tensor.shape for name, tensor in shared.items()}
        self._dtypes = {name: tensor.dtype for name, tensor in shared.items()}
        self._members: dict[str, list[str]] = {}
        for name, tensor in shared.items():
            vector = FLOATS if tensor.is_floating_point() else INTEGERS
            self._members.setdefault(vector, []).append(name)

    def start_of(self, name: str) -> int:
        """Return where a tensor of floats starts in its vector."""
        names = self._members[FLOATS]
        return sum(self._shapes[before].numel() for before in names[: names.index(name)])

    def pack(self, models: Mapping[str, Tensor], *stack: int) -> Tensors:
        """Copy one model, or `stack` models whose tensors have a leading dimension."""
        packed = {}
        for vector, names in self._members.items():
            pieces = [models[name].detach().reshape(*stack, -1) for name in names]
            if vector == INTEGERS:
                pieces = [piece.long() for piece in pieces]
            packed[vector] = torch.cat(pieces, dim=-1)
        return packed

    def unpack(self, packed: Mapping[str, Tensor]) -> Tensors:
        """Return one model's tensors, each in its own shape and type, on the CPU.

        It also takes a mean of packed models, whose integers are rounded to whole numbers.
        """
        model = {}
        for vector, names in self._members.items():
            values = packed[vector].cpu()
            if vector == INTEGERS and values.is_floating_point():
                values = values.round()
            pieces = values.split([self._shapes[name].numel() for name in names])
            for name, piece in zip(names, pieces, strict=True):
                model[name] = piece.view(self._shapes[name]).to(self._dtypes[name])
        return model
