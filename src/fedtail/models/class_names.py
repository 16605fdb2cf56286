"""The classes' names as directions among a frozen encoder's features."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedtail.data.dataset import Array
from fedtail.events import silent
from fedtail.models import frozen
from fedtail.models.image_text import caption, name_vectors
from fedtail.models.pretrained import Pretrained
from fedtail.models.text_encoder import TextModel, embedded

#: What `direct` needs to read the classes' names, for messages.
NEEDS = (
    "`direct` reads the classes' names for one --text column, or for images under a frozen "
    "image-text backbone such as --model google/siglip-base-patch16-224. It does not with other "
    "columns, several labels or --epsilon."
)


@dataclass(frozen=True)
class ClassNames:
    """What the classes are called, and the encoder that reads both them and the samples."""

    encoder: Pretrained | TextModel
    names: tuple[str, ...]
    #: From `--class-names`. A class with None goes by its name, and needs training samples.
    descriptions: tuple[str | None, ...]

    def directions(self) -> Tensor:
        """Return (class, feature). A sample's product with a row is how well that name suits it."""
        texts = self._texts()
        found = frozen.in_entries(
            self.encoder,
            len(texts),
            lambda span: ["class names", texts[span]],
            lambda span: self._encoded(texts[span]),
            silent,
            step=len(texts),
        )
        return torch.from_numpy(found).double()

    def _texts(self) -> list[str]:
        pairs = zip(self.names, self.descriptions, strict=True)
        if isinstance(self.encoder, Pretrained):
            return [caption(name, description) for name, description in pairs]
        return [description or name.replace("_", " ") for name, description in pairs]

    def _encoded(self, texts: list[str]) -> Array:
        if isinstance(self.encoder, TextModel):
            return embedded(self.encoder, texts, torch.device("cpu"))
        read = name_vectors(self.encoder, texts)
        return (read.vectors @ read.projection).numpy()
