"""The built-in networks: small ones that train quickly on a CPU, and residual ones."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from torch import Tensor, nn

from fedtail.config.schema import Model
from fedtail.config.validation import with_changes
from fedtail.errors import FedtailError, listing
from fedtail.models.compact import compact

Shape = tuple[int, ...]

#: Kernel and stride of each convolution of `cnn`.
_CONVOLUTIONS = ((4, 2), (3, 2), (3, 1), (3, 2))
_MAP = 4
#: The kind of data whose samples have this many axes.
_KINDS = {1: "table", 2: "signal", 3: "image"}


def mlp(shape: Shape, widths: Sequence[int]) -> tuple[nn.Module, int]:
    """Return a linear layer and ReLU for each width, and the size of their features.

    The input is flattened first. With no widths this is `linear`.
    """
    sizes = [math.prod(shape), *widths]
    layers: list[nn.Module] = [nn.Flatten()]
    for before, after in pairwise(sizes):
        layers += [nn.Linear(before, after), nn.ReLU()]
    return nn.Sequential(*layers), sizes[-1]


def cnn(shape: Shape, widths: Sequence[int]) -> tuple[nn.Module, int]:
    """Return four convolutions with BatchNorm, a map of at most 4×4, and one hidden layer."""
    channels, *size = shape
    layers: list[nn.Module] = []
    for width, (kernel, stride) in zip(widths[:-1], _CONVOLUTIONS, strict=True):
        convolution = nn.Conv2d(channels, width, kernel, stride, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
        channels = width
        size = [(side + 2 - kernel) // stride + 1 for side in size]
    if min(size) < 1:
        raise FedtailError(
            f"Images of {shape[2]}×{shape[1]} are too small for the model cnn. Use --model mlp."
        )
    if max(size) > _MAP:
        size = [min(side, _MAP) for side in size]
        layers.append(nn.AdaptiveAvgPool2d((size[0], size[1])))
    hidden = nn.Linear(channels * math.prod(size), widths[-1])
    return nn.Sequential(*layers, nn.Flatten(), hidden, nn.ReLU()), widths[-1]


def _convolution(dimensions: int, before: int, after: int, kernel: int, stride: int) -> nn.Module:
    """Return a convolution in one or two dimensions, followed by BatchNorm."""
    convolve = nn.Conv1d if dimensions == 1 else nn.Conv2d
    normalise = nn.BatchNorm1d if dimensions == 1 else nn.BatchNorm2d
    layer = convolve(before, after, kernel, stride, padding=kernel // 2, bias=False)
    return nn.Sequential(layer, normalise(after))


class _Block(nn.Module):
    """The basic block of He et al. (2016): two convolutions and a shortcut."""

    def __init__(self, dimensions: int, before: int, after: int, kernel: int, stride: int) -> None:
        super().__init__()
        self.first = _convolution(dimensions, before, after, kernel, stride)
        self.second = _convolution(dimensions, after, after, kernel, 1)
        same = stride == 1 and before == after
        # The shortcut skips positions before it convolves. A strided 1×1 convolution is the same
        # function, but oneDNN's gradient for it corrupts memory on AVX2 when the input is
        # channels-last with under eight channels (oneDNN issue 6035).
        pool = nn.AvgPool1d if dimensions == 1 else nn.AvgPool2d
        self.skip = nn.Identity() if stride == 1 else pool(1, stride)
        self.shortcut = nn.Identity() if same else _convolution(dimensions, before, after, 1, 1)

    def forward(self, inputs: Tensor) -> Tensor:
        total: Tensor = self.second(self.first(inputs).relu_()) + self.shortcut(self.skip(inputs))
        return total.relu_()


def resnet(shape: Shape, widths: Sequence[int], depths: Sequence[int]) -> tuple[nn.Module, int]:
    """Return a stem, a stage of basic blocks for each width, and global average pooling.

    Every stage after the first halves the size. Images get a 3×3 stem and no early pooling.
    Signals get wider kernels and a stem that quarters their length.
    """
    dimensions = len(shape) - 1
    for_signals = dimensions == 1
    stem_kernel = 11 if for_signals else 3
    stem_stride = 4 if for_signals else 1
    kernel = 7 if for_signals else 3
    before = widths[0]
    layers = [
        _convolution(dimensions, shape[0], before, stem_kernel, stem_stride),
        nn.ReLU(inplace=True),
    ]
    for stage, (width, depth) in enumerate(zip(widths, depths, strict=True)):
        for block in range(depth):
            stride = 2 if stage > 0 and block == 0 else 1
            layers.append(_Block(dimensions, before, width, kernel, stride))
            before = width
    pool = nn.AdaptiveAvgPool1d(1) if for_signals else nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers, pool, nn.Flatten()), before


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
    "compact": _Entry(compact, (32, 64, 96, 96), "image"),
    "resnet8": _Entry(partial(resnet, depths=(1, 1, 1)), (16, 32, 64), "image"),
    "resnet18": _Entry(partial(resnet, depths=(2, 2, 2, 2)), (64, 128, 256, 512), "image"),
    "resnet34": _Entry(partial(resnet, depths=(3, 4, 6, 3)), (64, 128, 256, 512), "image"),
    "resnet1d": _Entry(partial(resnet, depths=(1, 1, 1)), (16, 32, 64), "signal"),
}
#: The networks that take flat features of any kind.
PERCEPTRONS = ("linear", "mlp")


def with_widths(model: Model) -> Model:
    """Return the same options with the default widths filled in."""
    usual = BUILT_IN[model.name].widths
    if model.widths and model.name != "mlp" and len(model.widths) != len(usual):
        problem = f"{model.name} takes {len(usual)} values in model.widths"
        raise FedtailError(f"{problem}, such as {listing(usual)}." if usual else f"{problem}.")
    return with_changes(model, "model", {"widths": model.widths or usual})


def build_backbone(model: Model, shape: Shape) -> tuple[nn.Module, int]:
    """Return a backbone for samples of this shape, and the size of its features."""
    entry = BUILT_IN[model.name]
    kind = _KINDS[len(shape)]
    if entry.kind not in (None, kind):
        fitting = [name for name, other in BUILT_IN.items() if other.kind in (None, kind)]
        raise FedtailError(
            f"The model {model.name} takes {entry.kind}s, and this data holds {kind}s. "
            f"Choose from: {listing(fitting)}."
        )
    return entry.build(shape, with_widths(model).widths)
