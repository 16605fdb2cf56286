"""One gradient step: the parts' transforms, the forward pass, their losses, and SGD."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.optim.sgd import sgd

from fedtail.methods.hook_checks import HookError, checked_loss, checked_state, checked_transform
from fedtail.methods.losses import cross_entropy
from fedtail.methods.views import Batch, Step, Tensors
from fedtail.rounds.memory import Grouped
from fedtail.rounds.workspace import Workspace

#: Features and logits.
Outputs = tuple[Tensor, Tensor]


class StepInputs(NamedTuple):
    """All that differs between clients in a step, apart from parameters and state."""

    #: Fields of `Batch` by name. A field that is absent keeps its default.
    fields: Tensors
    #: The uniform draws of each part that has any.
    random: Tensors


class StepModel:
    """A model as a step uses it, for one client. A subclass does the same for a stack of them."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self.module = workspace.working_model()

    def for_each_client(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function of one client's tensors as a function of this model's."""
        return function

    def forward(self, parameters: Tensors, inputs: Tensor) -> Outputs:
        """Return the features and logits. `parameters` are the module's own."""
        with _lone_sample(self.module) if len(inputs) == 1 else nullcontext():
            outputs: Outputs = self.module(inputs)
        return outputs

    def forward_again(self, parameters: Mapping[str, Tensor], inputs: Tensor) -> Outputs:
        """Return one client's outputs under any parameters, and leave the buffers as they are."""
        buffers = {name: buffer.clone() for name, buffer in self.module.named_buffers()}
        with _lone_sample(self.module):
            outputs: Outputs = functional_call(self.module, {**buffers, **parameters}, (inputs,))
        return outputs

    def descend(self, loss: Tensor, parameters: Tensors, velocities: list[Tensor]) -> None:
        """Move the parameters down the loss's gradient, in place."""
        tensors = list(parameters.values())
        gradients = torch.autograd.grad(loss, tensors, allow_unused=True, materialize_grads=True)
        self._sgd(tensors, gradients, velocities)

    def _sgd(
        self, parameters: list[Tensor], gradients: Sequence[Tensor], velocities: list[Tensor]
    ) -> None:
        """Take one fused step. Velocities start at zero, and there are none without momentum."""
        training = self._workspace.job.training
        with torch.no_grad():
            sgd(
                parameters,
                list(map(_laid_out_as, parameters, gradients)),
                [*velocities] or [None] * len(parameters),
                fused=True,
                weight_decay=training.weight_decay,
                momentum=training.momentum,
                lr=self._workspace.rate,
                dampening=0.0,
                nesterov=False,
                maximize=False,
            )


class GradientStep:
    """The step that both trainers take. Its parts are pure functions of one client's tensors."""

    def __init__(self, workspace: Workspace, model: StepModel) -> None:
        method = workspace.job.method
        self._workspace = workspace
        self._model = model
        self._transforms = method.using("transform")
        self._losses = method.using("loss")
        self._has_own_loss = any(part.slot == "loss" for part in self._losses.values())
        self._extras = {part: workspace.job.extras_of(part) for part in self._losses}
        self._no_draws = torch.empty(0, device=workspace.device)
        self._steps_taken = 0

    def take(
        self,
        steps_taken: int,
        inputs: StepInputs,
        parameters: Tensors,
        received: Tensors,
        velocities: list[Tensor],
        states: Grouped,
    ) -> Grouped:
        """Move the parameters and velocities in place, and return the parts' new states."""
        model = self._model
        self._steps_taken = steps_taken
        if self._transforms:
            inputs, states = model.for_each_client(self._transform)(inputs, states)
        outputs = self._in_precision(model.forward, parameters, inputs.fields["inputs"])
        if self._losses:
            each_loss = model.for_each_client(self._loss)
            loss, states = each_loss(inputs, outputs, parameters, received, states)
        else:
            # Plain cross-entropy takes a stack as it is, which saves vmap's overhead.
            loss = self._cross_entropy(inputs, outputs)
        model.descend(loss, parameters, velocities)
        return states

    def _transform(self, inputs: StepInputs, states: Grouped) -> tuple[StepInputs, Grouped]:
        for name, part in self._transforms.items():
            given = Batch(**self._batch_fields(name, inputs))
            batch, state = checked_transform(name, part.transform(given, {**states.get(name, {})}))
            changed = {"inputs": batch.inputs, "labels": batch.labels, "mask": batch.mask}
            if batch.soft_labels is not None:
                changed["soft_labels"] = batch.soft_labels
            inputs = StepInputs(inputs.fields | changed, inputs.random)
            states = _with_state(states, name, "transform", state)
        return inputs, states

    def _loss(
        self,
        inputs: StepInputs,
        outputs: Outputs,
        parameters: Tensors,
        received: Tensors,
        states: Grouped,
    ) -> tuple[Tensor, Grouped]:
        terms = [] if self._has_own_loss else [self._cross_entropy(inputs, outputs)]
        for name, part in self._losses.items():
            step = Step(
                **self._batch_fields(name, inputs),
                features=outputs[0],
                logits=outputs[1],
                parameters=parameters,
                received=received,
                extras={key: parameters[full] for key, full in self._extras[name].items()},
                _forward=partial(self._forward_again, name),
            )
            term, state = checked_loss(name, part.slot, part.loss(step, {**states.get(name, {})}))
            terms.append(term)
            states = _with_state(states, name, "loss", state)
        return sum(terms[1:], terms[0]), states

    def _cross_entropy(self, inputs: StepInputs, outputs: Outputs) -> Tensor:
        fields: dict[str, Any] = inputs.fields
        return cross_entropy(Batch(**fields, random=self._no_draws, announced={}), outputs[1])

    def _batch_fields(self, part: str, inputs: StepInputs) -> dict[str, Any]:
        workspace = self._workspace
        return {
            **inputs.fields,
            "random": inputs.random.get(part, self._no_draws),
            "announced": workspace.announced.get(part, {}),
            "round": workspace.round,
            "steps_taken": self._steps_taken,
            "rate": workspace.rate,
            "_scale": workspace.scaled if workspace.needs_pixels else None,
        }

    def _forward_again(
        self, part: str, inputs: Tensor, parameters: Mapping[str, Tensor]
    ) -> Outputs:
        for name in parameters:
            if name not in self._workspace.received:
                raise HookError(
                    f"{part}'s loss gives step.forward {name!r}, which the model lacks."
                )
        return self._in_precision(self._model.forward_again, dict(parameters), inputs)

    def _in_precision(
        self, forward: Callable[[Tensors, Tensor], Outputs], parameters: Tensors, inputs: Tensor
    ) -> Outputs:
        """Run a forward pass. With mixed precision, only this is in bfloat16."""
        workspace = self._workspace
        if workspace.job.training.precision != "mixed":
            return forward(parameters, inputs)
        with workspace.autocast():
            features, logits = forward(parameters, inputs)
        return features.to(workspace.dtype), logits.to(workspace.dtype)


def _with_state(states: Grouped, part: str, hook: str, returned: object) -> Grouped:
    state = checked_state(part, hook, returned, states.get(part, {}))
    return states | {part: state} if state else states


def _laid_out_as(parameter: Tensor, gradient: Tensor) -> Tensor:
    """Return the gradient with the parameter's strides, since the fused kernel walks memory."""
    if gradient.stride() == parameter.stride():
        return gradient
    return torch.empty_like(parameter).copy_(gradient)


@contextmanager
def _lone_sample(model: nn.Module) -> Iterator[None]:
    """Let BatchNorm use its running statistics where a batch gives it one value a channel."""

    def choose(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        layer.training = inputs[0].numel() > inputs[0].shape[1]

    batch_norm = nn.modules.batchnorm._BatchNorm
    layers = [
        layer for layer in model.modules() if isinstance(layer, batch_norm) and layer.training
    ]
    hooks = [layer.register_forward_pre_hook(choose) for layer in layers]
    try:
        yield
    finally:
        for layer, hook in zip(layers, hooks, strict=True):
            hook.remove()
            layer.training = True
