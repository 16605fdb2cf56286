"""Your own network, as `--model package.module:factory`.

The factory is a function or a class. It may take the number of classes (as `classes` or
`num_classes`) and one sample's `shape`. In Python, `model=` also takes the factory itself or an
`nn.Module`, which you pass again as `fedtail.load(path, network=…)`.

fedtail finds the `nn.Linear` that gives the logits, and replaces that layer and any softmax or
sigmoid after it with a new head. Of several outputs, the first is used. `model.head` names another
layer to replace. A network without such a layer is used as a backbone.

Only tensors are averaged and saved. A network is refused if anything else that its
`get_extra_state` returns changes during a forward pass.

Inputs arrive in PyTorch's usual memory layout. If your network switches to channels-last, avoid
strided 1×1 convolutions on fewer than eight channels. In torch 2.13.0, their gradient can corrupt
memory on AVX2 processors.
"""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedtail.config.schema import Model
from fedtail.errors import FedtailError, unknown
from fedtail.models.catalogue import Shape
from fedtail.models.classifier import channels_first

Factory = Callable[..., nn.Module] | nn.Module

_CLASSES = ("classes", "num_classes", "n_classes", "num_labels")
_SHAPES = ("shape", "input_shape")


class _Call(NamedTuple):
    """One run of a layer."""

    layer: str
    input: Any
    output: Any


class _HeadReached(Exception):  # noqa: N818
    """Carries the features out of a forward pass that has more steps after its head."""

    def __init__(self, features: Tensor) -> None:
        self.features = features


class _WayOut(nn.Module):
    """Stands where such a head was."""

    def forward(self, features: Tensor) -> Tensor:
        raise _HeadReached(features)


class UserBackbone(nn.Module):
    """A user's network, whose output is taken as features."""

    #: Many networks call `view`, which needs the usual layout.
    channels_last = False

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs: Tensor) -> Tensor:
        try:
            outputs = self.network(channels_first(inputs))
        except _HeadReached as reached:
            return reached.features
        if isinstance(outputs, Mapping):
            outputs = outputs.get("logits", outputs)
        outputs = getattr(outputs, "logits", outputs)
        # Outputs after the first are for auxiliary losses.
        features: Tensor = outputs[0] if isinstance(outputs, tuple | list) else outputs
        return features

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        """Return the tensors alone. Other state is constant, so the network's code restores it."""
        state = super().state_dict(*arguments, **options)
        for name in _extra_state(self, options.get("prefix", "")):
            del state[name]
        return state

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        state.update(_extra_state(self, prefix))
        super()._load_from_state_dict(state, prefix, *others)


def _extra_state(network: nn.Module, prefix: str = "") -> dict[str, Any]:
    """Return what the layers' `get_extra_state` give, apart from tensors, by name in the state."""
    found = {}
    for name, layer in network.named_modules(remove_duplicate=False):
        if type(layer).get_extra_state is not nn.Module.get_extra_state:
            state = layer.get_extra_state()
            if not isinstance(state, Tensor):
                found[f"{prefix}{name}._extra_state"] = state
    return found


def _check_extra_state(backbone: UserBackbone, name: str, shape: Shape) -> None:
    """Refuse a network whose extra state changes in training, as it cannot be averaged or saved."""
    if not _extra_state(backbone):
        return
    trial = _copy_of(backbone).train()
    before = {key: repr(state) for key, state in _extra_state(trial).items()}
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        trial(torch.randn(2, *shape))
    if before != {key: repr(state) for key, state in _extra_state(trial).items()}:
        raise FedtailError(
            f"What get_extra_state returns changes while {name} trains, and only tensors can be "
            "averaged and saved. Keep that state in tensors, with register_buffer."
        )


def user_backbone(
    factory: Factory, options: Model, shape: Shape, classes: int, keeps_squashed_head: bool = False
) -> tuple[nn.Module, int]:
    """Return the user's network without its head, and the size of its features.

    The head is the layer so named, or else the linear layer that gives the network's output.
    A network that has no such layer is taken to be a backbone already. A linear layer that only a
    sigmoid or the like follows is the head too, unless the network `keeps_squashed_head`.
    """
    name = options.name
    try:
        network = _made(factory, shape, classes)
        if not isinstance(network, nn.Module):
            raise FedtailError(f"{name} returned a {type(network).__name__}, not a module.")
        backbone = UserBackbone(network).float()
        features = _take_off_head(backbone, options, shape, classes, keeps_squashed_head)
        _check_extra_state(backbone, name, shape)
    except FedtailError:
        raise
    except Exception as error:  # This runs the user's code.
        raise FedtailError(
            f"{name} failed on samples of shape {shape}: {type(error).__name__}: {error}"
        ) from error
    return backbone.train(), features


def _take_off_head(
    backbone: UserBackbone, options: Model, shape: Shape, classes: int, keeps_squashed_head: bool
) -> int:
    """Remove the head and any softmax or sigmoid after it, and return the size of the features."""
    name, head = options.name, options.head
    layers = dict(backbone.network.named_modules())
    if head is not None and head not in layers:
        raise unknown(f"layer of {name}", head, filter(None, layers))
    probe = torch.randn(2, *shape)
    calls, outputs = _traced(backbone, probe)
    if calls and isinstance(layers[calls[-1].layer], nn.Softmax | nn.LogSoftmax):
        _replace(backbone, calls[-1].layer, nn.Identity())
        calls, outputs = _traced(backbone, probe)
    if not keeps_squashed_head and isinstance(outputs, Tensor):
        heads = [call for call in calls if _could_be_head(call, layers, head)]
        if heads and _is_squashed(heads[-1].output, outputs):
            _replace(backbone, heads[-1].layer, _WayOut())
            return int(heads[-1].input.shape[1])
    if not isinstance(outputs, Tensor) or outputs.ndim != 2:
        found = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
        raise FedtailError(f"{name} must give one row of logits a sample, and gave {found}.")

    if head is None:
        for call in reversed(calls):
            if isinstance(layers[call.layer], nn.Linear) and _same(call.output, outputs):
                head = call.layer
                break
    if head is None:
        if outputs.shape[1] == classes:
            raise FedtailError(
                f"Cannot find the head of {name}. It should end in an nn.Linear and return its "
                "logits with no softmax. Another kind of head is named with --set model.head=LAYER."
            )
        return outputs.shape[1]

    head_input = next((call.input for call in reversed(calls) if call.layer == head), None)
    _replace(backbone, head, nn.Identity())
    _, features = _traced(backbone, probe)
    if not _same(head_input, features):
        raise FedtailError(f"The layer {head!r} is not the last step of {name}.")
    return int(features.shape[1])


def _could_be_head(call: _Call, layers: Mapping[str, nn.Module], named: str | None) -> bool:
    """Return whether a call is of the layer so named, or else of a linear one, on features."""
    is_layer = call.layer == named if named else isinstance(layers[call.layer], nn.Linear)
    return is_layer and isinstance(call.input, Tensor) and call.input.ndim == 2


def _is_squashed(logits: Any, outputs: Tensor) -> bool:
    """Return whether the outputs are these logits as probabilities, their logarithms, or flat."""
    if (
        not isinstance(logits, Tensor)
        or logits.numel() != outputs.numel()
        or _same(logits, outputs)
    ):
        return False
    forms = (
        logits,
        logits.softmax(-1),
        logits.log_softmax(-1),
        logits.sigmoid(),
        F.logsigmoid(logits),
    )
    return any(torch.allclose(form.flatten(), outputs.flatten(), atol=1e-6) for form in forms)


def _copy_of(module: nn.Module) -> nn.Module:
    """Return a deep copy. A weight that a hook derives, as `weight_norm` does, is derived again."""
    derived = {
        id(value): value.detach().clone()
        for layer in module.modules()
        for value in vars(layer).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(module, derived)


def _made(factory: Factory, shape: Shape, classes: int) -> object:
    """Return what the factory makes, or a copy of a ready module.

    A factory may take the number of classes and one sample's shape, by name or in that order.
    """
    if isinstance(factory, nn.Module):
        return _copy_of(factory)
    given: dict[str, object] = {}
    for name, parameter in inspect.signature(factory).parameters.items():
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if name in _CLASSES:
            given[name] = classes
        elif name in _SHAPES:
            given[name] = shape
        elif parameter.default is parameter.empty and not variadic:
            given[name] = shape if classes in given.values() else classes
    return factory(**given)


def _traced(backbone: UserBackbone, probe: Tensor) -> tuple[list[_Call], Any]:
    """Return the layers' calls, with the last leaf to run last, and the network's output."""
    calls: list[_Call] = []

    def recorder(name: str) -> Callable[..., None]:
        def record(_: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
            # A later in-place step would change the output.
            kept = output.clone() if isinstance(output, Tensor) else output
            calls.append(_Call(name, next(iter(inputs), None), kept))

        return record

    layers = backbone.network.named_modules()
    hooks = [layer.register_forward_hook(recorder(name)) for name, layer in layers]
    try:
        with torch.no_grad():
            outputs = backbone.eval()(probe)
    finally:
        for hook in hooks:
            hook.remove()
    leaves = {name for name, layer in backbone.network.named_modules() if not any(layer.children())}
    return sorted(calls, key=lambda call: call.layer in leaves), outputs


def _replace(backbone: UserBackbone, name: str, stand_in: nn.Module) -> None:
    """Put a module in a layer's place. PyTorch gives the network itself the empty name."""
    path = f"network.{name}" if name else "network"
    parent, _, child = path.rpartition(".")
    setattr(backbone.get_submodule(parent), child, stand_in)


def _same(one: Any, other: Tensor) -> bool:
    return isinstance(one, Tensor) and one.shape == other.shape and torch.equal(one, other)
