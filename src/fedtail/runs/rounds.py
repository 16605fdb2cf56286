"""A recorded run of rounds: when to score, when to checkpoint, and how to pick up again."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace

from fedtail.errors import listing
from fedtail.evaluation.predictions import SentModel
from fedtail.events import Notice, Reached
from fedtail.rounds.learner import Rounds
from fedtail.rounds.loop import RoundRecord, ServerState
from fedtail.rounds.memory import Memory
from fedtail.rounds.personal import PersonalModels
from fedtail.runs.risk_correction import early_round, fit_correction
from fedtail.runs.scoreboard import Scoreboard
from fedtail.simulation.simulated_clients import SimulatedClients
from fedtail.sums.cluster_models import ClusterModels
from fedtail.sums.learner import Model
from fedtail.sums.statistic import Tensors

#: A round is followed by a checkpoint unless that would take more than this share of the time.
_CHECKPOINT_SHARE = 0.03

#: Gives a round's exact effects, as columns of `clients.csv`.
Audit = Callable[[RoundRecord], Mapping[str, Mapping[str, float]]]


class RoundRunner:
    """Takes a run from its last checkpoint, or from the start, to its last round."""

    def __init__(
        self,
        rounds: Rounds,
        scoreboard: Scoreboard,
        simulated: SimulatedClients | None = None,
        audit: Audit | None = None,
    ) -> None:
        """`simulated` clients' memories go into the checkpoint. Real sites save their own."""
        self._rounds = rounds
        self._scoreboard = scoreboard
        self._config = scoreboard.setup.config
        self._simulated = simulated
        self._audit = audit
        self._next_checkpoint = 0.0
        #: The served model of the last round, while its scoring waits for the next exchange.
        self._unscored: Tensors | None = None
        #: The clusters' models that go with the last served model.
        self._clusters: ClusterModels | None = None
        #: The global model of an early round, by which the final model's risks are corrected.
        self._early: Tensors | None = None
        self._loop = rounds.loop(scoreboard.federation, self._resumed_state())
        self._move_window()
        self._loop.settled_weights = scoreboard.progress.weights
        self._personal = PersonalModels(self._loop)
        scoreboard.total_of = self._personal.score

    def finish(self) -> Model:
        """Run the remaining rounds, and return the model to save."""
        loop, scoreboard = self._loop, self._scoreboard
        served = None
        self._score_postponed()
        while not loop.is_done:
            served = self._next_round()
        if served is None:
            # The run was stopped after its last checkpoint, which already counts these queries.
            with loop.federation.journal.uncounted():
                served = self._served()
            scoreboard.replace_lost_evidence(self._sent_model(served, is_last=True))
        scoreboard.samples_trained = loop.state.samples
        personal = self._personal.stacked(loop.state.round, served) or {}
        class_mixes = self._rounds.class_mixes(loop.settled_weights)
        model = Model(loop.job.schema, served, class_mixes, personal, clusters=self._clusters)
        return replace(model, risk_correction=scoreboard.risk_correction)

    def _next_round(self) -> Tensors | None:
        """Run one round, and return its served model if it was scored."""
        loop, scoreboard, scoring = self._loop, self._scoreboard, self._config.scoring
        with scoreboard.timed("train"):
            record = loop.run_round()
        number = loop.state.round
        if number == early_round(self._config.training):
            self._early = {name: tensor.clone() for name, tensor in loop.state.model.items()}
        if self._audit and number % (scoring.audit_every or 1) == 0:
            with scoreboard.timed("scoring"):
                record = replace(record, columns={**record.columns, **self._audit(record)})
        with scoreboard.timed("train"):
            scoreboard.logs.add_round(number, record)
        diverged = sorted(record.invalid - record.absent)
        if diverged:
            text = f"Round {number}: left out {listing(diverged, 5)}, for NaN or infinity."
            scoreboard.monitor(Notice(text))
        scoreboard.take_partial_totals()

        served = None
        if loop.is_in_window or number % scoring.eval_every == 0:
            with scoreboard.timed("train"):
                served = self._served()
            with scoreboard.timed("scoring"):
                if loop.is_done:
                    self._correct_risks(served)
                self._score_or_postpone(served)
        # Real sites save their own memory after every round, so the server must keep in step.
        is_due = self._simulated is None or time.perf_counter() >= self._next_checkpoint
        if loop.is_done or is_due:
            with scoreboard.timed("train", "checkpoints"):
                self._checkpoint()
        scoreboard.monitor(Reached(str(scoreboard.folder), number))
        return served

    def _served(self) -> Tensors:
        """Return the model to score or save, and find the clusters' models that go with it."""
        loop = self._loop
        served = loop.served(final=loop.is_done)
        self._clusters = loop.served_clusters(served, final=loop.is_done)
        return served

    def _correct_risks(self, served: Tensors) -> None:
        """Fit the correction of the final model's risks, before that model is scored."""
        training = self._config.training
        early = self._early if early_round(training) < training.rounds else None
        model = self._sent_model(served, is_last=True)
        self._scoreboard.risk_correction = fit_correction(self._scoreboard, model, early)

    def _score_or_postpone(self, served: Tensors) -> None:
        """Score a round now, or let its scoring share the next round's first exchange."""
        loop, federation = self._loop, self._loop.federation
        self._unscored = served
        # A checkpoint holds no clusters' models, so those cannot wait.
        cannot_wait = loop.is_done or self._scoreboard.scorer or self._clusters
        if cannot_wait or federation.journal.partial_totals:
            self._score_postponed(is_last=loop.is_done)
        else:
            federation.transport.postpone(self._score_postponed)

    def _score_postponed(self, is_last: bool = False) -> None:
        if self._unscored is not None:
            served, self._unscored = self._unscored, None
            model = self._sent_model(served, is_last)
            self._scoreboard.score(model, is_last, self._loop.is_in_window)

    def _sent_model(self, served: Tensors, is_last: bool) -> SentModel:
        loop = self._loop
        class_mixes = self._rounds.class_mixes(loop.settled_weights) if is_last else None
        sent = self._scoreboard.sent_model(served, loop.state.round, class_mixes)
        return replace(sent, clusters=self._clusters)

    def _resumed_state(self) -> ServerState | None:
        scoreboard, saved = self._scoreboard, self._scoreboard.saved
        if saved is None:
            return None
        state = ServerState(**saved["server"])
        self._unscored = saved.get("unscored")
        self._early = saved.get("early")
        if self._simulated is not None:
            self._simulated.memory = Memory.from_stored(saved["clients"])
        scoreboard.monitor(Reached(str(scoreboard.folder), state.round, resumed=True))
        return state

    def _move_window(self) -> None:
        """Forget the rounds that have left the settled window, as they do if a run is extended."""
        config, progress = self._config, self._scoreboard.progress
        before_window = config.training.rounds - config.scoring.window
        inside = max(self._loop.state.round - before_window, 0)
        if all(len(scores) <= inside for scores in progress.window.values()):
            return
        progress.window = {
            side: scores[len(scores) - inside :] for side, scores in progress.window.items()
        }
        progress.weights = self._scoreboard.logs.summed_weights(after=before_window)
        progress.confusion = {}

    def _checkpoint(self) -> None:
        began = time.perf_counter()
        more = {"clients": {} if self._simulated is None else self._simulated.memory.stored()}
        unscored = {} if self._unscored is None else {"unscored": dict(self._unscored)}
        early = {} if self._early is None else {"early": self._early}
        self._scoreboard.checkpoint(vars(self._loop.state), **more, **unscored, **early)
        self._next_checkpoint = began + (time.perf_counter() - began) / _CHECKPOINT_SHARE
