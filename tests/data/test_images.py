import gzip
import os
import pickle
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from formats import pictures, write_cifar, write_parquet
from support import write_idx

from fedtail import FedtailError
from fedtail.config.schema import Data
from fedtail.data.cache import cache_folder
from fedtail.data.dataset import TEST, TRAIN
from fedtail.data.read import sources
from fedtail.data.read.benchmark_sets import idx


def load(source, **options):
    return sources.load(Data(source=str(source), **options))


def test_digits_has_a_balanced_training_set():
    digits = load("digits")
    assert np.bincount(digits.labels[digits.sides == TRAIN]).tolist() == [120] * 10
    assert (digits.sides == TEST).sum() == 597


def test_parquet_shards_in_a_subfolder():
    images, names = pictures(6), ["cat", "dog", "eel"]
    for file, own in (
        ("train-00000-of-00002", [0, 1]),
        ("train-00001-of-00002", [2, 3]),
        ("test", [4, 5]),
    ):
        write_parquet(f"set/plain/{file}.parquet", images[own], [i % 3 for i in own], names)
    dataset = load("set")
    assert (dataset.inputs == images).all()
    assert dataset.labels.tolist() == [0, 1, 2, 0, 1, 2]
    assert dataset.sides.tolist() == [TRAIN] * 4 + [TEST] * 2
    assert list(dataset.classes) == names
    Path("set/plain/train-00001-of-00002.parquet").unlink()
    with pytest.raises(FedtailError, match="1 of the 2 train files"):
        load("set")


@pytest.mark.parametrize(
    ("second", "labels", "message"),
    [
        (b"not a picture", [0, 1], r"train.parquet, row 2 is damaged"),
        (pictures(1)[0], [0, -1], "Labels run from -1 to 0"),
    ],
    ids=["damaged", "unlabelled"],
)
def test_bad_parquet_rows_are_named(second, labels, message):
    write_parquet("set/train.parquet", [pictures(1)[0], second], labels, ["a", "b"])
    with pytest.raises(FedtailError, match=message):
        load("set")


def test_idx_plain_and_gzipped_agree():
    plain = load(write_idx("plain", train=4, test=2))
    assert plain.inputs.shape == (18, 8, 8, 1)
    assert (plain.inputs[np.arange(18), plain.labels] == 250).all()
    Path("packed").mkdir()
    for path in Path("plain").iterdir():
        Path("packed", f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert load("packed").fingerprint == plain.fingerprint


def test_a_cut_idx_file_is_named():
    path = Path(write_idx("set", train=4, test=2), "train-images-idx3-ubyte")
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(FedtailError, match="train-images-idx3-ubyte is damaged"):
        load("set")


@pytest.mark.parametrize("classes", [10, 100])
@pytest.mark.parametrize(("binary", "protocol"), [(True, 2), (False, 2), (False, 5)])
def test_official_cifar_packed_or_not(classes, binary, protocol):
    folder, images, labels = write_cifar("unpacked", classes, binary, protocol)
    Path("packed").mkdir()
    with tarfile.open(archive := f"packed/{folder.name}.tar.gz", "w:gz", compresslevel=1) as tar:
        tar.add(folder, folder.name)
    for source in (folder, "unpacked", archive, "packed"):
        dataset = load(source)
        assert (dataset.inputs == images).all()
        assert (dataset.labels == labels).all()
        assert dataset.classes[-1] == f"class_{classes - 1}"
        assert (dataset.sides == TEST).sum() == (20 if classes == 10 else 100)


def test_cifar_as_python_2_pickled_it():
    # The official files hold Python 2 strings, which Python 3's pickler cannot write.
    def text(value):
        return b"T" + len(value).to_bytes(4, "little") + value

    folder, images, _ = write_cifar(".", 10, binary=False)
    planes = images[:2].transpose(0, 3, 1, 2).tobytes()
    dtype = b"cnumpy\ndtype\n" + text(b"u1") + b"K\0K\1\x87R(K\3" + text(b"|") + b"NNNK\0K\0K\0tb"
    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85" + text(b"b") + b"\x87R"
    )
    array += b"(K\1K\2M\0\x0c\x86" + dtype + b"\x89" + text(planes) + b"tb"
    batch = b"\x80\2}(" + text(b"data") + array + text(b"labels") + b"](K\3K\4eu."
    (folder / "test_batch").write_bytes(batch)
    dataset = load(folder)
    assert (dataset.inputs[-2:] == images[:2]).all()
    assert dataset.labels[-2:].tolist() == [3, 4]


def test_a_cifar_pickle_cannot_run_code():
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("evidence",)

    folder, *_ = write_cifar(".", 10, binary=False)
    (folder / "data_batch_3").write_bytes(pickle.dumps({b"data": MakesAFolder()}))
    with pytest.raises(FedtailError, match=r"data_batch_3.*asks to run \w+.mkdir"):
        load(folder)
    assert not Path("evidence").exists()
    (folder / "data_batch_3").unlink()
    with pytest.raises(FedtailError, match="lacks data_batch_3"):
        load(folder)


def test_the_cache_goes_by_content_and_heals(monkeypatch, tmp_path):
    monkeypatch.setenv("FEDTAIL_CACHE", str(tmp_path / "cache"))
    decoded, decode = [], idx._array
    monkeypatch.setattr(idx, "_array", lambda *given: decoded.append(1) or decode(*given))
    first = load(write_idx("a", train=4, test=2)).fingerprint
    assert load(shutil.copytree("a", "b")).fingerprint == first
    assert len(decoded) == 4
    (entry,) = cache_folder().iterdir()
    entry.write_bytes(entry.read_bytes()[:100])
    assert load("a").fingerprint == first
    assert load(write_idx("a", train=5, test=2)).fingerprint != first


def test_sources_that_do_not_exist_or_are_not_data():
    with pytest.raises(FedtailError, match="Did you mean 'fashion-mnist'"):
        load("fashion_mnist")
    with pytest.raises(FedtailError, match="Cannot tell what"):
        load(".")
    with pytest.raises(FedtailError, match="no columns for --client-column"):
        load("digits", client_column="site")
