"""Signals and images with gaps, stray values, nothing in them, or another scale."""

import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from messy_tables import read, said, warnings_of
from sites import NAMES, DirectLink, consortium, edit, logged, serve, withhold
from support import prepared, rows, run

import fedtail
from fedtail import FedtailError
from fedtail.config.deployment_options import read_site
from fedtail.data.feed import Feed
from fedtail.data.preprocessing import Preprocessing
from fedtail.serving.unusual_rows import row_warnings

LABELS, SITES = np.arange(90) % 2, np.repeat(NAMES, 30)
NO_COLUMNS = {"label": None, "client_column": None}


def signals(seed=0):
    """Two channels of noise. Class 1 has a wave in the first."""
    values = np.random.default_rng(seed).normal(size=(90, 2, 64))
    values[:, 0] += LABELS[:, None] * np.sin(np.arange(64))
    return values.astype(np.float32)


def with_dropouts(value):
    values = signals()
    values[::15, 0, 10:30] = value
    return values


def scaling(values):
    return prepared(data=(values, LABELS, SITES)).setup.schema.preprocessing


def found(values):
    return " ".join(warnings_of((values, LABELS, SITES), **NO_COLUMNS))


@pytest.mark.parametrize("value", [-32768, 9999, 250, 1e30, np.nan])
def test_dropouts_do_not_move_the_scaling(value):
    fitted = scaling(with_dropouts(value))
    assert fitted.mean == pytest.approx([0, 0], abs=0.05)
    assert fitted.scale == pytest.approx([1.25**0.5, 1], abs=0.05)


def test_a_warning_names_the_channel_and_the_mark():
    values = signals()
    values[:, 1, :2] = 9999
    training = (prepared(data=(values, LABELS, SITES)).split.sides == 0).sum()
    assert f"in channel 2 (9999 in {2 * training} steps)" in found(values)
    assert found(signals()) == ""


def test_a_heartbeat_s_peaks_are_not_squeezed():
    values = signals() / 20
    values[:, :, 30:33] += [0.8, 2.5, 0.6]
    fitted = scaling(values)
    assert all(low < values.min() and values.max() < high for low, high in fitted.ranges)
    assert found(values) == ""


def test_a_gap_is_the_mean_and_a_far_value_is_squeezed():
    fitted = Preprocessing(
        kind="signal", raw_shape=(1, 4), mean=(10,), scale=(2,), ranges=((0, 16),)
    )
    stored = np.array([[[np.nan, 14, 16 + 2 * (np.exp(np.e - 1) - 1), 0]]], np.float32)
    batch = Feed(fitted, stored, torch.device("cpu"), torch.float32).batch(torch.tensor([0]))
    assert batch.flatten().tolist() == pytest.approx([0, 2, 3 + 1, -5])


@pytest.mark.parametrize(("factor", "shift", "words"), [
    (1000, 0, "seem to be on another scale than elsewhere, in channel 2."),
    (0.001, 0, "seem to be on another scale than elsewhere, in channel 2."),
    (1, 12, "in channel 2."),
    (0, 0, "never change in channel 2,"),
])  # fmt: skip
def test_a_site_whose_signals_are_on_another_scale(factor, shift, words):
    values = signals()
    values[SITES == "south", 1] = factor * values[SITES == "south", 1] + shift
    assert "at south" in found(values)
    assert words in found(values)


def test_a_site_whose_images_are_on_another_scale():
    images = np.random.default_rng(0).random((90, 8, 8), np.float32)
    assert found(images) == ""
    images[SITES == "north"] *= 255
    assert "at north seem to be on another scale" in found(images)


def test_constant_samples_and_gaps_are_counted_when_they_are_read():
    values = with_dropouts(np.nan)
    values[4] = [[1], [2]]
    dataset = read((values, LABELS), label=None)
    assert dataset.notices[0].text == "Warning: 1 of the 90 signals are constant."
    assert "6 of the 90 signals have gaps" in said(dataset)
    assert dataset.notices[0].in_full.endswith("samples 4.")
    images = np.random.default_rng(0).integers(0, 256, (90, 4, 4, 3), np.uint8)
    images[:2] = [255, 0, 0]
    assert "Warning: 2 of the 90 images are blank" in said(read((images, LABELS), label=None))


def test_new_signals_that_are_unlike_those_of_training():
    new = signals(1)[:6]
    new[1] *= 1000
    new[2] /= 1000
    new[3] = 0
    new[4, :, 20:] = np.nan
    new[5, 1, 7] = -32768
    expected = [
        "",
        "far outside the training data in channel 1, channel 2",
        "far flatter than the training data",
        "constant",
        "mostly empty",
        "far outside the training data in channel 2",
    ]
    fitted, dataset = scaling(signals()), read((new, LABELS[:6]), label=None)
    assert row_warnings(fitted, dataset)[0] == expected
    without_histograms = fitted.model_copy(update={"ranges": (), "seen": ()})
    assert row_warnings(without_histograms, dataset)[0] == expected


def test_new_images_that_are_unlike_those_of_training():
    images = np.random.default_rng(0).random((90, 8, 8), np.float32)
    new = np.stack([images[0], 255 * images[1], images[2] / 255, np.ones((8, 8), np.float32)])
    by_image, notices = row_warnings(scaling(images), read((new, LABELS[:4]), label=None))
    assert by_image == [
        "",
        "far outside the training data in channel 1",
        "far flatter than the training data",
        "blank",
    ]
    assert "Warning: 1 of the 4 images is blank." in notices


def test_signals_with_gaps_train_and_predict():
    model = fedtail.load(
        run(data=(with_dropouts(np.nan), LABELS, SITES), model="linear", lr=0.1, rounds=12)
    )
    with warnings.catch_warnings(action="error"):
        predicted = model.predict(signals(1))
    assert (predicted.astype(int) == LABELS).mean() > 0.8
    with pytest.warns(UserWarning, match="90 of the 90 signals are far outside"):
        model.predict(1000 * signals(1))


@pytest.mark.parametrize(
    ("shape", "value", "message"),
    [
        ((2, 100_001), 0, "100,001 columns, and fedtail takes at most 100,000"),
        ((2, 2, 5_000_001), 0, "10,000,002 values, and fedtail takes at most 10,000,000"),
        ((2, 12_300, 12_300), np.uint8(0), "151,290,000 pixels"),
        ((2, 0, 5), 0, "hold no values"),
        ((2, 2, 9), np.inf, "Give a missing value as NaN"),
        ((2, 4, 4), np.nan, "an image cannot have gaps"),
    ],
)
def test_arrays_that_are_refused(shape, value, message):
    with pytest.raises(FedtailError, match=message):
        read((np.broadcast_to(value, shape), [0, 1]), label=None)


def sites_with(values, *flags):
    files = consortium("fedavg", "--rounds", "1", "--model", "linear", *flags, label=None)
    for file in files:
        name = read_site(file).name
        np.savez(f"{name}.npz", x=values[name == SITES], y=LABELS[name == SITES])
        edit(file, data=str(Path(f"{name}.npz").resolve()))
    return files


@pytest.mark.usefixtures("patient_clock")
def test_real_sites_describe_their_channels_only_if_their_files_allow_it():
    values = with_dropouts(-32768)
    values[SITES == "south", 1] *= 1000
    files = sites_with(values)
    notices = " ".join(serve(DirectLink(files))["data"]["notices"])
    assert "at south seem to be on another scale" in notices
    assert "far from all the others, in channel 1" in notices

    for file in files:
        withhold(file, "channels as columns")
    link, logged_before = DirectLink(files), len(rows("d/sites/south/sent.csv"))
    notices = " ".join(serve(link, out="again")["data"]["notices"])
    assert "does without what some site does not allow: channels as columns" in notices
    sent = {row["item"] for row in rows("d/sites/south/sent.csv")[logged_before:]}
    assert "column sums" in sent
    assert not sent & {"column histograms", "column summaries"}
    assert [name for _, name, _ in link.asked if "histograms" in name or "summaries" in name] == []


def test_secure_sums_give_the_same_scaling():
    data = (with_dropouts(-32768), LABELS, SITES)
    secure = prepared(data=data, secure=True).setup.schema.preprocessing
    assert secure.scale == pytest.approx(scaling(data[0]).scale)


@pytest.mark.usefixtures("patient_clock")
def test_under_secure_sums_a_site_on_a_smaller_scale_warns_itself():
    values = signals()
    values[SITES == "south", 1] /= 1000
    files = sites_with(values, "--secure")
    serve(DirectLink(files))
    for site in map(read_site, files):
        warned = "vary far less than all sites' do, in channel 2." in logged(site.out)
        assert warned == (site.name == "south")
