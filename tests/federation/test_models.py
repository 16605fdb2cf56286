import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fedtail import FedtailError
from fedtail.config.schema import Model
from fedtail.models.catalogue import build_backbone


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("linear", 3072 * 10 + 10),
        ("mlp", 3072 * 128 + 128 + 1290),
        ("cnn", 768 + 4608 + 9216 + 18432 + 2 * 144 + 1024 * 64 + 64 + 650),
        ("compact", 9 * (24 * 32 + 32 * 64 + 64 * 96 + 96 * 96) + 2 * (24 + 288) + 970),
        # The published sizes of the CIFAR forms, with ten classes.
        ("resnet8", 78_042),
        ("resnet18", 11_173_962),
        ("resnet34", 21_282_122),
    ],
)
def test_sizes_on_cifar(name, parameters):
    backbone, features = build_backbone(Model(name=name), (3, 32, 32))
    assert sum(p.numel() for p in backbone.parameters()) + 10 * features + 10 == parameters
    assert backbone(torch.zeros(2, 3, 32, 32)).shape == (2, features)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("cnn", (1, 28, 28)),
        ("cnn", (1, 8, 8)),
        ("cnn", (3, 90, 20)),
        ("resnet1d", (12, 1000)),
        ("compact", (1, 9, 28)),
    ],
)
def test_other_shapes(name, shape):
    backbone, features = build_backbone(Model(name=name), shape)
    assert backbone(torch.zeros(2, *shape)).shape == (2, features)


@pytest.mark.parametrize("width", [1, 2, 3, 7, 8])
def test_a_narrow_resnet_has_the_gradients_of_double_precision(width):
    torch.manual_seed(0)
    single, _ = build_backbone(Model(name="resnet8", widths=[width] * 3), (3, 16, 16))
    double = copy.deepcopy(single).double()
    images = torch.randn(8, 16, 16, 3).permute(0, 3, 1, 2)
    single(images).square().sum().backward()
    double(images.double()).square().sum().backward()
    for found, exact in zip(single.parameters(), double.parameters(), strict=True):
        torch.testing.assert_close(found.grad.double(), exact.grad, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "shape", "convolve"),
    [("resnet8", (3, 9, 14), F.conv2d), ("resnet1d", (3, 50), F.conv1d)],
)
def test_a_shortcut_is_a_pointwise_convolution_of_stride_two(name, shape, convolve):
    backbone, _ = build_backbone(Model(name=name), shape)
    block, seen = backbone[3], {}
    layer = next(m for m in block.shortcut.modules() if isinstance(m, nn.Conv1d | nn.Conv2d))
    block.register_forward_pre_hook(lambda _, inputs: seen.update(taken=inputs[0]))
    layer.register_forward_hook(lambda _, __, output: seen.update(given=output))
    backbone(torch.randn(2, *shape))
    torch.testing.assert_close(seen["given"], convolve(seen["taken"], layer.weight, stride=2))


def test_the_stem_of_compact_gives_a_patch_s_mean_and_differences_with_both_signs():
    backbone, _ = build_backbone(Model(name="compact"), (1, 8, 8))
    found = backbone[0](torch.tensor([[[[1.0, 2.0], [4.0, 8.0]]]])).flatten()
    # Half of: the sum, left minus right, top minus bottom, one diagonal minus the other.
    expected = torch.tensor([7.5, -2.5, -4.5, 1.5])
    torch.testing.assert_close(found, torch.cat([expected, -expected]))


def test_images_that_compact_would_pool_to_nothing_are_refused():
    with pytest.raises(FedtailError, match="7×8 are too small for the model compact"):
        build_backbone(Model(name="compact"), (3, 8, 7))


def test_widths_are_options():
    assert build_backbone(Model(name="mlp", widths="32,7"), (5,))[1] == 7
    with pytest.raises(FedtailError, match="resnet8 takes 3 values"):
        build_backbone(Model(name="resnet8", widths=[4]), (3, 8, 8))


def test_a_model_for_another_kind_of_data():
    with pytest.raises(FedtailError, match=r"cnn takes images.*Choose from: linear, mlp"):
        build_backbone(Model(name="cnn"), (5,))
