"""The runs in `release-3-runs`, and how release 3 wrote them. Never rewrite them once it is out.

They have what that release added to the stored formats: models and site files of format 2, plans,
ledgers beside the data, and the journal of an unfinished fit. As a script it takes a folder to
write to, and needs `tests` on PYTHONPATH.
"""

import json
import os
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import made_up
import numpy as np
import tomli_w
from image_text_model import write_clip
from release_2 import SCHEMA, private_sites
from sites import approve, deploy, serve

import fedtail
from fedtail.sums import journal
from fedtail.sums.federation import Federation

_TABLE = {"label": "y", "client_column": "site"}
_CLIP = {"model": "clip", "clients": 2}
TREES = _TABLE | {"method": "direct(features=8)", "subgroup": "kind"}
#: Each stored model's folder, and its options for loading.
MODELS = {
    "trees": {},
    "trees at one site": {"client": "south"},
    "adapted": {},
    "sites": {},
    "network": {},
    "clusters": {"client": "south"},
    "images": {},
    "layers": {},
    "named": {"network": "clip"},
    "adapters": {"network": "clip"},
}


def larger_images():
    """Enough 24×24 colour images for two layers of filters. Each class has its own stripes."""
    labels = np.array([0, 0, 0, 1, 1, 2])[np.arange(1260) % 6]
    pixels = (np.arange(1260 * 24 * 24 * 3) ** 2 % 10_007 % 150).reshape(1260, 24, 24, 3)
    stripes = np.arange(24) // (labels[:, None] + 1) % 2
    return (pixels + 40 * stripes[:, :, None, None]).astype(np.uint8), labels


def finished_runs():
    """Return each finished run's data and options, by its folder."""
    table, images = made_up.table(), made_up.images()
    network = {"rounds": 2, "set": {"model.widths": [4]}}
    descriptions = {0: "a cat", 1: "a dog", 2: "a fox", 3: "a barn owl"}
    return {
        "trees": (table, TREES),
        "sites": (table, _TABLE | {"method": "logistic", "folds": "sites"}),
        "network": (table, _TABLE | network | {"method": "fedtail"}),
        "clusters": (table, _TABLE | network | {"method": "ifca"}),
        "images": (images, {"method": "direct(features=36)", "clients": 2}),
        "layers": (larger_images(), {"method": "direct(features=72)", "clients": 2}),
        "named": (images, _CLIP | {"class_names": descriptions}),
        "adapters": (images, _CLIP | {"adapters": True, "rounds": 2}),
    }


def outputs(name):
    """Return the risks and the predictions of a stored model for its first samples."""
    folder = name.split()[0]
    data, _ = finished_runs()["trees" if folder == "adapted" else folder]
    inputs = (data[0] if isinstance(data, tuple) else data)[:11]
    model = fedtail.load(folder, **MODELS[name])
    return np.float64(model.predict_proba(inputs)).round(7).tolist(), model.predict(inputs).tolist()


def write_interrupted():
    """Stop the fit of `trees` at its sixth exchange, with the earlier ones in its journal."""
    real_sum = Federation.sum

    def stopping(federation, *statistics, **options):
        if federation.journal.folder is not None and federation.journal.exchanges >= 5:
            raise KeyboardInterrupt
        return real_sum(federation, *statistics, **options)

    with (
        mock.patch.object(journal, "_LEAST_SECONDS", -np.inf),
        mock.patch.object(Federation, "sum", stopping),
        suppress(KeyboardInterrupt),
    ):
        fedtail.run(data=made_up.table(), **TREES, device="cpu", out="interrupted")


def write_deployed():
    Path("schema.toml").write_text(tomli_w.dumps(SCHEMA))
    sites = [word for site in made_up.SITES for word in ("--site", site)]
    private = ["--epsilon", "1", "--schema", "schema.toml", "--no-secure"]
    deploy("init", "--out", "d", "--label", "y", *private, *sites)
    link = private_sites()
    approve()
    serve(link, "deployed", sites=made_up.SITES, timeout=60)


def write_all():
    write_clip(Path("clip"))
    for name, (data, options) in finished_runs().items():
        fedtail.run(data=data, **options, device="cpu", out=name)
    fedtail.load("trees").adapt(made_up.table().assign(x=lambda rows: rows.x + 0.4), out="adapted")
    Path("outputs.json").write_text(json.dumps({name: outputs(name) for name in MODELS}) + "\n")
    write_interrupted()
    write_deployed()

    for pattern in ("*.html", "model_card.md", "*.lock", "d/sites/*.csv", "*.log", "__pycache__"):
        for path in list(Path().rglob(pattern)):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    for path in (*Path().rglob("approvals.csv"), *Path().rglob("requests.csv")):
        path.write_bytes(re.sub(rb"[\w.-]+@[\w.-]+", b"owner@study", path.read_bytes()))


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    write_all()
