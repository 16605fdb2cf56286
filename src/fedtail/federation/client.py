"""The one client. A simulation hosts it many times over, and a real site once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from fedtail.federation import held_out
from fedtail.federation.alone import fit_alone
from fedtail.federation.disclosure import Exit, miscounted
from fedtail.federation.held_out import Predictions
from fedtail.federation.memory import Memory
from fedtail.federation.messages import (
    HEAD_GRADIENT,
    PERSONAL_TENSORS,
    Broadcast,
    Grouped,
    ModelRequest,
    NoisyScore,
    Personal,
    Query,
    Reply,
    Score,
    Shuffle,
    Train,
)
from fedtail.federation.shuffling import shuffle_reply
from fedtail.federation.training.schedule import Schedule, Scheduler
from fedtail.federation.training.trainer import GeneralTrainer, Trainer
from fedtail.federation.workspace import Workspace
from fedtail.hardware import seeded
from fedtail.methods.hook_checks import (
    HookError,
    checked_model_tensors,
    checked_state,
    checked_tensors,
)
from fedtail.methods.views import Client, Rows, Tensors
from fedtail.models.classifier import EXTRAS, HEAD_WEIGHT

_SPLITS = ("validation", "test")


@dataclass(frozen=True)
class Trained:
    """A group of clients after a round. Tensors have a leading dimension for the client."""

    replies: list[Reply]
    #: Their packed models, which wait for an `Upload`. They are still on the training device.
    models: Tensors
    memory: Memory


class ClientHost:
    """Replies for the clients whose samples a workspace holds. It remembers nothing for them."""

    def __init__(self, workspace: Workspace, way_out: Exit) -> None:
        method = workspace.job.method
        self.workspace = workspace
        self._job = workspace.job
        self._exit = way_out
        self._sends_gradient = bool(method.needing("head gradient"))
        hooks = ("after_training", "report", "tally")
        self._looks_back = self._sends_gradient or any(map(method.using, hooks))

    @cached_property
    def _scheduler(self) -> Scheduler:
        return Scheduler(self.workspace)

    @cached_property
    def _general_trainer(self) -> GeneralTrainer:
        return GeneralTrainer(self.workspace)

    @cached_property
    def _initial_memory(self) -> Memory:
        return Memory.initial(self._job)

    def train(
        self, request: Train, names: Sequence[str], memory: Memory, trainer: Trainer | None = None
    ) -> Trained:
        """Train one client, or a group with a `trainer` that stacks. `memory` is their stack."""
        workspace = self.workspace
        workspace.receive(request.broadcast)
        before = memory.placed(workspace.device, workspace.dtype).combined(lambda t: t.clone())
        schedules, before = self._schedules(names, before)
        models, states = (trainer or self._general_trainer).train(names, schedules, before)

        if self._looks_back:
            replies, states = self._look_back(names, schedules, models, Memory(states, before.kept))
        else:
            sizes = (len(schedule.rows) for schedule in schedules)
            replies = [Reply(name, samples=size) for name, size in zip(names, sizes, strict=True)]
        after = Memory(states, {name: models[name].clone() for name in before.kept})
        return Trained(
            [self._exit.release(request, reply) for reply in replies],
            self._job.packing.pack(models, len(names)),
            after.unless_diverged(memory),
        )

    def reply(
        self, request: ModelRequest, names: Sequence[str], memories: Mapping[str, Memory]
    ) -> list[Reply]:
        """Return these clients' replies to anything but training. Some may have no memory."""
        self.workspace.receive(request.broadcast)
        if isinstance(request, Score):
            samples = self.workspace.samples
            replies = [
                held_out.score_reply(self._job, request, name, samples, by_split)
                for name, by_split in self.predict(request, names, memories).items()
            ]
        elif isinstance(request, Query):
            replies = [self._answer(request, name, self._recall(name, memories)) for name in names]
        elif isinstance(request, NoisyScore):
            replies = [held_out.bounded_score_reply(self.workspace, name) for name in names]
        elif isinstance(request, Shuffle):
            replies = [self._shuffle(request, name, memories) for name in names]
        elif isinstance(request, Personal):
            replies = [self._personal(request, name, memories) for name in names]
        else:
            raise TypeError(f"A client has no reply to {request.name}.")
        return [self._exit.release(request, reply) for reply in replies]

    def predict(
        self, request: Score, names: Sequence[str], memories: Mapping[str, Memory]
    ) -> dict[str, dict[str, Predictions]]:
        """Return each holder's predictions by split. They stay where the samples are."""
        workspace = self.workspace
        workspace.receive(request.broadcast)
        each_has_own_model = not (self._job.has_global_model or request.personal)
        groups = [[name] for name in names] if each_has_own_model else [names]
        found: dict[str, dict[str, Predictions]] = {name: {} for name in names}
        for group in groups:
            if each_has_own_model:
                workspace.load(self._kept(request, group[0], memories[group[0]]))
            for split in _SPLITS:
                for name, predictions in held_out.predict(workspace, request, group, split):
                    found[name][split] = predictions
        return found

    def report(self, name: str, trained: Tensors, memory: Memory, steps_taken: int) -> Reply:
        """Return what a client sends after training, and bring `memory.states` up to date."""
        method = self._job.method
        self.workspace.load(memory.kept)
        shown = {"trained": trained, "steps_taken": steps_taken}
        for part in method.using("after_training"):
            returned = self._call("after_training", part, name, memory, shown)
            state = checked_state(part, "after_training", returned, memory.states.get(part, {}))
            if state:
                memory.states[part] = state
        reply = Reply(name)
        for part in method.using("report"):
            reply.shown[part] = self._sent("report", part, name, memory, shown)
        for part in method.using("tally"):
            reply.summed[part] = self._sent("tally", part, name, memory, shown)
        if self._sends_gradient:
            gradient = self.workspace.received[HEAD_WEIGHT] - trained[HEAD_WEIGHT]
            reply.shown[HEAD_GRADIENT] = {HEAD_WEIGHT: gradient.cpu()}
        return self._believable(reply, "training")

    def _schedules(self, names: Sequence[str], memory: Memory) -> tuple[list[Schedule], Memory]:
        scheduler = self._scheduler
        if not scheduler.resamplers:
            return [scheduler.schedule(name, memory) for name in names], memory
        # A hook may assign to its client's state, so the stack is made again afterwards.
        memories = [memory[index] for index in range(len(names))]
        return list(map(scheduler.schedule, names, memories)), Memory.stacked(memories)

    def _look_back(
        self, names: Sequence[str], schedules: Sequence[Schedule], models: Tensors, memory: Memory
    ) -> tuple[list[Reply], Grouped]:
        """Return the clients' replies, and their states after the hooks that follow training."""
        replies, states = [], []
        for index, (name, schedule) in enumerate(zip(names, schedules, strict=True)):
            remembered = memory[index]
            trained = {key: stack[index] for key, stack in models.items()}
            reply = self.report(name, trained, remembered, len(schedule.sizes))
            reply.samples = len(schedule.rows)
            replies.append(reply)
            states.append(Memory(remembered.states, {}))
        return replies, Memory.stacked(states).states

    def _answer(self, request: Query, name: str, memory: Memory) -> Reply:
        answer = self._sent("answer", request.part, name, memory, {}, request.rows)
        return self._believable(Reply(name, summed={request.part: answer}), request.rows)

    def _shuffle(self, request: Shuffle, name: str, memories: Mapping[str, Memory]) -> Reply:
        if request.personal:
            position = self._job.position[name]
            self.workspace.load({key: stack[position] for key, stack in request.personal.items()})
        elif not self._job.has_global_model:
            self.workspace.load(self._kept(request, name, memories[name]))
        return shuffle_reply(self.workspace, request, name)

    def _kept(self, request: ModelRequest, name: str, memory: Memory) -> Tensors:
        """Return the model tensors that a client keeps. With no rounds, it fits them now."""
        job, workspace = self._job, self.workspace
        if not job.fits_alone:
            return memory.kept

        def answer(part: str, announced: Tensors, rows: Rows) -> Tensors:
            workspace.receive(Broadcast(0, {}, announced={part: announced}))
            return self._sent("answer", part, name, memory, {}, rows)

        counts = workspace.counts(workspace.samples.shards[name])
        fitted = fit_alone(job, name, counts, _detached(memory.kept), answer)
        workspace.receive(request.broadcast)
        return fitted

    def _personal(self, request: Personal, name: str, memories: Mapping[str, Memory]) -> Reply:
        memory = self._recall(name, memories)
        tensors = dict(self._kept(request, name, memory))
        for part in self._job.method.using("personalise"):
            returned = self._call("personalise", part, name, memory, {})
            model = self.workspace.received
            tensors |= checked_model_tensors(part, "personalise", returned, model, ())
        served = {key: tensor for key, tensor in tensors.items() if not key.startswith(EXTRAS)}
        return Reply(name, shown={PERSONAL_TENSORS: _detached(served)})

    def _recall(self, name: str, memories: Mapping[str, Memory]) -> Memory:
        """Return a copy of a client's memory, and put the tensors that it keeps into the model."""
        workspace = self.workspace
        memory = memories.get(name, self._initial_memory).combined(lambda tensor: tensor.clone())
        workspace.load(memory.kept)
        return memory.placed(workspace.device, workspace.dtype)

    def _sent(
        self,
        hook: str,
        part: str,
        name: str,
        memory: Memory,
        shown: Mapping[str, Any],
        rows: Rows = "training",
    ) -> Tensors:
        returned = self._call(hook, part, name, memory, shown, rows)
        return _detached(checked_tensors(part, hook, returned))

    def _call(
        self,
        hook: str,
        part: str,
        name: str,
        memory: Memory,
        shown: Mapping[str, Any],
        rows: Rows = "training",
    ) -> object:
        """Call a client-side hook. `shown` are further fields of its view."""
        workspace = self.workspace
        view: Client = replace(workspace.view(name, part, memory, (hook,), rows), **shown)
        before = dict(view.state)
        with seeded(self._job.seed, hook, part, workspace.round, name):
            returned = getattr(self._job.method.parts[part], hook)(view)
        checked_state(part, hook, view.state, before)
        return returned

    def _believable(self, reply: Reply, rows: Rows) -> Reply:
        """Return the reply, unless a real server would reject its counts."""
        samples = len(self.workspace.samples.rows_of(reply.client, rows))
        item = miscounted(self._job.method, reply, samples)
        if item is not None:
            raise HookError(f"{item} is among sample_counts(), but does not count the samples.")
        return reply


def _detached(tensors: Tensors) -> Tensors:
    return {key: tensor.detach().to("cpu", copy=True) for key, tensor in tensors.items()}
