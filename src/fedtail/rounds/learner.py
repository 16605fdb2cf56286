"""`Rounds`: the learner that trains a network by rounds of SGD, as a method's parts say."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from pydantic import InstanceOf

from fedtail.data.dataset import Array
from fedtail.data.split.census import Census
from fedtail.methods.tail import Tail
from fedtail.methods.views import ServerSamples
from fedtail.models.classifier import Classifier
from fedtail.rounds.client import client_host, memory_after
from fedtail.rounds.job import Job
from fedtail.rounds.loop import RoundLoop, ServerState
from fedtail.rounds.personal import PersonalModels
from fedtail.rounds.probe import Probe
from fedtail.rounds.statistics import ROUND_STATISTICS
from fedtail.rounds.workspace import Workspace
from fedtail.sums.federation import Federation
from fedtail.sums.learner import Learner, Model
from fedtail.sums.schema import Schema
from fedtail.sums.site import Holdings, Site
from fedtail.sums.statistic import Statistic, Tensors


class _ClientModels(Workspace):
    """A workspace that can also be scored with the tensors that each client keeps."""

    def kept_by(self, site: Site, rounds: int) -> Tensors:
        return client_host(site.holdings).kept(site, memory_after(site, rounds)[0])


class Rounds(Learner):
    """Runs a job. A site needs only that, and the server also the other fields."""

    job: InstanceOf[Job]
    tail: InstanceOf[Tail] = Tail(0)
    census: InstanceOf[Census] | None = None
    #: The number of last rounds whose weights give the class mix that the model assumes.
    window: int = 1
    server_samples: InstanceOf[ServerSamples] | None = None

    def statistics(self, schema: Schema) -> Sequence[type[Statistic]]:
        learners = self.job.method.learners.values()
        return [*ROUND_STATISTICS, *(kind for one in learners for kind in one.statistics(schema))]

    def network(self, schema: Schema) -> Classifier:
        model = self.job.new_model()
        model.companion = self.job.new_companion()
        return model

    def loaded(self, holdings: Holdings) -> Workspace:
        return _ClientModels(holdings, self.job)

    def fit(self, federation: Federation, schema: Schema) -> Model:
        loop = self.loop(federation)
        while not loop.is_done:
            loop.run_round()
        served = loop.served(final=True)
        personal = PersonalModels(loop).stacked(loop.state.round, served)
        clusters = loop.served_clusters(served, final=True)
        class_mixes = self.class_mixes(loop.settled_weights)
        return Model(schema, served, class_mixes, personal or {}, clusters=clusters)

    def loop(self, federation: Federation, state: ServerState | None = None) -> RoundLoop:
        """Return the rounds, to be run one by one from a state or from the start."""
        probe = None
        if federation.needs_layouts:
            probe = Probe(self.job.schema, self, federation.disclosure)
        state = state or ServerState(self.job.initial_tensors()[0])
        return RoundLoop(
            self.job, self.tail, state, federation, self.window, probe, self.server_samples
        )

    def class_mixes(self, weights: Mapping[str, float]) -> Array:
        """Return the class mix of the global model, or else of each client's own, in rows."""
        if self.job.has_global_model:
            return self._class_mix(weights)[None]
        return np.array([self._class_mix({name: 1.0}) for name in self.job.order])

    def cluster_mixes(self, members: Sequence[str], shared: Array) -> tuple[Array, Array]:
        """Return the class mix that a cluster's logits assume, and the prevalence of its risks.

        `shared` is the mix of the shared model's logits. One shift makes risks of every model's.
        """
        assert self.census is not None
        job, target = self.job, self.job.target
        training_mix = target.shares(self.census.tallies_of(job.order).sum(axis=0))
        to_risks = target.odds(training_mix) / target.odds(shared)
        if job.method.using("train_clusters"):
            assumed = self._class_mix({name: job.task.sizes[name] for name in members})
            return assumed, target.mix_with(target.odds(assumed) * to_risks)
        prevalence = target.shares(self.census.tallies_of(members).sum(axis=0))
        return target.mix_with(target.odds(prevalence) / to_risks), prevalence

    def _class_mix(self, weights: Mapping[str, float]) -> Array:
        """Return the clients' mixes as they were weighed, and as the parts then change that."""
        assert self.census is not None
        job, target = self.job, self.job.target
        names = sorted(name for name, weight in weights.items() if weight > 0)
        shares = np.array([weights[name] for name in names])
        tallies = self.census.tallies_of(names)
        sizes = target.samples(tallies)
        trained_mix = target.shares(shares / shares.sum() / sizes @ tallies * sizes.sum())
        training_mix = target.shares(self.census.tallies_of(job.order).sum(axis=0))
        odds = (torch.from_numpy(target.odds(mix)) for mix in (trained_mix, training_mix))
        return target.mix_with(job.method.served_odds(*odds).numpy())
