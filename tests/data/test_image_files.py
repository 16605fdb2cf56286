import shutil
from pathlib import Path

import numpy as np
import pytest
from formats import write_images
from PIL import Image
from support import assert_same_run, run, write_csv

from fedtail import FedtailError
from fedtail.config.schema import Data
from fedtail.data.dataset import NOBODY, TEST, TRAIN
from fedtail.data.read import sources
from fedtail.events import texts

RAMP = np.arange(96, dtype=np.uint8).reshape(8, 12) * 2


def load(source="set", **options):
    return sources.load(Data(source=str(source), **options))


def save(path, image, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)


def test_classes_clients_and_sides_come_from_folders():
    write_images("set/train/a", {"cat": 2, "train": 1})
    write_images("set/train/b", {"Cat": 1})
    write_images("set/test", {"train": 1})
    for litter in ("set/.DS_Store", "set/train/a/cat/Thumbs.db", "set/__MACOSX/cat/._0.png"):
        Path(litter).parent.mkdir(parents=True, exist_ok=True)
        Path(litter).write_text("junk")
    for source in ("set", shutil.make_archive("packed", "zip", ".", "set")):
        found = load(source)
        assert (list(found.classes), list(found.sites)) == (["cat", "train"], ["a", "b"])
        assert found.labels.tolist() == [1, 0, 0, 1, 0]
        assert found.owners.tolist() == [NOBODY, 0, 0, 0, 1]
        assert found.sides.tolist() == [TEST, *[TRAIN] * 4]
        assert texts(found.notices) == []


def test_every_mode_gives_the_same_pixels():
    turned = Image.Exif()
    turned[0x0112] = 6
    save("set/a/0-grey.png", RAMP)
    save("set/a/1-colour.bmp", np.dstack([RAMP] * 3))
    save("set/a/2-alpha.png", np.dstack([RAMP] * 3 + [np.full_like(RAMP, 255)]))
    save("set/a/3-deep.png", RAMP.astype(np.uint16) * 257)
    save("set/a/4-palette.gif", RAMP)
    save("set/a/5-turned.png", np.rot90(RAMP), exif=turned)
    save("set/a/6-turned.tif", np.rot90(RAMP), exif=turned)
    save("set/b/clear.png", np.zeros((8, 12, 4), np.uint8))
    found = load()
    assert found.inputs.shape == (8, 8, 12, 3)
    assert (found.inputs[:-1] == RAMP[..., None]).all()
    assert (found.inputs[-1] == 255).all()


def test_twelve_bits_in_sixteen_keep_their_contrast():
    save("set/a/x.png", np.full((8, 8), 4095, np.uint16))
    save("set/b/x.png", np.full((8, 8), 819, np.uint16))
    assert load().inputs[:, 0, 0, 0].tolist() == [255, 51]


def test_mixed_sizes_are_scaled_to_the_median():
    for name, size in (("a/0", (10, 40)), ("a/1", (20, 20)), ("b/0", (300, 200))):
        save(f"set/{name}.jpg", np.full(size, 100, np.uint8))
    assert load().inputs.shape == (3, 20, 20, 1)
    assert texts(load().notices)[0] == "Scaled 2 of 3 images to 20×20."
    assert load(image_size=16).inputs.shape == (3, 16, 16, 1)


def test_a_table_of_paths_with_clients_and_groups():
    write_images("set/scans", {"x": 3})
    body = [
        ["scans/x/0.png", "a", "s", 1],
        ["scans\\x\\1.png", "b", "t", 1],
        ["scans/x/2.png", "b", "t", 2],
    ]
    table = write_csv("set/list.csv", ["file", "y", "site", "patient"], body)
    options = {"label": "y", "client_column": "site", "group_column": "patient"}
    found = load(table, **options)
    assert (found.kind, found.labels.tolist(), found.owners.tolist()) == (
        "image",
        [0, 1, 1],
        [0, 1, 1],
    )
    assert found.groups[0] == found.groups[1] != found.groups[2]
    save("set/scans/x/2.png", np.full((8, 8, 3), 9, np.uint8))
    assert (load(table, **options).inputs[2] == 9).all()
    Path("set/scans/x/2.png").unlink()
    with pytest.raises(FedtailError, match=r"row 4: there is no image 'scans/x/2.png'"):
        load(table, **options)


def test_a_missing_image_suggests_leaving_its_column_out_only_before_there_is_a_model():
    write_images("set/scans", {"x": 3})
    body = [[f"scans/x/{number}.png", label] for number, label in enumerate("abb")]
    table = write_csv("set/list.csv", ["scan file", "y"], body)
    form = load(table, label="y").form
    Path("set/scans/x/2.png").unlink()
    with pytest.raises(FedtailError, match=r"add --ignore 'scan file'$"):
        load(table, label="y")
    with pytest.raises(FedtailError, match=r"there is no image 'scans/x/2.png' in \S*set\.$"):
        sources.load(Data(source=str(table), label="y"), form=form)


def test_refusals_name_the_file(monkeypatch):
    write_images("set", {"a": 2, "b": 2})
    whole = Path("set/b/1.png").read_bytes()
    for content in (b"", b"<html>", whole[:-40]):
        Path("set/b/1.png").write_bytes(content)
        with pytest.raises(FedtailError, match=r"b/1.png is damaged"):
            load()
    Path("set/b/1.png").rename("set/loose.png")
    with pytest.raises(FedtailError, match=r"loose.png is in no class folder"):
        load()
    Path("set/loose.png").unlink()
    monkeypatch.setattr("fedtail.data.limits.PIXELS", 63)
    with pytest.raises(FedtailError, match=r"0.png has 64 pixels, and fedtail takes at most 63"):
        load()


def test_class_folders_with_subfolders_are_not_taken_for_clients():
    write_images("set/cat", {"patient 1": 1, "patient 2": 1})
    write_images("set/dog", {"patient 3": 1})
    with pytest.raises(FedtailError, match="may be classes and not clients"):
        load()
    assert list(load(layout="class").classes) == ["cat", "dog"]


@pytest.mark.slow
def test_a_set_that_streams_from_disk_trains_the_same_model(monkeypatch, tmp_path):
    for site in "ab":
        write_images(f"set/{site}", {"x": 12, "y": 6}, seed=ord(site))
    write_images("more", {"y": 2, "x": 3})
    options = {"data": "set", "test_data": "more", "rounds": 2, "method": "fedtail"}
    whole = run(**options)
    assert list(whole.summary["partition"]["counts"].items()) == [("a", [12, 6]), ("b", [12, 6])]
    monkeypatch.setenv("FEDTAIL_CACHE", str(tmp_path / "cache"))
    for module in ("cache", "read.sources"):
        monkeypatch.setattr(f"fedtail.data.{module}.IN_MEMORY_BYTES", 100)
    assert isinstance(load(test_source="more").inputs, np.memmap)
    assert_same_run(whole.path, run(**options, workers=2).path)
