"""A user's own network, taken apart into a backbone and the head that fedtail replaces."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fedtail.errors import FedtailError, unknown
from fedtail.models.classifier import channels_first
from fedtail.models.small import Shape

Factory = Callable[..., nn.Module] | nn.Module

_CLASSES = ("classes", "num_classes", "n_classes", "num_labels")
_SHAPES = ("shape", "input_shape")


class OwnBackbone(nn.Module):
    #: Many networks call `view`, which needs the usual layout.
    channels_last = False

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.network(channels_first(inputs))
        features: Tensor = getattr(outputs, "logits", outputs)
        return features


def own_backbone(
    factory: Factory, name: str, head: str | None, shape: Shape, classes: int
) -> tuple[nn.Module, int]:
    """The head is the layer so named, or else the linear layer that gives the network's output.

    A network that has no such layer is taken to be a backbone already.
    """
    try:
        backbone = OwnBackbone(_made(factory, shape, classes))
        if not isinstance(backbone.network, nn.Module):
            raise FedtailError(
                f"{name} returned a {type(backbone.network).__name__}, not a module."
            )
        layers = dict(backbone.network.named_modules())
        if head is not None and head not in layers:
            raise unknown(f"layer of {name}", head, filter(None, layers))
        probe = torch.randn(2, *shape)
        calls, outputs = _traced(backbone.float(), probe)
        if calls and isinstance(layers[calls[-1][0]], nn.Softmax | nn.LogSoftmax):
            _remove(backbone, calls[-1][0])
            calls, outputs = _traced(backbone, probe)
        if not isinstance(outputs, Tensor) or outputs.ndim != 2:
            found = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
            raise FedtailError(f"{name} must give one row of logits a sample, and gave {found}.")
        if head is None:
            last = (n for n, _, given in reversed(calls) if _same(given, outputs))
            head = next((n for n in last if isinstance(layers[n], nn.Linear)), None)
        if head is not None:
            features = next((taken for n, taken, _ in reversed(calls) if n == head), None)
            _remove(backbone, head)
            if not _same(features, outputs := _traced(backbone, probe)[1]):
                raise FedtailError(f"The layer {head!r} is not the last step of {name}.")
        elif outputs.shape[1] == classes:
            raise FedtailError(
                f"Cannot find the head of {name}. It should end in an nn.Linear and return its "
                "logits with no softmax. Another kind of head is named with --set model.head=LAYER."
            )
    except FedtailError:
        raise
    except Exception as error:  # This runs the user's code.
        raise FedtailError(
            f"{name} failed on samples of shape {shape}: {type(error).__name__}: {error}"
        ) from error
    return backbone.train(), outputs.shape[1]


def _made(factory: Factory, shape: Shape, classes: int) -> nn.Module:
    """A factory may take the number of classes and one sample's shape, by name or in that order."""
    if isinstance(factory, nn.Module):
        return copy.deepcopy(factory)
    known: dict[str, object] = dict.fromkeys(_CLASSES, classes) | dict.fromkeys(_SHAPES, shape)
    given: dict[str, object] = {}
    for name, parameter in inspect.signature(factory).parameters.items():
        needed = parameter.default is parameter.empty and "VAR" not in parameter.kind.name
        if name in known or needed:
            given[name] = known.get(name, shape if classes in given.values() else classes)
    return factory(**given)


def _traced(backbone: OwnBackbone, probe: Tensor) -> tuple[list[tuple[str, Any, Any]], Any]:
    """Each layer's name, input and output, with the last layer to run last. And the result."""
    calls: list[tuple[str, Any, Any]] = []

    def recorder(name: str) -> Callable[..., None]:
        def record(_: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
            # A later in-place step would change the output.
            kept = output.clone() if isinstance(output, Tensor) else output
            calls.append((name, next(iter(inputs), None), kept))

        return record

    layers = backbone.network.named_modules()
    hooks = [layer.register_forward_hook(recorder(name)) for name, layer in layers]
    try:
        with torch.no_grad():
            outputs = backbone.eval()(probe)
    finally:
        for hook in hooks:
            hook.remove()
    leaves = {n for n, layer in backbone.network.named_modules() if not any(layer.children())}
    return sorted(calls, key=lambda call: call[0] in leaves), outputs


def _remove(backbone: OwnBackbone, name: str) -> None:
    parent, _, own = f"network.{name}".rstrip(".").rpartition(".")
    setattr(backbone.get_submodule(parent), own, nn.Identity())


def _same(one: Any, other: Tensor) -> bool:
    return isinstance(one, Tensor) and one.shape == other.shape and torch.equal(one, other)
