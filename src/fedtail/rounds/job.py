"""What the server and every client agree on before round one."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from torch import nn

from fedtail.config.schema import Config, Training
from fedtail.data.described_classes import descriptions_of
from fedtail.data.targets import Target
from fedtail.hardware import seeded
from fedtail.methods.hook_checks import checked_tensors
from fedtail.methods.learner_part import LearnerPart
from fedtail.methods.method import Method
from fedtail.methods.views import Task, Tensors
from fedtail.models.classifier import COMPANION, EXTRAS, Classifier
from fedtail.models.network import Network
from fedtail.rounds.packing import Packing
from fedtail.sums.schema import Schema


def parameter_shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    """Return the shape of each trainable parameter."""
    named = model.named_parameters()
    return {name: tuple(parameter.shape) for name, parameter in named if parameter.requires_grad}


@dataclass(frozen=True)
class Job:
    """A method, a model and a schedule. It holds no samples."""

    schema: Schema
    task: Task
    method: Method
    training: Training
    seed: int
    #: Makes a backbone, and gives the size of its features.
    backbone: Callable[[], tuple[nn.Module, int]]
    #: The names of the shared tensors that are trained.
    parameters: tuple[str, ...] = ()
    packing: Packing = field(default_factory=lambda: Packing({}))

    @classmethod
    def of(cls, schema: Schema, method: Method, config: Config, network: Network) -> "Job":
        """Return the job that the server and every site arrive at from the same schema."""
        has_counts = schema.tally is not None
        task = Task(
            tuple(schema.target.classes),
            schema.sizes,
            features=0,
            counts=schema.counts if has_counts else None,
            others=schema.others if has_counts else None,
            rounds=config.training.rounds,
            form=schema.inputs,
            balanced_loss=method.has_balanced_loss,
            descriptions=tuple(descriptions_of(schema.target.classes, config.data)),
        )
        backbone = partial(network.backbone, schema.preprocessing.shape, len(schema.target))
        draft = cls(schema, task, method, config.training, config.seed, backbone)
        model = draft.new_model()
        task = replace(task, features=model.features, shapes=parameter_shapes(model))
        shared = {key: t for key, t in model.state_dict().items() if not method.keeping(key)}
        named = model.named_parameters(remove_duplicate=False)
        trained = [name for name, parameter in named if parameter.requires_grad]
        parameters = tuple(name for name in trained if not method.keeping(name))
        return replace(draft, task=task, parameters=parameters, packing=Packing(shared))

    @property
    def target(self) -> Target:
        return self.schema.target

    def new_model(self) -> Classifier:
        """Return the initial model. Its backbone depends on the seed and never on the method."""
        classes = len(self.task.classes)
        with seeded(self.seed, "model"):
            model = self._plain_model()
            for index, (name, part) in enumerate(self.method.parts.items()):
                head = part.head(model.features, classes)
                if head is not None:
                    model.head = head
                if name in self.method.using("extras"):
                    so_far = replace(
                        self.task, features=model.features, shapes=parameter_shapes(model)
                    )
                    for key, value in checked_tensors(name, "extras", part.extras(so_far)).items():
                        model.extras[f"{index}_{key}"] = nn.Parameter(value.clone())
        return model.to(self.schema.dtype)

    def _plain_model(self) -> Classifier:
        classes = len(self.task.classes)
        for part in self.method.using("whole_model").values():
            if isinstance(part, LearnerPart):
                return part.learner.network(self.schema)
            modules = part.whole_model(self.task.form, classes)
            if modules is not None:
                return Classifier(*modules, features=0)
        backbone, features = self.backbone()
        return Classifier(backbone, nn.Linear(features, classes), features)

    def new_companion(self) -> nn.Module | None:
        """Return the served model's companion before it is fitted, if a part gives it one."""
        for part in self.method.using("companion").values():
            companion = part.companion(self.task.form, len(self.task.classes))
            if companion is not None:
                return companion.to(self.schema.dtype)
        return None

    @cached_property
    def companion_tensors(self) -> Tensors:
        """The unfitted companion's tensors, by their names in the served model."""
        companion = self.new_companion()
        if companion is None:
            return {}
        return dict(companion.state_dict(prefix=f"{COMPANION}."))

    def extras_of(self, part: str) -> dict[str, str]:
        """Return the model's name for each of a part's extras, by the part's name for it."""
        prefix = f"{EXTRAS}{list(self.method.parts).index(part)}_"
        names = [name for name in self.task.shapes if name.startswith(prefix)]
        return {name.removeprefix(prefix): name for name in names}

    def initial_tensors(self) -> tuple[Tensors, Tensors]:
        """Return the initial model's shared tensors, and those that stay with each client."""
        state = self.new_model().state_dict()
        kept = {name: tensor for name, tensor in state.items() if self.method.keeping(name)}
        shared = {name: tensor for name, tensor in state.items() if name not in kept}
        return shared, kept

    @cached_property
    def has_global_model(self) -> bool:
        """Whether the shared tensors alone can predict."""
        if not self.method.using("keeps"):
            return True
        return all(name.startswith(EXTRAS) for name in self.initial_tensors()[1])

    @property
    def has_personal_models(self) -> bool:
        return not self.has_global_model or bool(self.method.using("personalise"))

    @property
    def fits_alone(self) -> bool:
        """Whether each client fits a model of its own with no rounds, and the server none."""
        return not (self.method.trains_in_rounds or self.has_global_model)

    @cached_property
    def resizable(self) -> frozenset[str]:
        """The names of the tensors that may change shape: a whole model's or a companion's."""
        if not self.method.using("whole_model"):
            return frozenset(self.companion_tensors)
        return frozenset(name for name, _ in self.new_model().named_buffers())

    @property
    def order(self) -> list[str]:
        return self.schema.order

    @property
    def position(self) -> dict[str, int]:
        return self.schema.position

    @property
    def participants(self) -> int:
        """How many clients train in each round."""
        return max(1, math.floor(self.training.participation * len(self.task.sizes) + 0.5))

    def rate(self, round_number: int) -> float:
        """Return a round's learning rate. `step` divides it by ten at half and three quarters."""
        done = max(round_number - 1, 0) / self.training.rounds
        factor = {
            "constant": 1.0,
            "cosine": (1 + math.cos(math.pi * done)) / 2,
            "step": 0.1 ** ((done >= 0.5) + (done >= 0.75)),
        }
        return self.training.lr * factor[self.training.lr_schedule]
