"""Writers for small files in the formats that fedtail reads."""

import io
import json
import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import wfdb
from PIL import Image
from support import write_csv


def pictures(count, seed=0, side=32):
    return np.random.default_rng(seed).integers(0, 256, (count, side, side, 3), dtype=np.uint8)


def png(pixels):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "PNG")
    return stream.getvalue()


def write_parquet(path, images, labels, names, image_column="img", label_column="label"):
    cells = [{"bytes": i if isinstance(i, bytes) else png(i), "path": "x.png"} for i in images]
    features = {label_column: {"names": names, "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({image_column: cells, label_column: labels}, metadata=metadata), path)


def write_cifar(home, classes, binary, protocol=2):
    """An unpacked official archive of 10 or 100 classes. Gives its folder, images and labels."""
    names = [f"class_{index}" for index in range(classes)]
    files = (
        [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
        if classes == 10
        else ["train", "test"]
    )
    each = 20 if classes == 10 else 100
    images, labels = pictures(each * len(files)), np.arange(each * len(files)) * 7 % classes
    folder = Path(home) / f"cifar-{classes}-{'binary' if binary else 'python'}"
    folder.mkdir(parents=True)
    for index, name in enumerate(files):
        own = slice(index * each, (index + 1) * each)
        planes = images[own].transpose(0, 3, 1, 2).reshape(each, -1)
        if binary:
            tags = [labels[own]] if classes == 10 else [labels[own] // 5, labels[own]]
            (folder / f"{name}.bin").write_bytes(
                np.column_stack([*tags, planes]).astype(np.uint8).tobytes()
            )
        else:
            batch = {
                b"data": planes,
                b"labels" if classes == 10 else b"fine_labels": labels[own].tolist(),
            }
            (folder / name).write_bytes(pickle.dumps(batch, protocol))
    if binary:
        listed = "batches.meta.txt" if classes == 10 else "fine_label_names.txt"
        (folder / listed).write_text("\n".join(names) + "\n\n")
    else:
        key = b"label_names" if classes == 10 else b"fine_label_names"
        meta = pickle.dumps({key: [name.encode() for name in names]}, protocol)
        (folder / ("batches.meta" if classes == 10 else "meta")).write_bytes(meta)
    return folder, images, labels


def write_ptbxl(folder, each=10):
    """Records that cycle through the five superclasses, then three with none, two, and no site."""
    folder = Path(folder)
    (folder / "records100").mkdir(parents=True)
    codes = {
        "NORM": "NORM",
        "IMI": "MI",
        "NDT": "STTC",
        "LAFB": "CD",
        "LVH": "HYP",
        "AMI": "MI",
        "SR": "",
    }
    write_csv(folder / "scp_statements.csv", ["", "diagnostic_class"], codes.items())
    found = [{code: 100.0, "SR": 0.0} for _ in range(each) for code in list(codes)[:5]]
    found += [{"SR": 0.0}, {"IMI": 50.0, "LVH": 0.0}, {"IMI": 0.0, "AMI": 15.0}]
    rng, body = np.random.default_rng(0), []
    signals = rng.integers(-900, 900, (len(found), 1000, 12))
    for index, own in enumerate(found):
        name = f"{2 * index + 1:05}_lr"
        wfdb.wrsamp(
            name,
            fs=100,
            units=["mV"] * 12,
            sig_name=[f"L{lead}" for lead in range(12)],
            d_signal=signals[index],
            fmt=["16"] * 12,
            adc_gain=[1000.0] * 12,
            baseline=[0] * 12,
            write_dir=str(folder / "records100"),
        )
        site = "" if index == len(found) - 1 else f"{index % 2}.0"
        body.append([2 * index + 1, site, repr(own), index // 5 % 10 + 1, f"records100/{name}"])
    write_csv(
        folder / "ptbxl_database.csv",
        ["ecg_id", "site", "scp_codes", "strat_fold", "filename_lr"],
        body,
    )
    return str(folder), signals


def write_images(folder, counts, seed=0, side=8):
    """Class folders of noise, in which the class with index c lights up row c."""
    rng = np.random.default_rng(seed)
    for name, count in counts.items():
        Path(folder, name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            pixels = rng.integers(0, 60, (side, side, 3), dtype=np.uint8)
            pixels[sorted(counts).index(name)] = 250
            Image.fromarray(pixels).save(Path(folder, name, f"{index}.png"))
    return str(folder)
