"""A model's forward pass for a stack of clients, each with its own parameters and batch."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.func import functional_call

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


def stacked_forward(model: Classifier) -> Callable[[Tensors, Tensor], Outputs]:
    """`torch.vmap` does this for any model. A perceptron is written out, which is quicker."""
    layers = list(model.backbone.named_children())
    plain = (
        type(model.backbone) is nn.Sequential
        and repr(layers[0][1] if layers else None) == repr(nn.Flatten())
        and all(type(layer) in (nn.Linear, nn.ReLU) for _, layer in layers[1:])
        and type(model.head) is nn.Linear
        and all(parameter.requires_grad for parameter in model.parameters())
    )
    if not plain:
        return torch.vmap(partial(functional_call, model, tie_weights=False))

    def forward(parameters: Tensors, inputs: Tensor) -> Outputs:
        features, fresh = inputs.flatten(2), False
        for name, layer in layers[1:]:
            if isinstance(layer, nn.Linear):
                features, fresh = _linear(parameters, f"backbone.{name}", features), True
            else:
                features, fresh = features.relu_() if fresh else features.relu(), False
        return features, _linear(parameters, "head", features)

    return forward


def _linear(parameters: Tensors, layer: str, inputs: Tensor) -> Tensor:
    outputs, bias = inputs.bmm(parameters[f"{layer}.weight"].mT), parameters.get(f"{layer}.bias")
    return outputs if bias is None else outputs.add_(bias[:, None].to(outputs.dtype))
