"""A learner as a part, so that `--method` can name it and it can go with `local` or `pooled`.

By itself a learner is simply called, and none of the hooks below runs.
"""

from abc import abstractmethod
from functools import cache
from typing import Any, ClassVar

import numpy as np
from pydantic import create_model

from fedtail.errors import FedtailError
from fedtail.methods.part import Need, Part
from fedtail.methods.views import Server, Tensors
from fedtail.models.input_form import InputForm
from fedtail.sums.learner import Learner


class FittingPart(Part):
    """A part that has a learner fit a model once, before round one."""

    slot = "whole model"

    @property
    @abstractmethod
    def learner(self) -> Learner:
        """The learner, with this part's options."""

    def needs(self) -> set[Need]:
        return {"class counts"}

    def supports_multi_label(self) -> bool:
        return self.learner.supports_multi_label()

    def balances(self) -> bool:
        return True

    def before_rounds(self, server: Server) -> None:
        assert server._fit is not None
        model = server._fit(self.learner)
        if not np.allclose(model.class_mix, model.schema.target.balanced_mix):
            raise FedtailError(
                f"{type(self.learner).__name__} cannot go with other parts, since its logits do "
                "not assume equally common classes."
            )
        server.state["model"] = model.tensors


class LearnerPart(FittingPart):
    """Serves a learner's model, with no training."""

    learner_class: ClassVar[type[Learner]]

    @property
    def learner(self) -> Learner:
        return self.learner_class(**dict(self))

    def trains_in_rounds(self) -> bool:
        return False

    def whole_model(self, form: InputForm, classes: int) -> None:
        """Mark the part as making the whole model. The job takes the modules from the learner."""

    def serve(self, server: Server) -> Tensors:
        return dict(server.state["model"])

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (self.learner_class, dict(self))


@cache
def part_for(learner: type[Learner]) -> type[LearnerPart]:
    """Return the part that has a learner's name, docstring and options."""
    options: dict[str, Any] = {
        name: (field.annotation, field) for name, field in learner.model_fields.items()
    }
    part = create_model(
        learner.__name__,
        __base__=LearnerPart,
        __doc__=learner.__doc__,
        __module__=learner.__module__,
        **options,
    )
    part.learner_class = learner
    return part


def defining_class(part: Part) -> type:
    """Return the class whose code decides what a part does."""
    return part.learner_class if isinstance(part, LearnerPart) else type(part)


def _rebuilt(learner: type[Learner], options: dict[str, Any]) -> LearnerPart:
    return part_for(learner)(**options)
