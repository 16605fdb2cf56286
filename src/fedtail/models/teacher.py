"""A frozen image-text model as a teacher: what it makes of the classes' names, and of images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache as computed_once
from functools import cached_property

import torch
from torch import Tensor

from fedtail.config.schema import FeaturePrecision, Model
from fedtail.data.dataset import Array, Form, hash_arrays
from fedtail.errors import FedtailError
from fedtail.events import Monitor, silent
from fedtail.models import frozen
from fedtail.models.feature_precision import uses_bfloat16
from fedtail.models.image_text import NameVectors, name_vectors, reads_texts
from fedtail.models.pretrained import BACKBONE_FILES, Pretrained, find_pretrained

USUAL_TEACHER = "google/siglip-base-patch16-224"
_FILES = replace(BACKBONE_FILES, flag="the option teacher")


def find_teacher(name: str, resolution: int | None) -> Pretrained:
    """Return an image-text model's description. It is downloaded, unless it is here already."""
    name = _FILES.located(name)
    _FILES.folder(name)  # If this fails, its message names the right option.
    pretrained = find_pretrained(name, Model(name=name, resolution=resolution))
    if not reads_texts(pretrained):
        raise FedtailError(
            f"The teacher {name} cannot read the classes' names. Name an image-text model, such as "
            f"{USUAL_TEACHER}."
        )
    return pretrained


@dataclass(frozen=True)
class Teacher:
    """An image-text model with a caption for each class. What it computes is cached."""

    pretrained: Pretrained
    captions: Sequence[str]

    @cached_property
    def _names(self) -> NameVectors:
        return name_vectors(self.pretrained, self.captions)

    def class_vectors(self) -> Tensor:
        """Return each caption's unit vector, as (class, dimension)."""
        vectors = frozen.in_entries(
            self.pretrained,
            len(self.captions),
            lambda span: ["caption vectors", self.captions[span]],
            lambda span: self._names.vectors[span].numpy(),
            silent,
        )
        return torch.from_numpy(vectors)

    def logits(
        self,
        images: Array,
        form: Form,
        device: torch.device,
        monitor: Monitor,
        precision: FeaturePrecision,
    ) -> Array:
        """Return its zero-shot logits, as (image, class). Other captions reuse the features."""

        @computed_once
        def features() -> Tensor:
            found = frozen.backbone_features(
                images, form, self.pretrained, device, monitor, precision
            )
            return torch.from_numpy(found)

        return frozen.in_entries(
            self.pretrained,
            len(images),
            lambda span: hash_arrays(["logits", self.captions, images[span].shape], images[span]),
            lambda span: self._names.logits(features()[span]).numpy(),
            silent,
            is_bfloat16=uses_bfloat16(precision, device),
        )
