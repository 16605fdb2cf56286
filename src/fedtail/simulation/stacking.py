"""A model's forward pass for a stack of clients, each with its own parameters and batch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fedtail.config.schema import Training
from fedtail.federation.step import Outputs
from fedtail.methods.views import Tensors
from fedtail.models.classifier import Classifier


def obstacle(model: nn.Module) -> str | None:
    """Why stacking this model would give wrong results, if it would."""
    if any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in model.modules()):
        return "BatchNorm would count a short batch's padding"
    if any(True for _ in model.buffers()):
        return "the model has buffers, which training may change"
    if len(list(model.named_parameters(remove_duplicate=False))) > len(list(model.parameters())):
        return "the model ties some of its parameters"
    return None


def is_perceptron(model: Classifier) -> bool:
    """Whether the backbone is a flattening, then linear layers and ReLUs that all train."""
    layers = list(model.backbone.children())
    return (
        type(model.backbone) is nn.Sequential
        and repr(layers[0] if layers else None) == repr(nn.Flatten())
        and all(type(layer) in (nn.Linear, nn.ReLU) for layer in layers[1:])
        and all(parameter.requires_grad for parameter in model.parameters())
    )


def shortcut_layer(model: Classifier, training: Training) -> str | None:
    """The first layer of a perceptron under plain SGD, whose gradient need not be stored.

    That gradient is inputsᵀ·δ, with δ the gradient at the layer's outputs, so one matrix product
    can add it straight onto the weights. That saves most of a step's memory traffic.
    """
    if training.momentum or training.weight_decay or not is_perceptron(model):
        return None
    layers = list(model.backbone.named_children())[1:2]
    return next((f"backbone.{n}" for n, layer in layers if isinstance(layer, nn.Linear)), None)


class StackedModel:
    """`torch.vmap` does this for any model. A perceptron is written out, which is quicker."""

    def __init__(self, model: Classifier, training: Training) -> None:
        self._model, self._written_out = model, is_perceptron(model)
        self._layers = list(model.backbone.named_children())[1:]
        self.shortcut = shortcut_layer(model, training)
        #: The inputs and outputs of that layer in the latest pass.
        self.passed: tuple[Tensor, ...] = ()

    def __call__(self, parameters: Tensors, inputs: Tensor) -> Outputs:
        if not self._written_out:
            outputs: Outputs = _mapped(self._model)(parameters, inputs)
            return outputs
        features = inputs.flatten(2)
        for name, layer in self._layers:
            linear = isinstance(layer, nn.Linear)
            features = (
                self._linear(parameters, f"backbone.{name}", features)
                if linear
                else features.relu()
            )
        if type(self._model.head) is nn.Linear:
            return features, self._linear(parameters, "head", features)
        head = {name: parameters[f"head.{name}"] for name, _ in self._model.head.named_parameters()}
        return features, _mapped(self._model.head)(head, features)

    def _linear(self, parameters: Tensors, layer: str, inputs: Tensor) -> Tensor:
        weight, bias = parameters[f"{layer}.weight"], parameters.get(f"{layer}.bias")
        skips = layer == self.shortcut
        outputs = inputs.bmm((weight.detach() if skips else weight).mT)
        if bias is not None:
            outputs.add_(bias[:, None].to(outputs.dtype))
        if skips:
            self.passed = inputs, outputs.requires_grad_()
        return outputs


def _mapped(module: nn.Module) -> Callable[[Tensors, Tensor], Any]:
    return torch.vmap(partial(functional_call, module, tie_weights=False))
