"""Sites in one process that hold rows of arrays, and fits of `direct` over them."""

from collections import OrderedDict
from dataclasses import dataclass, replace

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import Tensor, nn

from fedtail.data.dataset import Column
from fedtail.data.preprocessing import Preprocessing
from fedtail.data.targets import target_of
from fedtail.direct.learner import Direct
from fedtail.direct.row_samples import Rows, sampled_rows, survey
from fedtail.models.input_form import InputForm
from fedtail.sums.arguments import in_precision
from fedtail.sums.federation import Federation
from fedtail.sums.policy import Disclosure, Policy
from fedtail.sums.schema import Schema
from fedtail.sums.site import Holdings, Samples, Site
from fedtail.sums.steps import carry_out
from fedtail.sums.transport import InProcess


class ThroughTypes(InProcess):
    """Sites that get each request as real ones do: taken apart, and rebuilt by its types."""

    def exchange(self, requests, names, everyone):
        adapters = [TypeAdapter(type(request)) for request in requests]
        rebuilt = [
            adapter.validate_python(adapter.dump_python(request))
            for adapter, request in zip(adapters, requests, strict=True)
        ]
        return super().exchange(rebuilt, names, everyone)


@dataclass
class ArraySites:
    """Rows that are already scaled, spread over sites by `owners`. Images have channels first."""

    inputs: Tensor
    labels: Tensor
    owners: Tensor | None = None
    groups: Tensor | None = None
    kind: str = "table"
    classes: int = 0
    blocks: tuple = ()
    mirrors: bool = False
    declared: bool = False

    def __post_init__(self):
        owners = torch.zeros(len(self.labels)) if self.owners is None else self.owners
        shards = {f"site {int(o)}": np.flatnonzero(owners == o) for o in owners.unique()}
        several = self.labels.ndim == 2
        classes = self.labels.shape[1] if several else max(self.classes, int(self.labels.max()) + 1)
        target = target_of([f"class {index}" for index in range(classes)], several)
        shape, numeric = tuple(self.inputs.shape[1:]), ()
        if self.kind == "table":
            numeric = tuple(((self.inputs != 0) & (self.inputs != 1)).any(dim=0).tolist())
        grouped = self.groups is not None
        form = InputForm(
            self.kind, shape, numeric, self.mirrors, grouped, self.declared, several, self.blocks
        )
        stored = self.inputs.permute(0, 2, 3, 1) if self.kind == "image" else self.inputs
        is_flat = len(shape) == 1
        unscaled = Preprocessing(
            kind="table" if is_flat else self.kind,
            raw_shape=tuple(stored.shape[1:]),
            mean=(0.0,) * shape[0],
            scale=(1.0,) * shape[0],
            columns=tuple(Column(name=f"x{index}") for index in range(shape[0] * is_flat)),
            pixels=False,
        )
        self.schema = Schema(
            unscaled.form,
            unscaled,
            form,
            target,
            sizes={name: len(rows) for name, rows in shards.items()},
            tally=tuple(target.tally(self.labels.numpy()).tolist()),
            dtype=self.inputs.dtype,
        )
        groups = self.groups.numpy() if grouped else None
        self.samples = Samples(
            stored.contiguous().numpy(), self.labels.numpy(), shards, groups=groups
        )

    def sites(self, disclosure=None):
        """Return new sites, with nothing in their caches."""
        holdings = Holdings(self.schema, self.samples)
        return [Site(name, Policy(disclosure), holdings) for name in self.samples.shards]

    def federation(self, learner=None, withheld=(), transport=InProcess, **options):
        """Return a federation that may ask what a learner declares, less the withheld items."""
        learner = learner or Direct()
        disclosure = Disclosure.of(
            learner.statistics(self.schema), learner.items(self.schema, "direct")
        )
        allowed = set(disclosure.optional) - {f"direct: {name}" for name in withheld}
        return Federation(transport(self.sites(disclosure)), disclosure, allowed=allowed, **options)

    def run(self, steps):
        """Carry out some steps of a fit, and return their result."""
        federation = self.federation()
        return carry_out(
            steps, lambda asked: federation.sum(*in_precision(asked, self.schema.dtype))
        )

    def population(self):
        """Return what the server knows of the rows."""
        form = self.schema.inputs
        return self.run(survey(self.schema.counts, 7, form.grouped, form.multi_label))

    def rows(self, sample):
        """Return all sites' rows in a sample, in the order of the arrays."""
        pooled = replace(self, owners=None).sites()[0]
        chunks = [vars(rows) for rows in sampled_rows(pooled, sample)]
        names = [name for name, value in chunks[0].items() if value is not None]
        return Rows(**{name: torch.cat([chunk[name] for chunk in chunks]) for name in names})

    def fit(self, learner=None, **options):
        """Return a fitted network that gives logits. `self.journal` then has the fit's traffic."""
        learner = learner or Direct(features=48)
        federation = self.federation(learner, **options)
        tensors = learner.fit(federation, self.schema).tensors
        self.journal = federation.journal
        network = learner.network(self.schema).to(self.schema.dtype)
        network.resize_buffers(tensors)
        network.load_state_dict(tensors)
        return nn.Sequential(OrderedDict(backbone=network.backbone, head=network.head)).eval()
