"""The built-in models by name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from torch import nn

from fedtail.config.schema import Model
from fedtail.errors import FedtailError, listing
from fedtail.models.resnet import resnet
from fedtail.models.small import Shape, cnn, mlp

_KINDS = {1: "table", 2: "signal", 3: "image"}


@dataclass(frozen=True)
class _Entry:
    build: Callable[[Shape, Sequence[int]], tuple[nn.Module, int]]
    widths: tuple[int, ...]
    #: The one kind of data that it takes, if it does not take all.
    kind: str | None = None


BUILT_IN = {
    "linear": _Entry(mlp, ()),
    "mlp": _Entry(mlp, (128,)),
    "cnn": _Entry(cnn, (16, 32, 32, 64, 64), "image"),
    "resnet8": _Entry(partial(resnet, depths=(1, 1, 1)), (16, 32, 64), "image"),
    "resnet18": _Entry(partial(resnet, depths=(2, 2, 2, 2)), (64, 128, 256, 512), "image"),
    "resnet34": _Entry(partial(resnet, depths=(3, 4, 6, 3)), (64, 128, 256, 512), "image"),
    "resnet1d": _Entry(partial(resnet, depths=(1, 1, 1)), (16, 32, 64), "signal"),
}


def with_widths(model: Model) -> Model:
    """The same options with the default widths filled in."""
    usual = BUILT_IN[model.name].widths
    if model.widths and model.name != "mlp" and len(model.widths) != len(usual):
        example = f", such as {listing(usual)}" if usual else ""
        raise FedtailError(f"{model.name} takes {len(usual)} values in model.widths{example}.")
    return model.model_copy(update={"widths": model.widths or usual})


def build_backbone(model: Model, shape: Shape) -> tuple[nn.Module, int]:
    """A backbone for samples of this shape, and the size of its features."""
    entry, kind = BUILT_IN[model.name], _KINDS[len(shape)]
    if entry.kind not in (None, kind):
        fitting = [name for name, other in BUILT_IN.items() if other.kind in (None, kind)]
        raise FedtailError(
            f"The model {model.name} takes {entry.kind}s, and this data holds {kind}s. "
            f"Choose from: {listing(fitting)}."
        )
    return entry.build(shape, with_widths(model).widths)
