import numpy as np
import pytest
import torch
from PIL import Image
from support import patients, run, weights
from torch.utils.data import TensorDataset

import fedtail
from fedtail import FedtailError
from fedtail.config.schema import Data
from fedtail.data.dataset import TEST, TRAIN, VALIDATION
from fedtail.data.read import sources

RNG = np.random.default_rng(0)
IMAGES, LABELS = RNG.integers(0, 256, (30, 8, 8, 3), dtype=np.uint8), np.arange(30) % 3


def load(data):
    return sources.load(Data(source="<data>"), {"<data>": data})


def test_keras_and_medmnist_layouts():
    np.savez(
        "k.npz",
        x_train=IMAGES[:20, ..., 0],
        y_train=LABELS[:20],
        x_test=IMAGES[20:, ..., 0],
        y_test=LABELS[20:],
    )
    keras = sources.load(Data(source="k.npz"))
    assert (keras.inputs == IMAGES[..., :1]).all()
    assert keras.sides.tolist() == [TRAIN] * 20 + [TEST] * 10
    spans = {"train": slice(20), "val": slice(20, 22), "test": slice(22, 30)}
    arrays = {"images": IMAGES, "labels": LABELS[:, None]}
    np.savez(
        "m.npz", **{f"{s}_{n}": a[span] for s, span in spans.items() for n, a in arrays.items()}
    )
    medical = sources.load(Data(source="m.npz"))
    assert (medical.labels == LABELS).all()
    assert (medical.sides == VALIDATION).sum() == 2


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": IMAGES, "y": LABELS.astype(object)}, "Object arrays cannot be loaded"),
        ({"x": IMAGES, "y": np.full((30, 4), 2)}, "several labels a sample, so each must be 0, 1"),
        ({"x": IMAGES, "y": RNG.random(30)}, "continuous"),
        ({"x": IMAGES, "y": LABELS[1:]}, "30 samples but 29 labels"),
        ({"x": np.full((30, 2), np.inf), "y": LABELS}, "Sample 0 .* holds infinity"),
        ({"x": np.zeros((30, 8, 8, 8), np.uint8), "y": LABELS}, "volumes"),
        ({"x_train": IMAGES}, "has x_train but no y_train"),
        ({"a": IMAGES}, "holds a. It needs x_train"),
    ],
)
def test_bad_arrays(arrays, message):
    np.savez("set.npz", **arrays)
    with pytest.raises(FedtailError, match=message):
        sources.load(Data(source="set.npz"))


def test_every_form_of_images_is_the_same_data():
    first = torch.from_numpy(IMAGES).permute(0, 3, 1, 2)
    for data in (
        (first, torch.eye(3)[LABELS]),
        TensorDataset(first, torch.from_numpy(LABELS)),
        [(Image.fromarray(image), label) for image, label in zip(IMAGES, LABELS, strict=True)],
        (list(IMAGES), LABELS.tolist()),
    ):
        assert load(data).fingerprint == load((IMAGES, LABELS)).fingerprint


def test_signals_have_time_last():
    signals = RNG.normal(size=(30, 50, 2))
    found = load((signals, LABELS))
    assert (found.kind, found.inputs.shape) == ("signal", (30, 2, 50))


def test_clients_as_a_third_array_or_as_a_dict():
    rows, sites = RNG.normal(size=(30, 12)), np.repeat(["a", "b"], 15)
    by_site = {site: (rows[sites == site], LABELS[sites == site]) for site in "ab"}
    one, other = run(data=(rows, LABELS, sites)), run(data=by_site)
    assert list(one.summary["partition"]["counts"]) == ["a", "b"]
    torch.testing.assert_close(weights(one.path), weights(other.path), rtol=0, atol=0)
    assert fedtail.load(one.path).predict_proba(rows).shape == (30, 3)
    with pytest.raises(FedtailError, match="came from Python"):
        fedtail.run(one.path / "config.toml")
    with pytest.raises(FedtailError, match="the data is not the same"):
        run(data=(rows + 1, LABELS, sites), out=one.path)


def test_a_label_given_beside_its_frame_is_not_learned_from():
    table = patients()
    assert "diagnosis" not in [own.name for own in load((table, table["diagnosis"])).columns]


def test_images_on_another_scale_are_refused_by_the_model():
    model = fedtail.load(run(data=(IMAGES, LABELS), clients=2, rounds=1).path)
    assert (model.predict_proba(IMAGES.astype(float)) == model.predict_proba(IMAGES)).all()
    with pytest.raises(FedtailError, match="whole numbers from 0 to 255"):
        model.predict(IMAGES / 255)
