"""Pieces that the loss parts share."""

from torch import Tensor

from fedtail.methods.views import Batch


def log_likelihoods(batch: Batch, logits: Tensor) -> Tensor:
    """ln softmax(z)_y for each sample."""
    return logits.log_softmax(dim=-1).gather(-1, batch.labels[..., None])[..., 0]


def cross_entropy(batch: Batch, logits: Tensor) -> Tensor:
    """The batch's mean cross-entropy on these logits. It also takes a stack of batches."""
    return -batch.mean(log_likelihoods(batch, logits))


def one_hot(labels: Tensor, like: Tensor) -> Tensor:
    """One-hot labels with the shape and type of `like`. Unlike torch's own, it can be stacked."""
    return like.new_zeros(like.shape).scatter(-1, labels[:, None], 1.0)
