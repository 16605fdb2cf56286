"""Residual backbones (He et al., 2016): the CIFAR forms, and one for signals."""

from collections.abc import Sequence

from torch import Tensor, nn

from fedtail.models.small import Shape


def _convolution(dimensions: int, before: int, after: int, kernel: int, stride: int) -> nn.Module:
    convolve, normalise = (
        (nn.Conv1d, nn.BatchNorm1d) if dimensions == 1 else (nn.Conv2d, nn.BatchNorm2d)
    )
    layer = convolve(before, after, kernel, stride, padding=kernel // 2, bias=False)
    return nn.Sequential(layer, normalise(after))


class _Block(nn.Module):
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
    """A stem, a stage of basic blocks for each width, and global average pooling.

    Every stage after the first halves the size. Images get a 3×3 stem and no early pooling.
    Signals get wider kernels and a stem that quarters their length.
    """
    dimensions = len(shape) - 1
    stem, stride, kernel = (11, 4, 7) if dimensions == 1 else (3, 1, 3)
    before = widths[0]
    layers = [_convolution(dimensions, shape[0], before, stem, stride), nn.ReLU(inplace=True)]
    for stage, (width, depth) in enumerate(zip(widths, depths, strict=True)):
        for block in range(depth):
            layers.append(
                _Block(dimensions, before, width, kernel, 2 if stage and not block else 1)
            )
            before = width
    pool = nn.AdaptiveAvgPool1d(1) if dimensions == 1 else nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers, pool, nn.Flatten()), before
