"""How long a run will take, from a short trial on this machine."""

import tempfile
import time
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from fedtail.errors import DivergedError
from fedtail.events import silent
from fedtail.federation.client import initial_memory
from fedtail.federation.loop import Federation, first_broadcast
from fedtail.hardware import repeatable
from fedtail.runs.prepare import Prepared, prepare, split_for
from fedtail.runs.spec import RunSpec
from fedtail.simulation.choice import stacked_memory
from fedtail.simulation.service import Simulator

#: A round up to this long is timed whole. A longer one is worked out from a few steps.
_AFFORDABLE_SECONDS = 2.0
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
        config, split = spec.config, split_for(spec)
        key = repr((config.method, config.model, config.training.batch_size, config.data.source))
        if key not in self._paces:
            with repeatable():
                self._paces[key] = _measure(prepare(spec, split, silent))
        pace, training, scoring = self._paces[key], config.training, config.scoring
        samples = int(split.counts.sum()) * training.epochs * training.participation
        scored = scoring.window + (training.rounds - scoring.window) // scoring.eval_every
        return training.rounds * (pace.server + samples * pace.sample) + scored * pace.scoring


def _measure(prepared: Prepared) -> _Pace:
    job, samples = prepared.job, prepared.simulator.samples
    largest = job.order[0]
    rows = samples.shards[largest][: _TRIAL_STEPS * job.training.batch_size]
    short = replace(job, training=job.training.model_copy(update={"epochs": 1}))
    trial = Simulator(short, replace(samples, shards={largest: rows}), prepared.simulator.device)
    trial.site.receive(first_broadcast(job, prepared.setup.tail))
    for _ in range(2):  # The first pass pays for one-off set-up.
        began = time.perf_counter()
        trial.train([largest], stacked_memory(initial_memory(job), 1), False, None)
        each = (time.perf_counter() - began) / len(rows)
    per_round = sum(job.task.sizes.values()) * job.training.epochs * job.training.participation
    held_out = sum(len(held.rows) for held in prepared.held_out.values())
    rough = _Pace(each, 0.0, each * _FORWARD_SHARE * held_out)
    if each * per_round > _AFFORDABLE_SECONDS * (10 if prepared.choice.stack else 1):
        return rough

    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(prepared.clients(1, Path(scratch), silent)) as clients,
    ):
        federation = Federation(job, prepared.setup.tail, prepared.setup.initial_state(), clients)
        try:
            for _ in range(2):
                began = time.perf_counter()
                federation.run_round()
                trained = time.perf_counter()
            federation.score(federation.served())
        except DivergedError:
            return rough
        scored = time.perf_counter()
        for _ in clients.train(federation.open_round()[0], job.order[: job.participants]):
            pass
        at_clients = min(time.perf_counter() - scored, trained - began)
    return _Pace(at_clients / per_round, trained - began - at_clients, scored - trained)
