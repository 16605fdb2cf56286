"""What a client remembers from one round to the next."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedtail.hardware import seeded
from fedtail.methods.hook_checks import checked_tensors
from fedtail.methods.views import Tensors
from fedtail.rounds.job import Job

#: Tensors under the name of the part that they belong to.
Grouped = dict[str, Tensors]
#: Where a stored memory has its kept tensors, among the parts' names.
_STORED_KEPT = ""


def cast(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Move a tensor to a device, in `dtype` if it holds floats."""
    return tensor.to(device, dtype if tensor.is_floating_point() else None)


@dataclass(frozen=True)
class Memory:
    """One client's memory, or several clients' with a leading dimension on every tensor."""

    #: The state of each part that has one.
    states: Grouped
    #: The model tensors that are never averaged.
    kept: Tensors

    @classmethod
    def initial(cls, job: Job) -> "Memory":
        """Return what every client remembers before its first round."""
        states = {}
        with seeded(job.seed, "client state"):
            for name, part in job.method.parts.items():
                state = checked_tensors(name, "client_state", part.client_state(job.task))
                if state:
                    states[name] = state
        kept = job.initial_tensors()[1] if job.method.using("keeps") else {}
        return cls(states, kept).placed(torch.device("cpu"), job.schema.dtype)

    @classmethod
    def stacked(cls, memories: Sequence["Memory"]) -> "Memory":
        """Return several clients' memories as one."""
        return memories[0].combined(lambda *tensors: torch.stack(tensors), *memories[1:])

    @classmethod
    def from_stored(cls, stored: Mapping[str, Tensors]) -> "Memory":
        """Undo `stored`."""
        states = {name: state for name, state in stored.items() if name != _STORED_KEPT}
        return cls(states, stored.get(_STORED_KEPT, {}))

    def stored(self) -> Grouped:
        """Return the form that checkpoints hold."""
        return self.states | {_STORED_KEPT: self.kept} if self.kept else self.states

    def tensors(self) -> list[Tensor]:
        """Return every tensor, in an order that all memories of a job share."""
        states = (tensor for state in self.states.values() for tensor in state.values())
        return [*states, *self.kept.values()]

    def combined(self, function: Callable[..., Tensor], *others: "Memory") -> "Memory":
        """Return a memory of `function` applied to each tensor and its namesakes in `others`."""

        def apply(groups: list[Tensors]) -> Tensors:
            return {key: function(*(group[key] for group in groups)) for key in groups[0]}

        memories = [self, *others]
        states = {part: apply([each.states[part] for each in memories]) for part in self.states}
        return Memory(states, apply([each.kept for each in memories]))

    def placed(self, device: torch.device, dtype: torch.dtype) -> "Memory":
        """Return it on a device, with its floats in `dtype`."""
        return self.combined(lambda tensor: cast(tensor, device, dtype))

    def repeated(self, clients: int) -> "Memory":
        """Return a stack in which several clients remember this."""
        return self.combined(lambda tensor: tensor.expand(clients, *tensor.shape).clone())

    def __getitem__(self, which: int | list[int]) -> "Memory":
        """Return one client's memory from a stack, or a smaller stack."""
        return self.combined(lambda tensor: tensor[which])

    def assign(self, rows: list[int], new: "Memory") -> None:
        """Replace some clients' memories in a stack."""
        self.combined(lambda stack, values: stack.index_put_((torch.tensor(rows),), values), new)

    def unless_diverged(self, before: "Memory") -> "Memory":
        """Return this stack in the types of `before`, whose rows replace any that diverged."""
        after = before.combined(lambda old, new: new.to(old), self)
        if not after.tensors():
            return after
        checks = [stack.reshape(len(stack), -1).isfinite().all(dim=1) for stack in after.tensors()]
        good = torch.stack(checks).all(dim=0)
        if good.all():
            return after
        return after.combined(
            lambda new, old: torch.where(good.view(-1, *[1] * (new.ndim - 1)), new, old), before
        )
