"""Clients in memory that answer `direct`'s questions, and a fit over them."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import torch
from fedtail.methods.direct.direct_fit import fit_direct
from fedtail.methods.direct.direct_part import Direct
from fedtail.methods.direct.questions import carry_out
from fedtail.methods.direct.row_samples import Rows, sampled_rows, survey
from torch import Tensor, nn

from fedtail.models.input_form import InputForm


@dataclass
class Federation:
    """Rows spread over clients by `owners`. It records the totals of each query."""

    inputs: Tensor
    labels: Tensor
    owners: Tensor | None = None
    groups: Tensor | None = None
    history: list = field(default_factory=list)

    def client(self, rows, announced=None):
        inputs = self.inputs[rows]
        groups = None if self.groups is None else self.groups[rows]
        return SimpleNamespace(
            labels=self.labels[rows],
            counts=self.counts(),
            groups=groups,
            inputs=inputs.__getitem__,
            announced=announced,
        )

    def counts(self, classes=0):
        if self.labels.ndim == 2:
            return (self.labels == 1).sum(dim=0)
        return self.labels.bincount(minlength=classes)

    def query(self, announced):
        owners = torch.zeros(len(self.labels)) if self.owners is None else self.owners
        announced = self.cast(announced)
        totals = {}
        for owner in owners.unique():
            for name, tensor in Direct().answer(self.client(owners == owner, announced)).items():
                assert tensor.shape == totals.get(name, tensor).shape
                totals[name] = totals.get(name, 0) + tensor.double()
        self.history.append(totals)
        return totals

    def cast(self, tensors):
        dtype = self.inputs.dtype
        return {name: t.to(dtype) if t.is_floating_point() else t for name, t in tensors.items()}

    def run(self, steps):
        return carry_out(steps, self.query)

    def population(self):
        return self.run(survey(self.counts(), 7, self.groups is not None, self.labels.ndim == 2))

    def rows(self, sample) -> Rows:
        chunks = list(sampled_rows(self.client(slice(None)), sample))
        names = [name for name, value in vars(chunks[0]).items() if value is not None]
        return Rows(*(torch.cat([vars(rows)[name] for rows in chunks]) for name in names))

    def fit(self, kind="table", classes=0, withheld=(), warn=None, features=48, mirrors=False):
        shape = tuple(self.inputs.shape[1:])
        numeric = ()
        if kind == "table":
            numeric = tuple(((self.inputs != 0) & (self.inputs != 1)).any(dim=0).tolist())
        form = InputForm(
            kind,
            shape,
            numeric,
            mirrors,
            self.groups is not None,
            multi_label=self.labels.ndim == 2,
        )
        counts = self.counts(classes)
        others = (self.labels == 0).sum(dim=0)
        rng = np.random.default_rng(0)
        tensors = fit_direct(self.query, counts, form, rng, withheld, warn, features, others=others)
        backbone, head = Direct().whole_model(form, len(counts))
        model = nn.Sequential()
        model.add_module("backbone", backbone)
        model.add_module("head", head)
        unfitted = model.state_dict()
        assert tensors.keys() == unfitted.keys()
        for name, tensor in self.cast(tensors).items():
            assert tensor.ndim == unfitted[name].ndim
            module, buffer = name.split(".")
            setattr(model.get_submodule(module), buffer, tensor)
        return model.eval()


def blobs(counts, columns=4, apart=2.0, seed=0, dtype=torch.float32):
    """Give Gaussian classes of these sizes, class c being shifted along column c."""
    labels = torch.repeat_interleave(torch.tensor(counts))
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(len(labels), columns, generator=generator, dtype=dtype)
    inputs[torch.arange(len(labels)), labels % columns] += apart
    return inputs, labels


def waves(counts, shape, seed=0):
    """Give noisy signals or images whose class is their frequency along the last dimension."""
    labels = torch.repeat_interleave(torch.tensor(counts))
    generator = torch.Generator().manual_seed(seed)
    phases = 6.3 * torch.rand(len(labels), 1, generator=generator)
    lines = torch.sin(0.7 * (1 + labels[:, None]) * torch.arange(shape[-1]) + phases)
    noise = 0.3 * torch.randn(len(labels), *shape, generator=generator)
    return noise + lines.view(len(labels), *[1] * (len(shape) - 1), -1), labels
