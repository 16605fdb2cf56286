"""R, the head gradient of a class-balanced loss, summed over clients."""

import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn import functional as F

from fedtail.methods.part import Need
from fedtail.methods.views import Client, Server, Tensors

#: The name under which clients send their share of R.
BALANCED_GRADIENT = "balanced gradient"


def comparison_needs(reference: str) -> set[Need]:
    """What it takes to compare head gradients with the `global` one, or with R for `tail`."""
    more: set[Need] = {"class counts", "shared head"} if reference == "tail" else set()
    return more | {"tail", "head gradient"}


def class_weights(server: Server, classes: Tensor | None) -> Tensors:
    """The announcement: 1/n_c for these classes (all, if None), and 0 for the others."""
    assert server.task.counts is not None
    counts = server.task.counts.float()
    wanted = counts > 0 if classes is None else classes & (counts > 0)
    return {"class weights": torch.where(wanted, 1 / counts, 0)}


def balanced_gradient(client: Client, by_class: bool = False) -> Tensors:
    """A client's share of R at the received model, or one for each class with a weight.

    It is taken by autograd, so that it holds for any kind of head.
    """
    weights = client.announced["class weights"]
    which = weights[client.labels] > 0
    labels, features = client.labels[which], client.features(which)
    head = client.head.get_parameter("weight").detach().requires_grad_()
    logits = functional_call(client.head, {"weight": head}, (features,))
    losses = F.cross_entropy(logits, labels, reduction="none") * weights[labels]
    if not by_class:
        return {BALANCED_GRADIENT: torch.autograd.grad(losses.sum(), head)[0]}
    classes, held = weights.nonzero()[:, 0].tolist(), set(labels.tolist())
    gradients = head.new_zeros(len(classes), *head.shape)
    for index, label in enumerate(classes):
        if label in held:
            loss = losses[labels == label].sum()
            gradients[index] = torch.autograd.grad(loss, head, retain_graph=True)[0]
    return {BALANCED_GRADIENT: gradients}
