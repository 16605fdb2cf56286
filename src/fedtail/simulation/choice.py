"""Checks before training: which runtime suits a job, and whether its reports fit in memory."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from fedtail.errors import FedtailError
from fedtail.federation.client import initial_memory
from fedtail.federation.messages import Broadcast, ByPart, size
from fedtail.hardware import free_memory
from fedtail.simulation.service import Simulator
from fedtail.simulation.stacking import obstacle, shortcut_layer

#: Stacking pays while a step's time goes to overhead and not to arithmetic.
_MAX_STACKED_PARAMETERS = 50_000
_MIN_STACKED_CLIENTS = 4
#: Parameters in one stack. On a CPU, a stack and its gradient should stay in the cache.
_STACK_PARAMETERS = {"cpu": 400_000, "cuda": 50_000_000, "mps": 10_000_000}
#: Where most of the gradient is never stored, larger models pay too, in stacks of about this size.
_MAX_SHORTCUT_PARAMETERS, _SHORTCUT_STACK = 250_000, 20
#: The server's parts make a few double-precision copies of the reports.
_REPORT_COPIES = 7


@dataclass(frozen=True)
class Choice:
    """How a job's clients are trained."""

    #: Clients in one stacked step. Zero means the general runtime.
    stack: int

    @property
    def runtime(self) -> str:
        return "batched" if self.stack else "general"


def stacked_memory(memory: ByPart, clients: int) -> ByPart:
    """The same memory for each of some clients."""
    return {
        part: {key: value.expand(clients, *value.shape).clone() for key, value in state.items()}
        for part, state in memory.items()
    }


def choose(
    simulator: Simulator, first: Broadcast, asked: str, notice: Callable[[str], None]
) -> Choice:
    """Try the job on a few samples, so that what cannot work is known before anything is saved."""
    job, samples = simulator.job, simulator.samples
    names = job.order[:2]
    few = replace(samples, shards={name: samples.shards[name][:3] for name in names})
    short = replace(job, training=job.training.model_copy(update={"epochs": 1}))
    trial, memory = Simulator(short, few, simulator.device), initial_memory(job)
    trial.site.receive(first)

    (report,), _, _ = trial.train(names[:1], stacked_memory(memory, 1), False, None)
    each = size(replace(report, tallies={}).tensors()) * _REPORT_COPIES
    kept = sum(size(state.values()) for state in memory.values())
    needed = each * job.participants + 2 * kept * len(job.order)
    if needed > free_memory():
        raise FedtailError(
            f"The clients' reports and state under {job.method.text} need about "
            f"{needed / 2**30:,.1f} GiB, and {free_memory() / 2**30:,.1f} GiB are free. Use fewer "
            "clients, a lower --participation, or a model with fewer features."
        )

    parameters = sum(parameter.numel() for parameter in trial.site.model.parameters())
    on_cpu = simulator.device.type == "cpu"
    limit = _MAX_STACKED_PARAMETERS * (1 if on_cpu else 100)
    stack = max(2, _STACK_PARAMETERS[simulator.device.type] // parameters)
    # A penalty may need the whole gradient after all.
    light = parameters <= _MAX_SHORTCUT_PARAMETERS and all(
        part.slot != "penalty" for part in job.method.parts.values()
    )
    if light and shortcut_layer(trial.site.model, job.training):
        limit, stack = max(limit, _MAX_SHORTCUT_PARAMETERS), max(stack, _SHORTCUT_STACK)
    pays = parameters <= limit and job.participants >= _MIN_STACKED_CLIENTS
    if asked == "general" or (asked == "auto" and not pays):
        return Choice(0)
    reason = obstacle(trial.site.model)
    if reason is None:
        try:
            trial.train(names, stacked_memory(memory, len(names)), True, None)
        except (RuntimeError, ValueError, TypeError) as error:
            reason = f"a part or layer does not run under torch.vmap ({str(error)[:160].strip()})"
            if asked == "auto":
                notice(f"Training clients one at a time, since {reason}.")
    if reason is None:
        return Choice(stack)
    if asked == "batched":
        raise FedtailError(f"This job cannot be stacked: {reason}. Use --runtime auto.")
    return Choice(0)
