"""How long a run will take, from a short trial on this machine."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from fedtail.errors import DivergedError
from fedtail.events import silent
from fedtail.federation.loop import Federation
from fedtail.federation.memory import Memory
from fedtail.federation.messages import Broadcast, Score, Train
from fedtail.federation.outcomes import score_model
from fedtail.hardware import repeatable
from fedtail.runs.prepare import Prepared, prepare, split_for
from fedtail.runs.spec import RunSpec
from fedtail.simulation.simulator import Simulator, TrainTask

#: A round up to this long is timed whole. A longer one is worked out from a few steps.
_AFFORDABLE_SECONDS = 2.0
#: The most that stacking is taken to speed a round up, in judging whether it is affordable.
_STACKING_GAIN = 10
_TRIAL_STEPS = 3
#: A forward pass alone, as a share of a training step.
_FORWARD_SHARE = 1 / 3


@dataclass(frozen=True)
class _Pace:
    """Seconds on one core."""

    sample: float
    #: The part of a round that does not grow with the data.
    server: float
    scoring: float


class TimeEstimator:
    """Times each method and model once, and scales that to the other runs' amounts of data."""

    def __init__(self) -> None:
        self._paces: dict[str, _Pace] = {}

    def seconds(self, spec: RunSpec) -> float:
        """Return how long a run will take on one core."""
        config, split = spec.config, split_for(spec)
        training, scoring = config.training, config.scoring
        key = repr((config.method, config.model, training.batch_size, config.data.source))
        if key not in self._paces:
            with repeatable():
                self._paces[key] = _measure(prepare(spec, split, silent))
        pace = self._paces[key]
        samples = sum(split.census.sizes.values()) * training.epochs * training.participation
        scored = scoring.window + (training.rounds - scoring.window) // scoring.eval_every
        one_fit = training.rounds * (pace.server + samples * pace.sample) + scored * pace.scoring
        return config.fits * one_fit


def _measure(prepared: Prepared) -> _Pace:
    job, census = prepared.job, prepared.setup.census
    per_round = sum(job.task.sizes.values()) * job.training.epochs * job.training.participation
    with _federation(prepared) as federation:
        if not job.method.trains_in_rounds:
            # There is no shorter trial of such a method than the whole of it.
            seconds, scoring = _time_round(federation)
            return _Pace(seconds / per_round, 0.0, scoring)
        each = _time_a_sample(prepared, Train(federation.open_round()[0]))
        rough = _Pace(each, 0.0, each * _FORWARD_SHARE * (census.test + census.validation))
        if each * per_round > _AFFORDABLE_SECONDS * (_STACKING_GAIN if prepared.stack else 1):
            return rough
        try:
            federation.run_round()  # The first round pays for one-off set-up.
            seconds, scoring = _time_round(federation)
        except DivergedError:
            return rough
        began = time.perf_counter()
        federation.clients.total(Train(federation.open_round()[0]), job.order[: job.participants])
        at_clients = min(time.perf_counter() - began, seconds)
    return _Pace(at_clients / per_round, seconds - at_clients, scoring)


@contextmanager
def _federation(prepared: Prepared) -> Iterator[Federation]:
    setup = prepared.setup
    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(prepared.clients(1, Path(scratch), silent)) as clients,
    ):
        seen = prepared.as_the_server_sees(clients)
        yield Federation(setup.job, setup.tail, setup.initial_state(), seen, lambda _: None)


def _time_round(federation: Federation) -> tuple[float, float]:
    """Return the seconds that a round takes, and those of scoring it."""
    began = time.perf_counter()
    federation.run_round()
    trained = time.perf_counter()
    score_model(federation, Score(Broadcast(federation.state.round, federation.served())))
    return trained - began, time.perf_counter() - trained


def _time_a_sample(prepared: Prepared, request: Train) -> float:
    """Return the seconds that training spends on one sample, from a few steps."""
    job, samples = prepared.job, prepared.simulator.samples
    largest = job.order[0]
    rows = samples.shards[largest][: _TRIAL_STEPS * job.training.batch_size]
    short = replace(job, training=job.training.model_copy(update={"epochs": 1}))
    trial = Simulator(short, replace(samples, shards={largest: rows}), prepared.simulator.device)
    task = TrainTask([largest], Memory.initial(job).repeated(1), stacked=False)
    task.run(trial, request)  # The first pass pays for one-off set-up.
    began = time.perf_counter()
    task.run(trial, request)
    return (time.perf_counter() - began) / len(rows)
