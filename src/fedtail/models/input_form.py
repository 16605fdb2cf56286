"""What a model's inputs are like, which decides the modules that suit them."""

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class InputForm:
    """What the model's inputs are like."""

    #: `features` are the outputs of a frozen backbone, or of one text's encoders.
    kind: Literal["table", "image", "signal", "features"]
    #: One sample's shape, channels first.
    shape: tuple[int, ...]
    #: For a table: whether each input is a standardised number, and not a 0 or 1.
    numeric: tuple[bool, ...] = ()
    #: Whether a mirrored image keeps its class.
    mirrors: bool = False
    #: Whether samples come in groups, such as a patient's.
    grouped: bool = False
    #: Whether they are scaled by a declared schema, for a private model.
    declared: bool = False
    #: Whether each may have any number of the classes.
    multi_label: bool = False
    #: Where each block of a text's or an image's features starts and stops among the inputs.
    blocks: tuple[tuple[int, int], ...] = ()
    #: Whether the classes have descriptions, so that some may have no training sample.
    described: bool = False

    @property
    def width(self) -> int:
        """The number of values in one sample."""
        return math.prod(self.shape)
