"""Checks of what users' parts define and return. Each message names the part and the hook."""

import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from difflib import get_close_matches
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor

from fedtail.errors import FedtailError, listing, nearest
from fedtail.methods.part import HOOKS, Part, Slot, import_name, overrides
from fedtail.methods.views import Batch, Tensors
from fedtail.sums.cluster_models import ClusterModels

#: How like a hook's name a method's must be to count as a slip of the hand.
_SLIP_SIMILARITY = 0.75


class HookError(FedtailError):
    """A part broke the protocol, so it would fail on any data."""


def check_hook_names(part: type[Part]) -> None:
    """Refuse a method that looks meant for a hook which the part leaves alone.

    That is one with nearly the hook's name and as many arguments, which the part never calls.
    """
    methods = {
        name: member
        for owner in reversed(part.__mro__)
        if owner not in Part.__mro__
        for name, member in vars(owner).items()
        if isinstance(member, FunctionType)
    }
    called = {name for method in methods.values() for name in _names_used(method.__code__)}
    unused_hooks = [hook for hook in HOOKS if not overrides(part, hook)]
    for name, method in methods.items():
        if name in HOOKS or name in called or name.startswith("_"):
            continue
        for hook in get_close_matches(name.lower(), unused_hooks, cutoff=_SLIP_SIMILARITY):
            if _argument_count(method) == _argument_count(getattr(Part, hook)):
                raise HookError(
                    f"{import_name(part)} defines {name}, which is not a hook and is never "
                    f"called. Did you mean {hook!r}? If it is a helper, start its name with _."
                )


def checked_tensors(part: str, hook: str, returned: object) -> Tensors:
    """Return what a hook returned, if that is tensors by name."""
    if not isinstance(returned, Mapping):
        raise HookError(f"{part}'s {hook} must return a dict of tensors, not {_kind(returned)}.")
    for key, value in returned.items():
        if not (isinstance(key, str) and isinstance(value, Tensor)):
            raise HookError(
                f"{part}'s {hook} gives {_kind(value)} for {key!r}, where a tensor with a name "
                "is needed. Wrap numbers in torch.tensor."
            )
    return dict(returned)


def checked_state(part: str, hook: str, returned: object, before: Mapping[str, Tensor]) -> Tensors:
    """Return a client's new state without its gradients, if it has the old one's shapes."""
    state = checked_tensors(part, hook, returned)
    if state.keys() != before.keys():
        raise HookError(
            f"{part}'s {hook} returned a state with the keys {sorted(state)}, but its client_state "
            f"has {sorted(before)}. They must match."
        )
    for key, tensor in state.items():
        if tensor.shape != before[key].shape:
            raise HookError(
                f"{part}'s {hook} changed the shape of its state {key!r} from "
                f"{tuple(before[key].shape)} to {tuple(tensor.shape)}. Shapes must stay as "
                "client_state gave them."
            )
    return {key: tensor.detach() for key, tensor in state.items()}


def checked_transform(part: str, returned: Any) -> tuple[Batch, object]:
    """Return the batch and the state that a `transform` returned."""
    batch, state = _pair(part, "transform", "batch", returned)
    if not isinstance(batch, Batch):
        raise HookError(f"{part}'s transform must return a Batch first, not {_kind(batch)}.")
    return batch, state


def checked_loss(part: str, slot: Slot, returned: Any) -> tuple[Tensor, object]:
    """Return the scalar and the state that a `loss` returned."""
    loss, state = _pair(part, "loss", "loss", returned)
    if isinstance(loss, int | float) and slot != "loss":
        # A penalty that is switched off may give a plain 0.
        return loss, state  # type: ignore[return-value]
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise HookError(
            f"{part}'s loss must be one number, not {_kind(loss)}. "
            "step.mean(values) averages a value for each sample."
        )
    return loss, state


def checked_model_tensors(
    part: str, hook: str, returned: object, model: Mapping[str, Tensor], resizable: Collection[str]
) -> Tensors:
    """Return tensors that are to replace a model's, if the model has such tensors."""
    tensors = checked_tensors(part, hook, returned)
    for name, tensor in tensors.items():
        if name not in model:
            close = nearest(name, model)
            hint = f"Did you mean {close!r}?" if close else f"It has {listing(model)}."
            raise HookError(f"{part}'s {hook} gives {name!r}, which the model lacks. {hint}")
        if tensor.shape != model[name].shape and name not in resizable:
            raise HookError(
                f"{part}'s {hook} gives {name!r} the shape {tuple(tensor.shape)}, and the model "
                f"needs {tuple(model[name].shape)}."
            )
    return tensors


def checked_model(part: str, returned: object, model: Mapping[str, Tensor]) -> Tensors:
    """Return the whole model that an `update` returned."""
    tensors = checked_model_tensors(part, "update", returned, model, ())
    lacking = [name for name in model if name not in tensors]
    if lacking:
        raise HookError(f"{part}'s update must return every tensor, and lacks {listing(lacking)}.")
    return tensors


def checked_clusters(
    part: str, hook: str, returned: Any, model: Mapping[str, Tensor], clients: Sequence[str]
) -> ClusterModels:
    """Return the clusters that a hook gave. The clients that it left out share one, of `model`."""
    if not isinstance(returned, Sequence) or not all(isinstance(x, tuple) for x in returned):
        raise HookError(f"{part}'s {hook} must return a list of pairs of clients and tensors.")
    left_out = dict.fromkeys(clients)
    sites, changes = [], []
    for members, tensors in returned:
        for name in members:
            if name not in left_out:
                raise HookError(f"{part}'s {hook} lists {name!r} twice, or it takes no part.")
            del left_out[name]
        if members:
            sites.append(list(members))
            changes.append(checked_model_tensors(part, hook, tensors, model, ()))
    if left_out:
        sites.append(list(left_out))
        changes.append({})
    names = [name for name in model if any(name in changed for changed in changes)]
    stacks = {name: torch.stack([c.get(name, model[name]) for c in changes]) for name in names}
    return ClusterModels(sites, stacks)


def _pair(part: str, hook: str, first: str, returned: Any) -> tuple[Any, Any]:
    if not (isinstance(returned, tuple | list) and len(returned) == 2):
        raise HookError(f"{part}'s {hook} must return ({first}, state), not {_kind(returned)}.")
    return returned[0], returned[1]


def _kind(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    return "None" if value is None else f"a value of type {type(value).__name__}"


def _argument_count(function: FunctionType) -> int:
    return len(inspect.signature(function).parameters)


def _names_used(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_used(constant)
