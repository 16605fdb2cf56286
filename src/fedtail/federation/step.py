"""One training step: the method's loss, and SGD. Both runtimes use these definitions."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.sgd import sgd

from fedtail.errors import FedtailError
from fedtail.federation.client import ClientHost
from fedtail.federation.messages import ByPart
from fedtail.methods.losses import cross_entropy
from fedtail.methods.views import Batch, Step, Tensors

Outputs = tuple[Tensor, Tensor]


class StepInputs(NamedTuple):
    """All that differs between clients in a step, apart from parameters and state."""

    inputs: Tensor
    labels: Tensor
    mask: Tensor
    counts: Tensor
    random: Tensors


class Objective:
    """One client's work on one batch around the forward pass, as pure functions of tensors.

    `torch.vmap` turns each into the same work for a stack of clients.
    """

    def __init__(self, site: ClientHost) -> None:
        method = site.job.method
        self._site, self._no_draws = site, torch.empty(0, device=site.device)
        self.transforms, self.losses = method.using("transform"), method.using("loss")
        self._replaced = any(part.slot == "loss" for part in self.losses.values())
        self._extras: dict[str, dict[str, str]] = {part: {} for part in method.parts}
        for key in site.model.extras:
            index, _, name = key.partition("_")
            self._extras[list(method.parts)[int(index)]][name] = f"extras.{key}"

    def transform(self, drawn: StepInputs, states: ByPart) -> tuple[StepInputs, ByPart]:
        for name, part in self.transforms.items():
            batch, state = part.transform(
                Batch(*self._fields(name, drawn)), {**states.get(name, {})}
            )
            drawn = drawn._replace(inputs=batch.inputs, labels=batch.labels, mask=batch.mask)
            states = _with_state(states, name, state)
        return drawn, states

    def forward(self, model: Callable[[Tensor], Outputs], inputs: Tensor) -> Outputs:
        """Features and logits. With mixed precision, only this runs in bfloat16."""
        site = self._site
        if site.job.training.precision != "mixed":
            return model(inputs)
        with site.autocast():
            features, logits = model(inputs)
        return features.to(site.dtype), logits.to(site.dtype)

    def loss(
        self,
        drawn: StepInputs,
        outputs: Outputs,
        parameters: Tensors,
        received: Tensors,
        states: ByPart,
    ) -> tuple[Tensor, ByPart]:
        terms = (
            [] if self._replaced else [cross_entropy(Batch(*self._fields("", drawn)), outputs[1])]
        )
        for name, part in self.losses.items():
            extras = {own: parameters[key] for own, key in self._extras[name].items()}
            step = Step(*self._fields(name, drawn), *outputs, parameters, received, extras)
            term, state = part.loss(step, {**states.get(name, {})})
            terms.append(term)
            states = _with_state(states, name, state)
        return sum(terms[1:], terms[0]), states

    def _fields(
        self, part: str, drawn: StepInputs
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensors]:
        draws, announced = (
            drawn.random.get(part, self._no_draws),
            self._site.announced.get(part, {}),
        )
        return drawn.inputs, drawn.labels, drawn.mask, draws, drawn.counts, announced


def _with_state(states: ByPart, part: str, state: Tensors) -> ByPart:
    if state.keys() != states.get(part, {}).keys():
        raise FedtailError(
            f"{part} returned a state with the keys {sorted(state)}, but its client_state has "
            f"{sorted(states.get(part, {}))}. They must match."
        )
    return states | {part: {k: value.detach() for k, value in state.items()}} if state else states


def gradients_of(loss: Tensor, parameters: list[Tensor]) -> Sequence[Tensor]:
    return torch.autograd.grad(loss, parameters, allow_unused=True, materialize_grads=True)


def descend(
    site: ClientHost,
    parameters: list[Tensor],
    gradients: Sequence[Tensor],
    velocities: list[Tensor],
) -> None:
    """One fused SGD step, in place. Velocities start at zero, and are empty without momentum."""
    training = site.job.training
    with torch.no_grad():
        sgd(
            parameters,
            # The fused kernel walks through memory, so both tensors must be laid out alike.
            [
                gradient
                if gradient.stride() == own.stride()
                else torch.empty_like(own).copy_(gradient)
                for own, gradient in zip(parameters, gradients, strict=True)
            ],
            [*velocities] or [None] * len(parameters),
            fused=True,
            weight_decay=training.weight_decay,
            momentum=training.momentum,
            lr=site.job.rate(site.round),
            dampening=0.0,
            nesterov=False,
            maximize=False,
        )
