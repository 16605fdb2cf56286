"""A model for a stack of clients, each with its own parameters and batch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fedtail.config.schema import Training
from fedtail.methods.views import Tensors
from fedtail.models.classifier import Classifier
from fedtail.rounds.training.step import Outputs, StepModel
from fedtail.rounds.workspace import Workspace


def obstacle(model: nn.Module) -> str | None:
    """Return why stacking this model would give wrong results, if it would."""
    if any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in model.modules()):
        return "BatchNorm would count a short batch's padding"
    if list(model.buffers()):
        return "the model has buffers, which training may change"
    if len(list(model.named_parameters(remove_duplicate=False))) > len(list(model.parameters())):
        return "the model ties some of its parameters"
    return None


def is_perceptron(model: Classifier) -> bool:
    """Return whether the backbone is a flattening, then linear layers and ReLUs that all train."""
    layers = list(model.backbone.children())
    if type(model.backbone) is not nn.Sequential or not layers:
        return False
    first = layers[0]
    return (
        type(first) is nn.Flatten
        and (first.start_dim, first.end_dim) == (1, -1)
        and all(type(layer) in (nn.Linear, nn.ReLU) for layer in layers[1:])
        and all(parameter.requires_grad for parameter in model.parameters())
    )


def shortcut_layer(model: Classifier, training: Training) -> str | None:
    """Return the first layer of a perceptron under plain SGD, whose gradient need not be stored.

    That gradient is inputsᵀ·δ, with δ the gradient at the layer's outputs, so one matrix product
    can add it straight onto the weights. That saves most of a step's memory traffic.
    """
    if training.momentum or training.weight_decay or not is_perceptron(model):
        return None
    for name, layer in list(model.backbone.named_children())[1:2]:
        if isinstance(layer, nn.Linear):
            return f"backbone.{name}"
    return None


class StackedModel(StepModel):
    """`torch.vmap` stacks any model. A perceptron is written out, which is quicker."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._written_out = is_perceptron(self.module)
        self._layers = list(self.module.backbone.named_children())[1:]
        self._shortcut = shortcut_layer(self.module, workspace.job.training)
        #: The inputs and outputs of that layer in the latest pass.
        self._passed: tuple[Tensor, ...] = ()

    def for_each_client(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.vmap(function)

    def forward(self, parameters: Tensors, inputs: Tensor) -> Outputs:
        if not self._written_out:
            outputs: Outputs = _mapped(self.module)(parameters, inputs)
            return outputs
        features = inputs.flatten(2)
        for name, layer in self._layers:
            if isinstance(layer, nn.Linear):
                features = self._linear(parameters, f"backbone.{name}", features)
            else:
                features = features.relu()
        head = self.module.head
        if type(head) is nn.Linear:
            return features, self._linear(parameters, "head", features)
        head_parameters = {name: parameters[f"head.{name}"] for name, _ in head.named_parameters()}
        return features, _mapped(head)(head_parameters, features)

    def descend(self, loss: Tensor, parameters: Tensors, velocities: list[Tensor]) -> None:
        """Move every client's parameters down the gradient of its own entry of `loss`."""
        if self._shortcut is None:
            super().descend(loss.sum(), parameters, velocities)
            return
        tensors = list(parameters.values())
        inputs, outputs = self._passed
        # The layer's weights still get a gradient of their own from a penalty on them.
        *gradients, errors = torch.autograd.grad(loss.sum(), [*tensors, outputs], allow_unused=True)
        used = [index for index, gradient in enumerate(gradients) if gradient is not None]
        self._sgd([tensors[index] for index in used], [gradients[index] for index in used], [])
        if errors is not None:
            weights = parameters[f"{self._shortcut}.weight"].detach().mT
            weights.baddbmm_(inputs.mT, errors.to(weights), alpha=-self._workspace.rate)

    def _linear(self, parameters: Tensors, layer: str, inputs: Tensor) -> Tensor:
        weight = parameters[f"{layer}.weight"]
        bias = parameters.get(f"{layer}.bias")
        skips = layer == self._shortcut
        outputs = inputs.bmm((weight.detach() if skips else weight).mT)
        if bias is not None:
            outputs.add_(bias[:, None].to(outputs.dtype))
        if skips:
            self._passed = inputs, outputs.requires_grad_()
        return outputs


def _mapped(module: nn.Module) -> Callable[[Tensors, Tensor], Any]:
    return torch.vmap(partial(functional_call, module, tie_weights=False))
