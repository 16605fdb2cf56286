"""How long a run will take, from a short trial on this machine."""

import tempfile
import time
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from fedtail.errors import DivergedError
from fedtail.evaluation.outcomes import score_for
from fedtail.evaluation.predictions import SentModel
from fedtail.events import silent
from fedtail.hardware import repeatable
from fedtail.rounds.job import Job
from fedtail.rounds.learner import Rounds
from fedtail.rounds.loop import RoundLoop
from fedtail.rounds.memory import Memory
from fedtail.rounds.personal import PersonalModels
from fedtail.rounds.statistics import Train
from fedtail.runs.prepare import Prepared, prepare, split_for
from fedtail.runs.spec import RunSpec
from fedtail.simulation.simulator import TrainTask
from fedtail.simulation.trial import with_training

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
        return config.fits(len(spec.dataset.sites)) * one_fit


def _measure(prepared: Prepared) -> _Pace:
    setup, training = prepared.setup, prepared.setup.config.training
    per_round = sum(setup.schema.sizes.values()) * training.epochs * training.participation
    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(prepared.sites(1, Path(scratch), silent)) as sites,
    ):
        federation = prepared.federation(sites)
        if isinstance(setup.learner, Rounds) and setup.method.trains_in_rounds:
            return _pace_of_rounds(prepared, setup.learner.loop(federation), per_round)
        # There is no shorter trial of a fit without rounds than the whole of it.
        began = time.perf_counter()
        setup.learner.fit(federation, setup.schema)
        return _Pace((time.perf_counter() - began) / per_round, 0.0, 0.0)


def _pace_of_rounds(prepared: Prepared, loop: RoundLoop, per_round: float) -> _Pace:
    job, census = loop.job, prepared.setup.census
    each = _time_a_sample(prepared, loop.job, Train(loop.open_round()[0]))
    rough = _Pace(each, 0.0, each * _FORWARD_SHARE * (census.test + census.validation))
    if each * per_round > _AFFORDABLE_SECONDS * (_STACKING_GAIN if prepared.stack else 1):
        return rough
    try:
        loop.run_round()  # The first round pays for one-off set-up.
        seconds, scoring = _time_round(loop)
    except DivergedError:
        return rough
    began = time.perf_counter()
    train = loop.with_layout(Train(loop.open_round()[0]))
    loop.federation.total(train, job.order[: job.participants])
    at_clients = min(time.perf_counter() - began, seconds)
    return _Pace(at_clients / per_round, seconds - at_clients, scoring)


def _time_round(loop: RoundLoop) -> tuple[float, float]:
    """Return the seconds that a round takes, and those of scoring it."""
    began = time.perf_counter()
    loop.run_round()
    trained = time.perf_counter()
    model = SentModel(loop.served(), loop.state.round, loop.job.has_global_model)
    PersonalModels(loop).score(score_for(loop.federation, loop.job.schema, model))
    return trained - began, time.perf_counter() - trained


def _time_a_sample(prepared: Prepared, job: Job, request: Train) -> float:
    """Return the seconds that training spends on one sample, from a few steps."""
    samples, largest = prepared.simulator.holdings.samples, job.order[0]
    rows = samples.shards[largest][: _TRIAL_STEPS * job.training.batch_size]
    short = with_training(
        prepared.simulator, {"epochs": 1}, replace(samples, shards={largest: rows})
    )
    task = TrainTask([largest], Memory.initial(job).repeated(1), stacked=False)
    task.run(short, request)  # The first pass pays for one-off set-up.
    began = time.perf_counter()
    task.run(short, request)
    return (time.perf_counter() - began) / len(rows)
