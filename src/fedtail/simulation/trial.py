"""A job's trial on a few samples: what cannot work, what would not fit, and which runtime suits."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fedtail.errors import FedtailError
from fedtail.hardware import free_memory
from fedtail.methods.hook_checks import HookError
from fedtail.rounds.learner import Rounds
from fedtail.rounds.loop import RoundLoop
from fedtail.rounds.memory import Memory
from fedtail.rounds.statistics import Train
from fedtail.simulation.simulated_clients import SimulatedClients
from fedtail.simulation.simulator import Simulator, TrainTask
from fedtail.simulation.stacking import obstacle, shortcut_layer
from fedtail.sums.federation import Federation
from fedtail.sums.site import Holdings, Samples
from fedtail.sums.statistic import Reply, Request, size

#: Stacking pays while a step's time goes to overhead and not to arithmetic.
_MAX_STACKED_PARAMETERS = 50_000
_MIN_STACKED_CLIENTS = 4
#: Parameters in one stack. On a CPU, a stack and its gradient should stay in the cache.
_STACK_PARAMETERS = {"cpu": 400_000, "cuda": 50_000_000, "mps": 10_000_000}
#: Where most of the gradient is never stored, larger models pay too, in stacks of about this size.
_MAX_SHORTCUT_PARAMETERS, _SHORTCUT_STACK = 250_000, 20
#: The server's parts make a few double-precision copies of the reports.
_REPORT_COPIES = 7
#: The two trial clients' samples, and the batch. Both then have a batch that stacking pads.
_TRIAL_SAMPLES, _TRIAL_BATCH = (6, 3), 4
#: The runtimes agree if they differ by no more than this share of what training changed.
_AGREEMENT = 1e-5


class Trial:
    """Two of a job's clients, with a few samples each."""

    def __init__(self, rounds: Rounds, simulator: Simulator) -> None:
        job, samples = rounds.job, simulator.holdings.samples
        shards = {}
        for name, count in zip(samples.shards, _TRIAL_SAMPLES, strict=False):
            rows = samples.shards[name]
            shards[name] = rows[:: max(1, len(rows) // count)][:count]
        held_out = {
            name: {split: rows[:_TRIAL_BATCH] for split, rows in by_split.items()}
            for name, by_split in samples.held_out.items()
        }
        short = {
            "participation": 1.0,
            "epochs": 2,
            "batch_size": min(job.training.batch_size, _TRIAL_BATCH),
        }
        self._job = job
        self._names = list(shards)
        few_samples = replace(samples, shards=shards, held_out=held_out)
        self.simulator = with_training(simulator, short, few_samples)

    def first_request(self) -> Train:
        """Return what clients would be asked to train in round one."""
        return Train(self._loop().open_round()[0])

    def check_serving(self) -> None:
        """Refuse an outside part whose served model would not load, before any time is spent."""
        method = self._job.method
        if set(method.outside_parts).isdisjoint(method.using("serve")):
            return
        with _forgiving():
            loop = self._loop()
            loop.run_round()
            loop.served()

    def choose_stack(self, asked: str, notice: Callable[[str], None]) -> int:
        """Return how many clients to train in one stacked step, or 0 for the general runtime."""
        method = self._job.method
        if not method.trains_in_rounds:
            return 0
        request = None
        opening = method.using("before_rounds") | method.using("announce")
        opening |= method.using("train_clusters")
        may_ask_early = any(name in opening for name in (*method.using("answer"), *method.learners))
        if may_ask_early:
            with _forgiving():
                request = self.first_request()
        else:
            request = self.first_request()
        if request is None:
            return 0
        self._check_memory(request)

        stack, pays = self._stack_size()
        if asked == "general" or (asked == "auto" and not pays):
            return 0
        reason = obstacle(self.simulator.holdings.model.model)
        if reason is None:
            reason = self._fault_when_stacked(request)
            if reason is not None and asked == "auto":
                notice(f"Training clients one at a time, since {reason}.")
        if reason is not None and asked == "batched":
            raise FedtailError(f"This job cannot be stacked: {reason}. Use --runtime auto.")
        return stack if reason is None else 0

    def _loop(self) -> RoundLoop:
        rounds = self.simulator.holdings.learner
        assert isinstance(rounds, Rounds)
        clients, disclosure = _TrialClients(self.simulator), self.simulator.policy.disclosure
        return rounds.loop(Federation(clients, disclosure, seed=self._job.seed))

    def _train(
        self, request: Train, names: Sequence[str], stacked: bool
    ) -> tuple[list[Reply], list[torch.Tensor]]:
        """Return these clients' replies, and the stacks of their models and memories."""
        memory = Memory.initial(self._job).repeated(len(names))
        replies, parked, memory = TrainTask(names, memory, stacked).run(self.simulator, request)
        return replies, [stack.cpu() for stack in (*parked.fetch().values(), *memory.tensors())]

    def _check_memory(self, request: Train) -> None:
        job = self._job
        (reply,), _ = self._train(request, self._names[:1], stacked=False)
        each_report = size(reply.shown.values())
        if job.method.needing("uploads"):
            each_report += size(request.broadcast.model.values())
        each_memory = size(Memory.initial(job).tensors())
        needed = _REPORT_COPIES * each_report * job.participants + 2 * each_memory * len(job.order)
        if needed > free_memory():
            raise FedtailError(
                f"The clients' reports and state under {job.method.text} need about "
                f"{needed / 2**30:,.1f} GiB, and {free_memory() / 2**30:,.1f} GiB are free. Use "
                "fewer clients, a lower --participation, or a model with fewer features."
            )

    def _stack_size(self) -> tuple[int, bool]:
        """Return the clients in one stack, and whether stacking is likely to be quicker."""
        job, device = self._job, self.simulator.holdings.device
        model = self.simulator.holdings.model.model
        parameters = sum(parameter.numel() for parameter in model.parameters())
        limit = _MAX_STACKED_PARAMETERS * (1 if device.type == "cpu" else 100)
        stack = max(2, _STACK_PARAMETERS[device.type] // parameters)
        # A penalty may need the whole gradient after all.
        has_penalty = any(part.slot == "penalty" for part in job.method.parts.values())
        is_light = parameters <= _MAX_SHORTCUT_PARAMETERS and not has_penalty
        if is_light and shortcut_layer(model, job.training):
            limit = max(limit, _MAX_SHORTCUT_PARAMETERS)
            stack = max(stack, _SHORTCUT_STACK)
        return stack, parameters <= limit and job.participants >= _MIN_STACKED_CLIENTS

    def _fault_when_stacked(self, request: Train) -> str | None:
        """Return what goes wrong when the trial's clients train as a stack, if anything does."""
        try:
            self._train(request, self._names, stacked=True)
        except (RuntimeError, ValueError, TypeError) as error:
            return f"a part or layer does not run under torch.vmap ({str(error)[:160].strip()})"
        method = self._job.method
        in_steps = method.using("loss") | method.using("transform")
        suspects = [name for name in method.outside_parts if name in in_steps]
        if suspects and not self._without_bfloat16()._runtimes_agree(request):
            return (
                f"{' or '.join(suspects)} gives other results when clients are stacked. It may be "
                "counting the padding of short batches, which `mask` and `step.mean` leave out"
            )
        return None

    def _without_bfloat16(self) -> "Trial":
        """Return a trial whose rounding is fine enough to compare the runtimes."""
        if self._job.training.precision != "mixed":
            return self
        exact = copy.copy(self)
        exact.simulator = with_training(self.simulator, {"precision": "float32"})
        return exact

    def _runtimes_agree(self, request: Train) -> bool:
        _, together = self._train(request, self._names, stacked=True)
        start = [
            *self._job.packing.pack(request.broadcast.model).values(),
            *Memory.initial(self._job).tensors(),
        ]
        for row, name in enumerate(self._names):
            _, alone = self._train(request, [name], stacked=False)
            for first, stack, single in zip(start, together, alone, strict=True):
                expected = single[0].double()
                gap = (stack[row].double() - expected).norm()
                rounding = 8 * torch.finfo(self._job.schema.dtype).eps * expected.norm()
                if gap > _AGREEMENT * (expected - first.double()).norm() + rounding:
                    return False
        return True


def with_training(
    simulator: Simulator, changes: Mapping[str, Any], samples: Samples | None = None
) -> Simulator:
    """Return the simulator of the same job with other training options, and perhaps samples."""
    holdings = simulator.holdings
    assert isinstance(holdings.learner, Rounds)
    job = holdings.learner.job
    changed = replace(job, training=job.training.model_copy(update=changes))
    learner = holdings.learner.model_copy(update={"job": changed})
    samples = samples or holdings.samples
    changed_holdings = Holdings(job.schema, samples, holdings.device, holdings.augment, learner)
    return replace(simulator, holdings=changed_holdings)


class _TrialClients(SimulatedClients):
    """Stands in for all of a job's clients, of which only the trial's reply."""

    def __init__(self, simulator: Simulator) -> None:
        super().__init__(simulator, 1, Path(), notice=lambda _: None)
        self._present = simulator.holdings.samples.shards.keys() | self.pseudo_sites

    def exchange(
        self, requests: Sequence[Request], names: Sequence[str], everyone: bool
    ) -> Iterator[list[Reply]]:
        present = [name for name in names if name in self._present]
        return super().exchange(requests, present, everyone)

    def _spills(self, request: Train, names: Sequence[str]) -> bool:
        return False


@contextmanager
def _forgiving() -> Iterator[None]:
    """Overlook what a part may suffer from so few samples, such as a singular matrix."""
    try:
        yield
    except HookError:
        raise
    except Exception:
        return
