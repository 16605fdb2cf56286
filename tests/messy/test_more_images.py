"""Images and arrays as they are published: by id, as DICOM, and in other splits and shapes."""

import io
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from formats import pictures, png, write_parquet
from messy_tables import labels, read, said
from PIL import Image
from support import run

from fedtail import FedtailError


def write_by_id(*folders):
    images = pictures(6, side=8)
    for index, image in enumerate(images):
        folder = Path(folders[index % len(folders)])
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"ISIC_{index}.png").write_bytes(png(image))
    table = {"image_id": [f"ISIC_{index}" for index in range(6)], "age": 50, "y": [0, 1] * 3}
    pd.DataFrame(table).to_csv("set/meta.csv", index=False)
    return images


@pytest.mark.parametrize("folders", [["set"], ["set/part 1", "set/more/part 2"]])
@pytest.mark.parametrize("source", ["set", "set/meta.csv"])
def test_ids_without_an_ending_name_the_images_beside_and_below(folders, source):
    images = write_by_id(*folders)
    np.testing.assert_array_equal(read(source).inputs, images)


def test_an_id_that_fits_two_images_is_refused():
    write_by_id("set")
    Path("set/masks").mkdir()
    Path("set/masks/ISIC_0.png").write_bytes(png(pictures(1, seed=1, side=8)[0]))
    with pytest.raises(FedtailError, match="'ISIC_0' could be the image"):
        read("set/meta.csv")


def test_an_image_of_12_bits_among_those_of_16_is_named():
    for name, brightest in (("a/one", 65535), ("a/two", 9000), ("b/dark", 4095)):
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        ramp = np.linspace(0, brightest, 64).reshape(8, 8).astype(np.uint16)
        Image.fromarray(ramp).save(f"set/{name}.png")
    (notice,) = read("set", label=None).notices
    assert "1 of 3 images come out very dark or clipped" in notice.text
    assert "dark.png" in notice.in_full
    assert "dark.png" not in notice.text


def write_dicom(path, row, interpretation="MONOCHROME2", **tags):
    pydicom = pytest.importorskip("pydicom")
    file = pydicom.Dataset()
    file.set_pixel_data(np.array([row] * 4, np.uint16), interpretation, 12)
    file.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    file.update(tags)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    file.save_as(path, enforce_file_format=True)


def test_dicom_is_rescaled_windowed_and_inverted():
    # The stored values stand for -1000, -60, 40 and 1000. The window runs from -160 to 239.
    scan = {"RescaleSlope": 2, "RescaleIntercept": -1000, "WindowCenter": 40, "WindowWidth": 400}
    write_dicom("set/a/one.dcm", [0, 470, 520, 1000], **scan)
    write_dicom("set/b/IM0001", [0, 470, 520, 1000], "MONOCHROME1", **scan)
    write_dicom("set/c/1.2.840.7", [100, 200, 300, 600])
    assert read("set", label=None).inputs[:, 0, :, 0].tolist() == [
        [0, 64, 128, 255],
        [255, 191, 127, 0],
        [0, 51, 102, 255],
    ]
    Path("set/a/one.dcm").write_bytes(Path("set/a/one.dcm").read_bytes()[:-9])
    with pytest.raises(FedtailError, match=r"DICOM file .*one\.dcm"):
        read("set", label=None)


@pytest.mark.parametrize("layout", ["set/{}-00000-of-00001.parquet", "set/{}/0000.parquet"])
def test_dev_is_held_out_and_unknown_splits_are_left_out(layout):
    for seed, split in enumerate(["partial-train", "dev", "test", "extra", "test_blurred"]):
        write_parquet(layout.format(split), pictures(2, seed, 8), [0, 1], ["a", "b"])
    dataset = read("set", label=None)
    assert dataset.sides.tolist() == [0, 0, 1, 1, 2, 2]
    assert "Left out the splits extra, test_blurred" in said(dataset)
    assert "partial-train holds only the start" in said(dataset)


def test_the_same_holds_for_tables():
    Path("set").mkdir()
    for split in ("train", "eval", "extra"):
        table = pd.DataFrame({"x": [1.5, 2.5], "y": [split, "other"]})
        table.to_parquet(f"set/{split}-00000-of-00001.parquet")
    dataset = read("set")
    assert list(zip(labels(dataset), dataset.sides, strict=True))[::2] == [
        ("eval", 1),
        ("train", 0),
    ]


def test_windows_of_channel_1_time_are_signals():
    windows = np.random.default_rng(0).normal(size=(8, 6, 1, 16)).astype(np.float32)
    dataset = read((windows, [0, 1] * 4), label=None)
    assert dataset.kind == "signal"
    np.testing.assert_array_equal(dataset.inputs, windows[:, :, 0])


def test_images_that_are_too_small_for_the_model_are_refused():
    with pytest.raises(FedtailError, match="1×1 are too small for the model cnn"):
        run(data=(pictures(40, side=1), [0, 1] * 20), clients=2)


def test_an_npz_whose_header_claims_too_much_is_refused():
    header = io.BytesIO()
    claim = {"descr": "<f8", "fortran_order": False, "shape": (1 << 40, 4)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile("set.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
        archive.writestr("y.npy", header.getvalue())
    with pytest.raises(FedtailError, match=r"set\.npz"):
        read("set.npz", label=None)
