from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.preprocessing import StandardScaler
from support import blobs, prepared, without_column_histograms

from fedtail.agreement.description import describe, description_disclosure
from fedtail.agreement.scaling import fit_scaling
from fedtail.config.schema import Data, Exclude, Model, Privacy
from fedtail.data.dataset import TEST, TRAIN, Column, Dataset
from fedtail.data.feed import Feed, augmented
from fedtail.data.split.assignment import Split
from fedtail.data.table_encoding import encode_table
from fedtail.sums.federation import Federation
from fedtail.sums.policy import Policy
from fedtail.sums.raw_data import RawData
from fedtail.sums.site import Site
from fedtail.sums.transport import InProcess


def fitted(dataset, *shards):
    """The scaling for clients that train on these rows."""
    owners, sides = np.zeros(len(dataset.labels), int), np.full(len(dataset.labels), TEST)
    for owner, rows in enumerate(shards):
        owners[list(rows)], sides[list(rows)] = owner, TRAIN
    names = [f"c{owner}" for owner in range(len(shards))]
    data = Data(source="")
    config = SimpleNamespace(
        data=data, model=Model(name="mlp"), exclude=Exclude(), privacy=Privacy()
    )
    raw, form = RawData(Split(dataset, names, owners, sides, "file"), data), dataset.form
    with without_column_histograms():
        disclosure = description_disclosure(config, form)
        sites = InProcess([Site(name, Policy(disclosure), _raw=raw) for name in names])
        federation = Federation(sites, disclosure)
        described = describe(federation, names, form, dataset.target, config, compares_sites=False)
    return fit_scaling(federation, described, form, exact=False)


@given(st.integers(0, 99), st.integers(1, 19), st.sampled_from([0, 1e9]))
def test_summed_summaries_equal_pooled_scaling(seed, cut, offset):
    rng = np.random.default_rng(seed)
    values = rng.normal(offset, 2, (20, 3))
    values[:cut, 0] = np.nan if cut <= 15 else 1
    columns = [Column(name) for name in "abc"]
    dataset = Dataset("table", values, np.arange(20) % 2, ["n", "y"], columns=columns)
    ours, theirs = fitted(dataset, range(cut), range(cut, 20)), StandardScaler().fit(values)
    assert ours.mean == pytest.approx(theirs.mean_)
    assert ours.scale == pytest.approx(theirs.scale_, rel=1e-5)


def test_table_encoding_by_hand():
    columns = [Column("n"), Column("flag"), Column("same"), Column("kind", ["a", "b", "unseen"])]
    values = np.array([[1, 0, 7, 0], [3, 1, 7, 1], [np.nan, 0, 7, 0], [6, 1, 8, 2]], float)
    # A category needs five patients.
    dataset = Dataset("table", np.repeat(values, 5, 0), np.arange(20) % 2, "ny", columns=columns)
    encoded = encode_table(fitted(dataset, range(5), range(5, 15)), values, columns, np.float32)
    assert encoded.tolist() == [
        [-1, 0, 0, 1, 0, 0],
        [1, 1, 0, 0, 1, 0],
        [0, 0, 0, 1, 0, 1],
        [4, 1, 1, 0, 0, 0],
    ]


def test_scaling_sees_training_rows_only():
    ready = prepared(**blobs({"a": {"x": 30, "y": 10}, "b": {"x": 10}}), validation=0.2)
    training = ready.split.dataset.inputs[ready.split.sides == TRAIN]
    assert ready.setup.schema.preprocessing.mean == pytest.approx(training.mean(axis=0))


def test_image_batches_are_standardised_and_channels_last():
    images = np.random.default_rng(0).integers(0, 256, (6, 4, 5, 3), dtype=np.uint8)
    preprocessing = fitted(Dataset("image", images, np.arange(6) % 2, ["n", "y"]), range(6))
    batch = Feed(preprocessing, images, torch.device("cpu"), torch.float64).batch(torch.arange(6))
    expected = (images - images.mean(axis=(0, 1, 2))) / images.std(axis=(0, 1, 2))
    np.testing.assert_allclose(batch, expected.transpose(0, 3, 1, 2))
    assert batch.is_contiguous(memory_format=torch.channels_last)


@given(st.integers(0, 99))
def test_batch_augmentation_equals_cropping_each_image(seed):
    rng = np.random.default_rng(seed)
    images, draws = rng.integers(1, 256, (5, 32, 40, 3), dtype=np.uint8), rng.random((5, 3))
    ours = augmented(torch.tensor(images), torch.tensor(draws), "crop-flip").numpy()
    for image, result, (down, across, flip) in zip(images, ours, draws, strict=True):
        top, left = int(down * 9), int(across * 9)
        crop = np.pad(image, ((4, 4), (4, 4), (0, 0)))[top : top + 32, left : left + 40]
        assert (result == (crop[:, ::-1] if flip < 0.5 else crop)).all()
