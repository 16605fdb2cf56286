"""Training a linear head on synthetic features, for CReFF and CCVR."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

from fedtail.methods.views import Tensors
from fedtail.models.classifier import HEAD_BIAS, HEAD_WEIGHT

_MOMENTUM = 0.9
_MIN_STEPS = 200
_MAX_STEPS = 5000


def as_matrix(model: Mapping[str, Tensor]) -> Tensor:
    """Return a model's linear head, with the bias as its last column."""
    return torch.cat([model[HEAD_WEIGHT], model[HEAD_BIAS][:, None]], dim=1)


def as_tensors(head: Tensor) -> Tensors:
    """Return the weight and the bias of a head that `as_matrix` made."""
    return {HEAD_WEIGHT: head[:, :-1], HEAD_BIAS: head[:, -1]}


def with_ones(features: Tensor) -> Tensor:
    """Append a 1 to each feature vector, so that a head's bias is its last column."""
    return F.pad(features, (0, 1), value=1.0)


def fit_head(head: Tensor, features: Tensor, epochs: int, batch_size: int, lr: float) -> Tensor:
    """Return the head that minibatch SGD would reach on features of (class, sample, feature).

    Small SGD steps follow the gradient flow for a time of lr × steps. Full-batch steps with
    momentum follow the same flow to the same time, in far fewer and larger operations.
    """
    classes, per_class, _ = features.shape
    inputs = with_ones(features.flatten(0, 1))
    targets = torch.eye(classes, dtype=inputs.dtype).repeat_interleave(per_class, dim=1)
    time = lr * epochs * math.ceil(len(inputs) / batch_size)
    # The loss's curvature is at most half the largest eigenvalue of the inputs' second moment.
    longest_stable = 4 / _largest_eigenvalue(inputs) / (1 - _MOMENTUM)
    steps = min(max(_MIN_STEPS, math.ceil(time / longest_stable)), _MAX_STEPS)
    rate = min(time / steps, longest_stable) * (1 - _MOMENTUM) / len(inputs)
    head = head.clone()
    velocity = torch.zeros_like(head)
    columns = inputs.T.contiguous()
    for _ in range(steps):
        errors = (head @ columns).softmax(dim=0).sub_(targets)
        velocity.addmm_(errors, inputs, beta=_MOMENTUM)
        head.sub_(velocity, alpha=rate)
    return head


def _largest_eigenvalue(inputs: Tensor) -> float:
    """Return the largest eigenvalue of the inputs' second moment, by power iteration."""
    direction = inputs.new_ones(inputs.shape[1])
    for _ in range(20):
        direction = inputs @ F.normalize(direction, dim=0) @ inputs / len(inputs)
    return max(float(direction.norm().nan_to_num(1.0)), 1e-6)
