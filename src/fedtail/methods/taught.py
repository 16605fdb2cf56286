"""The base of the parts whose clients learn from a frozen image-text model."""

from functools import cached_property

from pydantic import Field

from fedtail.config.schema import Side
from fedtail.methods.part import Need, Part
from fedtail.methods.views import Task
from fedtail.models.image_text import caption
from fedtail.models.pretrained import Pretrained
from fedtail.models.teacher import USUAL_TEACHER, Teacher, find_teacher


class Taught(Part):
    """A part whose steps have `Batch.teacher_logits`."""

    teacher: str = Field(USUAL_TEACHER, description="an image-text model's name, or its folder")
    resolution: Side | None = Field(
        None, description="the side at which it sees images; far below its own, it only guesses"
    )

    def needs(self) -> set[Need]:
        return super().needs() | {"class names"}

    @cached_property
    def pretrained(self) -> Pretrained:
        """The teacher's model. It is downloaded, unless it is here already."""
        return find_teacher(self.teacher, self.resolution)

    def teacher_of(self, task: Task) -> Teacher:
        """Return the teacher, with a caption for each of the task's classes."""
        return Teacher(self.pretrained, list(map(caption, task.classes, task.descriptions)))
