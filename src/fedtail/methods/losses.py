"""Pieces that the loss parts share."""

from torch import Tensor

from fedtail.data.targets import MultiTarget, Target
from fedtail.methods.views import Batch


def cross_entropy(batch: Batch, logits: Tensor) -> Tensor:
    """Return the batch's mean cross-entropy on these logits. It also takes a stack of batches."""
    return -batch.mean(log_likelihoods(logits, batch.labels, batch.soft_labels))


def log_likelihoods(logits: Tensor, labels: Tensor, soft_labels: Tensor | None = None) -> Tensor:
    """Return ln p(label) for each sample. For several labels, that sums over the known ones."""
    target = MultiTarget if labels.ndim == logits.ndim else Target
    return target.log_likelihoods(logits, labels, soft_labels)


def divergences(teacher: Tensor, student: Tensor, temperature: float) -> Tensor:
    """Return KL(softmax(teacher/T) ‖ softmax(student/T)) for each row of logits."""
    taught = (teacher / temperature).log_softmax(dim=1)
    learned = (student / temperature).log_softmax(dim=1)
    return (taught.exp() * (taught - learned)).sum(dim=1)


def class_shares(batch: Batch, logits: Tensor) -> Tensor:
    """Return each sample's share of each class: its soft labels, or else its label as one-hot."""
    return one_hot(batch.labels, logits) if batch.soft_labels is None else batch.soft_labels


def one_hot(labels: Tensor, template: Tensor) -> Tensor:
    """Return one-hot labels of the template's shape and type. Unlike torch's own, it stacks."""
    return template.new_zeros(template.shape).scatter(-1, labels[:, None], 1.0)
