import pytest
import torch

from fedtail import FedtailError
from fedtail.config.schema import Model
from fedtail.models.catalogue import build_backbone


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("linear", 3072 * 10 + 10),
        ("mlp", 3072 * 128 + 128 + 1290),
        ("cnn", 768 + 4608 + 9216 + 18432 + 2 * 144 + 1024 * 64 + 64 + 650),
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
    [("cnn", (1, 28, 28)), ("cnn", (1, 8, 8)), ("cnn", (3, 90, 20)), ("resnet1d", (12, 1000))],
)
def test_other_shapes(name, shape):
    backbone, features = build_backbone(Model(name=name), shape)
    assert backbone(torch.zeros(2, *shape)).shape == (2, features)


def test_widths_are_options():
    assert build_backbone(Model(name="mlp", widths="32,7"), (5,))[1] == 7
    with pytest.raises(FedtailError, match="resnet8 takes 3 values"):
        build_backbone(Model(name="resnet8", widths=[4]), (3, 8, 8))


def test_a_model_for_another_kind_of_data():
    with pytest.raises(FedtailError, match=r"cnn takes images.*Choose from: linear, mlp"):
        build_backbone(Model(name="cnn"), (5,))
