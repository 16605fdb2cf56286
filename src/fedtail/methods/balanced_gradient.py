"""R, the head gradient of a class-balanced loss, summed over clients."""

import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn import functional as F

from fedtail.methods.part import Need
from fedtail.methods.views import Client, Server, Tensors

#: The name under weighted clients send their share of R.
BALANCED_GRADIENT = "balanced gradient"


def comparison_needs(reference: str) -> set[Need]:
    """Return what it takes to compare head gradients with the `global` one, or R for `tail`."""
    needs: set[Need] = {"tail", "head gradient"}
    if reference == "tail":
        needs |= {"class counts", "shared head"}
    return needs


def class_weights(server: Server, classes: Tensor | None) -> Tensors:
    """Return the announcement: 1/n_c for these classes (all, if None), and 0 for the others."""
    assert server.task.counts is not None
    counts = server.task.counts.float()
    wanted = counts > 0
    if classes is not None:
        wanted = wanted & classes
    return {"class weights": torch.where(wanted, 1 / counts, 0)}


def balanced_gradient(client: Client, by_class: bool = False) -> Tensors:
    """Return a client's share of R at the received model, or one for each class with a weight.

    It is taken by autograd, so that it holds for any kind of head.
    """
    weights = client.announced["class weights"]
    weighted = weights[client.labels] > 0
    labels = client.labels[weighted]
    features = client.features(weighted)
    head = client.head.get_parameter("weight").detach().requires_grad_()
    logits = functional_call(client.head, {"weight": head}, (features,))
    losses = F.cross_entropy(logits, labels, reduction="none") * weights[labels]
    if not by_class:
        return {BALANCED_GRADIENT: torch.autograd.grad(losses.sum(), head)[0]}
    classes = weights.nonzero()[:, 0].tolist()
    held = set(labels.tolist())
    gradients = head.new_zeros(len(classes), *head.shape)
    for index, label in enumerate(classes):
        if label in held:
            loss = losses[labels == label].sum()
            gradients[index] = torch.autograd.grad(loss, head, retain_graph=True)[0]
    return {BALANCED_GRADIENT: gradients}
