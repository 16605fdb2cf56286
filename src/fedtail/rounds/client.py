"""A client's side of a round: training, and the parts' client hooks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from fedtail.agreement.counts import SAMPLE_COUNT
from fedtail.errors import RefusalError
from fedtail.hardware import seeded
from fedtail.methods.hook_checks import (
    HookError,
    checked_model_tensors,
    checked_state,
    checked_tensors,
)
from fedtail.methods.views import Client, Rows, Tensors
from fedtail.models.classifier import EXTRAS, HEAD_WEIGHT
from fedtail.rounds.alone import fit_alone
from fedtail.rounds.items import HEAD_GRADIENT, PERSONAL_TENSORS, part_key
from fedtail.rounds.memory import Grouped, Memory
from fedtail.rounds.training.schedule import Schedule, Scheduler
from fedtail.rounds.training.trainer import GeneralTrainer, Trainer
from fedtail.rounds.workspace import Broadcast, Workspace, workspace_of
from fedtail.sums.site import Holdings, Site
from fedtail.sums.statistic import Reply


@dataclass(frozen=True)
class Trained:
    """A group of clients after a round. Tensors have a leading dimension for the client."""

    replies: list[Reply]
    #: Their packed models, which wait for an `Upload`. They are still on the training device.
    models: Tensors
    memory: Memory


def client_host(holdings: Holdings) -> "ClientHost":
    """Return the host of the clients in this process."""
    return holdings.cached(ClientHost, lambda: ClientHost(workspace_of(holdings)))


def memory_after(site: Site, rounds: int) -> Memory:
    """Return what a client remembered after so many rounds, as a stack of one.

    A restarted server goes back to its last whole round, which may be one behind a real site's.
    """
    saved = site.memory
    if not saved or rounds == 0:
        return client_host(site.holdings).initial_memory
    if saved["round"] > rounds + 1:
        raise RefusalError(f"it has already trained round {saved['round']}")
    return Memory.from_stored(saved["before" if saved["round"] > rounds else "after"])


class ClientHost:
    """Works for the clients whose samples a workspace holds. It remembers nothing for them."""

    def __init__(self, workspace: Workspace) -> None:
        method = workspace.job.method
        self.workspace = workspace
        self._job = workspace.job
        self._declared = {name: set(part.discloses()) for name, part in method.parts.items()}
        self._sends_gradient = bool(method.needing("head gradient"))
        hooks = ("after_training", "report", "tally", "resample")
        self._has_more_to_send = self._sends_gradient or any(map(method.using, hooks))

    @cached_property
    def _scheduler(self) -> Scheduler:
        return Scheduler(self.workspace)

    @cached_property
    def _general_trainer(self) -> GeneralTrainer:
        return GeneralTrainer(self.workspace)

    @cached_property
    def initial_memory(self) -> Memory:
        """What a client remembers before its first round, as a stack of one."""
        return Memory.initial(self._job).repeated(1)

    def train(
        self,
        broadcast: Broadcast,
        names: Sequence[str],
        memory: Memory,
        trainer: Trainer | None = None,
    ) -> Trained:
        """Train one client, or a group with a `trainer` that stacks. `memory` is their stack."""
        workspace = self.workspace
        workspace.take(broadcast)
        before = memory.placed(workspace.device, workspace.dtype).combined(lambda t: t.clone())
        kept = list(before.kept)
        if broadcast.clusters is not None:
            # For one round, a cluster's model stands in as tensors that its clients keep.
            starts = Memory({}, broadcast.clusters.of_sites(names))
            starts = starts.placed(workspace.device, workspace.dtype)
            before = Memory(before.states, before.kept | starts.kept)
        schedules, before = self._schedules(names, before)
        models, states = (trainer or self._general_trainer).train(names, schedules, before)
        if self._has_more_to_send:
            replies, states = self._reports(names, schedules, models, Memory(states, before.kept))
        else:
            replies = [Reply(name) for name in names]
        after = Memory(states, {name: models[name].clone() for name in kept})
        packed = self._job.packing.pack(models, len(names))
        return Trained(replies, packed, after.unless_diverged(memory))

    def report(
        self, name: str, trained: Tensors, memory: Memory, steps_taken: int, samples: int
    ) -> Reply:
        """Return what a client sends after training, and bring `memory.states` up to date."""
        method = self._job.method
        self.workspace.load(memory.kept)
        fields = {"trained": trained, "steps_taken": steps_taken}
        for part in method.using("after_training"):
            returned = self._call("after_training", part, name, memory, fields)
            state = checked_state(part, "after_training", returned, memory.states.get(part, {}))
            if state:
                memory.states[part] = state
        reply = Reply(name)
        for part in method.using("report"):
            reply.shown |= self._sent("report", part, name, memory, fields)
        for part in method.using("tally"):
            reply.summed |= self._sent("tally", part, name, memory, fields)
        if self._sends_gradient:
            gradient = self.workspace.received[HEAD_WEIGHT] - trained[HEAD_WEIGHT]
            reply.shown[HEAD_GRADIENT.name] = gradient.cpu()
        if method.using("resample"):
            reply.shown[SAMPLE_COUNT.name] = torch.tensor(samples)
        return reply

    def answer(
        self, broadcast: Broadcast, part: str, rows: Rows, site: Site, memory: Memory
    ) -> Reply:
        """Return a client's reply to a part's question."""
        self.workspace.take(broadcast)
        recalled = self._recalled(memory)
        sent = self._sent("answer", part, site.name, recalled, {}, rows)
        declared = self._job.method.parts[part].by_site_disclosures()
        by_site = {part_key(part, key) for key in declared}
        return Reply(
            site.name,
            summed={key: tensor for key, tensor in sent.items() if key not in by_site},
            shown={key: tensor for key, tensor in sent.items() if key in by_site},
        )

    def personal(self, broadcast: Broadcast, site: Site, memory: Memory) -> Reply:
        """Return the reply with the tensors in which a client's own model differs."""
        self.workspace.take(broadcast)
        memory = self._recalled(memory)
        tensors = dict(self.kept(site, memory))
        self.workspace.take(broadcast)
        for part in self._job.method.using("personalise"):
            returned = self._call("personalise", part, site.name, memory, {})
            model = self.workspace.received
            tensors |= checked_model_tensors(part, "personalise", returned, model, ())
        served = {
            PERSONAL_TENSORS.key(name): tensor
            for name, tensor in _detached(tensors).items()
            if not name.startswith(EXTRAS)
        }
        return Reply(site.name, shown=served)

    def kept(self, site: Site, memory: Memory) -> Tensors:
        """Return the model tensors that a client keeps. With no rounds, it fits them now."""
        if not self._job.fits_alone:
            return memory.kept

        def answer(part: str, announced: Tensors, rows: Rows) -> Tensors:
            self.workspace.take(Broadcast(0, {}, announced={part: announced}))
            returned = self._call("answer", part, site.name, memory, {}, rows)
            return _detached(checked_tensors(part, "answer", returned))

        return fit_alone(self._job, site, _detached(memory.kept), answer)

    def _schedules(self, names: Sequence[str], memory: Memory) -> tuple[list[Schedule], Memory]:
        scheduler = self._scheduler
        if not scheduler.resamplers:
            return [scheduler.schedule(name, memory) for name in names], memory
        # A hook may assign to its client's state, so the stack is made again afterwards.
        memories = [memory[index] for index in range(len(names))]
        return list(map(scheduler.schedule, names, memories)), Memory.stacked(memories)

    def _reports(
        self, names: Sequence[str], schedules: Sequence[Schedule], models: Tensors, memory: Memory
    ) -> tuple[list[Reply], Grouped]:
        """Return the clients' replies, and their states after the hooks that follow training."""
        replies, states = [], []
        for index, (name, schedule) in enumerate(zip(names, schedules, strict=True)):
            remembered = memory[index]
            trained = {key: stack[index] for key, stack in models.items()}
            steps, samples = len(schedule.sizes), len(schedule.rows)
            replies.append(self.report(name, trained, remembered, steps, samples))
            states.append(Memory(remembered.states, {}))
        return replies, Memory.stacked(states).states

    def _recalled(self, memory: Memory) -> Memory:
        """Return a copy of a client's memory, and put the tensors that it keeps into the model."""
        workspace = self.workspace
        memory = memory.combined(lambda tensor: tensor.clone())
        workspace.load(memory.kept)
        return memory.placed(workspace.device, workspace.dtype)

    def _sent(
        self,
        hook: str,
        part: str,
        name: str,
        memory: Memory,
        fields: Mapping[str, Any],
        rows: Rows = "training",
    ) -> Tensors:
        """Return what a hook sends by its keys, unless a real site or server would refuse it."""
        returned = self._call(hook, part, name, memory, fields, rows)
        tensors = _detached(checked_tensors(part, hook, returned))
        for key in tensors.keys() - self._declared[part]:
            raise HookError(
                f"{part} sends {key!r} in its {hook}, but does not list it in discloses()."
            )
        for key in self._job.method.parts[part].sample_counts() & tensors.keys():
            samples = len(self.workspace.samples.by_side(name)[rows])
            if tensors[key].min() < 0 or tensors[key].sum() > samples:
                raise HookError(
                    f"{part_key(part, key)} is among sample_counts(), but does not count the "
                    "samples."
                )
        return {part_key(part, key): tensor for key, tensor in tensors.items()}

    def _call(
        self,
        hook: str,
        part: str,
        name: str,
        memory: Memory,
        fields: Mapping[str, Any],
        rows: Rows = "training",
    ) -> object:
        """Call a client-side hook. `fields` are further fields of its view."""
        workspace = self.workspace
        view: Client = replace(workspace.view(name, part, memory, (hook,), rows), **fields)
        before = dict(view.state)
        with seeded(self._job.seed, hook, part, workspace.round, name):
            returned = getattr(self._job.method.parts[part], hook)(view)
        checked_state(part, hook, view.state, before)
        return returned


def _detached(tensors: Tensors) -> Tensors:
    return {key: tensor.detach().to("cpu", copy=True) for key, tensor in tensors.items()}
