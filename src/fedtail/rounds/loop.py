"""The server's side of a round. It names no method and sees no sample."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from fedtail.agreement.counts import SAMPLE_COUNT
from fedtail.errors import CannotMaskError, DivergedError, listing, unknown
from fedtail.methods.hook_checks import (
    HookError,
    checked_clusters,
    checked_model,
    checked_model_tensors,
    checked_tensors,
)
from fedtail.methods.tail import Tail
from fedtail.methods.views import Answers, Rows, Server, ServerSamples, Tensors
from fedtail.models.classifier import HEAD_WEIGHT
from fedtail.rounds.items import HEAD_GRADIENT, TRAINED_MODEL, part_key
from fedtail.rounds.job import Job
from fedtail.rounds.packing import with_ties_settled
from fedtail.rounds.probe import Asked, Probe
from fedtail.rounds.server_hooks import Views, call, weigh
from fedtail.rounds.statistics import MEAN_HEAD_GRADIENT, PartAnswer, Train, Upload
from fedtail.rounds.workspace import Broadcast
from fedtail.seeds import generator
from fedtail.sums.cluster_models import ClusterModels
from fedtail.sums.federation import Federation
from fedtail.sums.statistic import finite
from fedtail.sums.total import Total


@dataclass
class ServerState:
    """All that the server carries from one round to the next."""

    model: Tensors
    parts: dict[str, dict[str, Any]] = field(default_factory=dict)
    round: int = 0
    #: The samples that clients have trained on, counted once for each epoch.
    samples: int = 0


@dataclass(frozen=True)
class RoundRecord:
    """What happened to each participant in one round."""

    broadcast: Broadcast
    #: Its weight before any intervention.
    proposed: Mapping[str, float]
    #: Its share of the average. Zero if it was dropped or left out.
    weights: Mapping[str, float]
    dropped: frozenset[str] = frozenset()
    #: Clients that were left out: for NaN or infinity, or because they are `absent`.
    invalid: frozenset[str] = frozenset()
    #: Clients whose report or model did not arrive.
    absent: frozenset[str] = frozenset()
    columns: Mapping[str, Mapping[str, float]] = field(default_factory=dict)

    @classmethod
    def by_size(cls, broadcast: Broadcast, sizes: Mapping[str, int]) -> "RoundRecord":
        """Return the record of a fit without training, in which every sample counts alike."""
        samples = sum(sizes.values())
        shares = {name: size / samples for name, size in sizes.items()}
        return cls(broadcast, proposed=shares, weights=shares)


@dataclass(frozen=True)
class _Stage:
    """The point of a round at which parts ask their questions."""

    before_training: bool = False
    #: Whether the answers shape the saved model for good, so that no client may be missing.
    everyone: bool = False


class RoundLoop:
    """Runs the rounds of a job one by one, and calls the parts' server hooks."""

    def __init__(
        self,
        job: Job,
        tail: Tail,
        state: ServerState,
        federation: Federation,
        window: int,
        probe: Probe | None,
        server_samples: ServerSamples | None,
    ) -> None:
        self.job = job
        self.state = state
        self.federation = federation
        #: Each client's summed share of the average, over the last `window` rounds of the run.
        self.settled_weights: dict[str, float] = {}
        self._tail = tail
        self._window = window
        self._probe = probe
        self._server_samples = server_samples
        self._stage = _Stage()

    @property
    def is_done(self) -> bool:
        return self.state.round >= self.job.training.rounds

    @property
    def is_in_window(self) -> bool:
        """Whether the last round is among those that settled scores are the mean of."""
        return self.state.round > self.job.training.rounds - self._window

    def with_layout(self, statistic: Asked) -> Asked:
        """Return a statistic with its layout, if masks or checks will need that."""
        return statistic if self._probe is None else self._probe.with_layout(statistic)

    def run_round(self) -> RoundRecord:
        """Run the next round, and return what happened in it."""
        broadcast, views = self.open_round()
        if self.job.method.trains_in_rounds:
            record = self._train_and_update(broadcast, views)
        else:
            record = self._close_without_training(broadcast)
        if self.is_in_window:
            for name, weight in record.weights.items():
                self.settled_weights[name] = self.settled_weights.get(name, 0.0) + weight
        return record

    def _train_and_update(self, broadcast: Broadcast, views: Views) -> RoundRecord:
        """Train, weigh, collect and update."""
        job, state = self.job, self.state
        names = next(iter(views.values())).participants

        reports = self._train(broadcast, names, views)
        proposed, weights = weigh(job.method, job.seed, list(reports.by_site), views)
        uploads = self._collect(broadcast.round, weights, views)
        if not uploads.by_site:
            raise _diverged(broadcast.round, names)
        shares = dict.fromkeys(weights, 0.0)
        for name in uploads.by_site:
            shares[name] = weights[name] / uploads.weight

        mean = uploads.mean(TRAINED_MODEL)
        if job.training.precision != "float64":
            mean = with_ties_settled(mean)
        updated = job.packing.unpack(mean)
        for part in job.method.using("update"):
            views[part].weights = shares
            updated = checked_model(part, self._call("update", part, views, updated), state.model)
        state.model = _dense(updated)
        state.parts = _dense(state.parts)
        state.round = broadcast.round
        absent = frozenset(reports.absent + uploads.absent)
        return RoundRecord(
            broadcast=broadcast,
            proposed=proposed,
            weights={name: shares.get(name, 0.0) for name in names},
            dropped=frozenset(name for name, weight in weights.items() if weight == 0),
            invalid=absent.union(reports.invalid, uploads.invalid),
            absent=absent,
            columns={key: cells for view in views.values() for key, cells in view.columns.items()},
        )

    def open_round(self) -> tuple[Broadcast, Views]:
        """Return what clients receive in the next round, and each part's view of that round."""
        job, number = self.job, self.state.round + 1
        if number == 1 and job.method.using("before_rounds") and not job.fits_alone:
            self._stage = _Stage(everyone=True)
            views = self._views(0, "before rounds")
            for part in job.method.using("before_rounds"):
                self._call("before_rounds", part, views)
        self._stage = _Stage(before_training=True)
        participants = self._sample(number)
        views = self._views(number, "round", participants)
        announced = {
            part: checked_tensors(part, "announce", self._call("announce", part, views))
            for part in job.method.using("announce")
        }
        clusters = self._clusters("train_clusters", views, participants)
        self._stage = _Stage()
        model = {name: tensor.clone() for name, tensor in self.state.model.items()}
        tail = next(iter(views.values())).tail
        return Broadcast(number, model, tail, _dense(announced), clusters), views

    def served(self, final: bool = False) -> Tensors:
        """Return the model to score or save: the global one, with whatever parts replace in it."""
        job, state = self.job, self.state
        self._stage = _Stage(everyone=final)
        views = self._views(state.round, "serve")
        model = dict(state.model)
        if job.fits_alone:
            return model
        # A server step may serve a whole model, which the other parts then build on.
        serving = job.method.using("serve")
        for part in sorted(serving, key=lambda name: serving[name].slot != "server step"):
            views[part].model = model
            returned = self._call("serve", part, views)
            known = job.companion_tensors | model
            model = model | checked_model_tensors(part, "serve", returned, known, job.resizable)
        model = job.companion_tensors | model
        if not finite(model.values()):
            raise DivergedError(f"The model after round {state.round} holds NaN or infinity.")
        return model

    def served_clusters(self, served: Tensors, final: bool = False) -> ClusterModels | None:
        """Return the clusters' models that go with a served one, if the method has clusters."""
        self._stage = _Stage(everyone=final)
        views = self._views(self.state.round, "serve clusters")
        for view in views.values():
            view.model = served
        return self._clusters("serve_clusters", views, self.job.order)

    def _clusters(self, hook: str, views: Views, clients: Sequence[str]) -> ClusterModels | None:
        for part in self.job.method.using(hook):
            returned = self._call(hook, part, views)
            return checked_clusters(part, hook, returned, views[part].model, clients)
        return None

    def _sample(self, number: int) -> list[str]:
        order = self.job.order
        rng = generator(self.job.seed, "participants", number)
        chosen = rng.choice(len(order), self.job.participants, replace=False)
        return [order[index] for index in sorted(chosen.tolist())]

    def _train(self, broadcast: Broadcast, names: Sequence[str], views: Views) -> Total:
        """Have the participants train, and show each part its valid reports and summed tallies."""
        job, epochs = self.job, self.job.training.epochs
        upload = None
        may_drop = any(part.drops(broadcast.round) for part in job.method.parts.values())
        if self.federation.transport.is_remote and not (may_drop or job.method.secure):
            upload = self._upload(broadcast.round)
        train = self.with_layout(Train(broadcast, epochs, upload))
        total = self.federation.total(train, names, everyone=False)
        for name in (*total.by_site, *total.invalid):
            shown = total.by_site[name].shown if name in total.by_site else {}
            self.state.samples += int(shown.get(SAMPLE_COUNT.name, job.task.sizes[name] * epochs))
        if not total.by_site:
            raise _diverged(broadcast.round, names)
        gradients = {}
        if job.method.needing("head gradient"):
            gradients = {n: reply.shown[HEAD_GRADIENT.name] for n, reply in total.by_site.items()}
        for part, view in views.items():
            view.head_gradients = gradients
            view.totals = _sent_by(part, total.sums)
        for part in job.method.using("report"):
            replies = total.by_site.items()
            views[part].reports = {name: _sent_by(part, reply.shown) for name, reply in replies}
        return total

    def _upload(self, number: int) -> Upload:
        """Return the statistic that collects a round's models."""
        job = self.job
        upload = Upload(number, by_site=bool(job.method.needing("uploads")))
        if job.method.secure and job.method.using("report"):
            head_at = job.packing.start_of(HEAD_WEIGHT)
            upload = Upload(number, head=self.state.model[HEAD_WEIGHT], head_at=head_at)
        if self._probe is None:
            return upload
        return self._probe.with_upload_layout(upload, job.packing.pack(self.state.model))

    def _collect(self, number: int, weights: Mapping[str, float], views: Views) -> Total:
        """Sum the models of the clients that have a weight, and show them to parts that ask."""
        upload = self._upload(number)
        names = [name for name, weight in weights.items() if weight > 0]
        total = self.federation.total(upload, names, weights=weights, everyone=False)
        if upload.head is not None:
            for view in views.values():
                view.mean_head_gradient = total.mean(TRAINED_MODEL)[MEAN_HEAD_GRADIENT]
        if upload.by_site:
            for name, reply in total.by_site.items():
                total.add(reply.shown, weights[name])
            packed = total.shown(TRAINED_MODEL)
            uploads = {name: self.job.packing.unpack(model) for name, model in packed.items()}
            for part in self.job.method.needing("uploads"):
                views[part].uploads = uploads
        return total

    def _close_without_training(self, broadcast: Broadcast) -> RoundRecord:
        """End the one round of a method that does not train."""
        self.state.parts = _dense(self.state.parts)
        self.state.round = broadcast.round
        return RoundRecord.by_size(broadcast, self.job.task.sizes)

    def _views(self, number: int, purpose: str, participants: Sequence[str] = ()) -> Views:
        job, state = self.job, self.state
        tail = None
        if job.method.needing("tail"):
            tail = self._tail.mask(state.model, len(job.task.classes))
        views = {}
        for name, part in job.method.parts.items():
            optional, allowed = part.optional_disclosures(), self.federation.allowed
            view = Server(
                job.task,
                number,
                state.parts.setdefault(name, {}),
                state.model,
                job.parameters,
                tail,
                generator(job.seed, purpose, name, number),
                participants=tuple(participants),
                rate=job.rate(number),
                withheld=frozenset(k for k in optional if part_key(name, k) not in allowed),
                _warn=self.federation.warn,
                _fit=lambda learner: learner.fit(self.federation, job.schema),
                _samples=self._server_samples,
                _new_model=job.new_model,
            )
            view._query = partial(self._query, name, view)
            views[name] = view
        return views

    def _call(self, hook: str, part: str, views: Views, *arguments: object) -> object:
        return call(self.job.method, self.job.seed, hook, part, views[part], *arguments)

    def _query(
        self, part: str, view: Server, announced: Tensors, rows: Rows, asked: Sequence[str] | None
    ) -> Answers:
        announced = _dense(checked_tensors(part, "query", announced))
        names = self._respondents(part, rows, asked)
        broadcast = Broadcast(view.round, dict(view.model), view.tail, {part: announced})
        question = self.with_layout(PartAnswer(broadcast, part, rows, self._stage.before_training))
        total = self.federation.total(question, names, everyone=self._stage.everyone)
        self.federation.journal.note_absences(view.round, question, total)
        if total.invalid:
            raise DivergedError(
                f"In round {view.round}, {listing(total.invalid, 5)} answered {part} with NaN or "
                "infinity."
            )
        answers = Answers(_sent_by(part, total.sums))
        pseudo_sites = self.federation.transport.pseudo_sites
        answers.contributors = tuple(name for name in total.by_site if name not in pseudo_sites)
        answers.by_site = {n: _sent_by(part, total.by_site[n].shown) for n in answers.contributors}
        return answers

    def _respondents(self, part: str, rows: Rows, asked: Sequence[str] | None) -> list[str]:
        """Return who has the rows that a part asks about, in the order of summing."""
        job, transport = self.job, self.federation.transport
        names = job.order
        if rows == "validation" and part in job.method.needing("validation rows"):
            holders = [name for name, sizes in transport.sizes.items() if rows in sizes]
            names = [name for name in job.order if name in holders]
            if job.has_global_model:
                names += [name for name in holders if name in transport.pseudo_sites]
        elif rows != "training":
            raise HookError(
                f"{part} asks about {rows!r} rows. A part may ask about training rows, and about "
                'validation rows if its needs() has "validation rows".'
            )
        if asked is None:
            return names
        for name in asked:
            if name not in job.position:
                raise unknown(f"client in a query of {part}", name, job.order)
        wanted = set(asked)
        if job.method.secure and not wanted.issuperset(set(names) - transport.pseudo_sites):
            raise CannotMaskError(
                f"{part} asks only some sites, and under --secure all must answer."
            )
        return [name for name in names if name in wanted]


def _sent_by(part: str, tensors: Tensors) -> Tensors:
    """Return a part's tensors among those of a reply or a total, by the part's own names."""
    start = part_key(part, "")
    return {key.removeprefix(start): t for key, t in tensors.items() if key.startswith(start)}


def _dense(value: Any) -> Any:
    """Lay tensors out as a checkpoint or a transport would, since layout changes rounding."""
    if isinstance(value, torch.Tensor):
        plain = value.is_contiguous() and not value.storage_offset()
        return value if plain else value.clone(memory_format=torch.contiguous_format)
    if type(value) is dict or isinstance(value, Answers):
        return {key: _dense(item) for key, item in value.items()}
    if type(value) is list:
        return [_dense(item) for item in value]
    return value


def _diverged(number: int, names: Sequence[str]) -> DivergedError:
    return DivergedError(
        f"Training diverged in round {number}: no client sent an update free of NaN and infinity "
        f"({listing(names, 5)}). Try a lower --lr."
    )
