"""Measure the clustered methods on rotated images, and where clients differ only in class mix.

    python benchmarks/clusters.py FASHION_MNIST [--study NAME ...]

Fashion-MNIST is thinned and halved to 14×14 pixels. The study `search` chose the baselines'
defaults, on other seeds and without the test file's images. Runs that the results file already has
are skipped. See benchmarks/site-models.md.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from rotated_images import write_rotated
from sklearn.metrics import adjusted_rand_score

import fedtail
from fedtail.api.planning import one_run
from fedtail.config.layers import read_options
from fedtail.config.schema import Data
from fedtail.data.dataset import TEST, TRAIN, Dataset
from fedtail.data.read.sources import load
from fedtail.data.targets import shares_of
from fedtail.events import silent
from fedtail.runs.execute import execute

RESULTS = Path(__file__).resolve().parent / "results" / "clusters.csv"
DIRECT = "direct(features=500)+clustered"
METHODS = (DIRECT, "fedtail+clustered", "clustered", "ifca", "cfl", "fedper")
SEARCHED = (
    *(f"ifca(warmup={rounds})" for rounds in (0, 1, 5)),
    *(f"cfl(ratio={r}, agreement={a})" for r in (0.25, 0.33, 0.4) for a in (0.15, 0.25)),
)
#: Each study's seeds and methods.
STUDIES = {
    "search": ((100, 101), SEARCHED),
    "rotated": ((0, 1, 2), METHODS),
    "type 2": ((0, 1, 2), (*METHODS, "fedtail+clustered(by=shares)")),
    "type 3": ((0, 1, 2), (*METHODS, "fedtail+clustered(by=shares)")),
}
_CLIENTS, _ROTATIONS, _ROTATED_IMAGES, _TEST_IMAGES = 20, 4, 4500, 3000
#: The options of each partition, and the images that it starts from. About 3,000 are left.
_PARTITIONS = {
    "type 2": ({"imbalance": 20, "alpha": 0.5}, 8000),
    "type 3": ({"local_imbalance": 20}, 10_000),
}
_TRAINING = {"model": "mlp", "rounds": 40, "lr": 0.1, "momentum": 0.5, "eval_every": 40}


def drawn(dataset: Dataset, side: int, number: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return so many of a side's images at half their size, and their labels."""
    rows = np.random.default_rng(seed).choice(np.flatnonzero(dataset.sides == side), number, False)
    blocks = np.asarray(dataset.inputs)[rows].reshape(number, 14, 2, 14, 2, 1)
    return blocks.mean(axis=(2, 4)).astype(np.uint8), dataset.labels[rows]


def write_data(study: str, dataset: Dataset, seed: int, folder: Path) -> dict[str, Any]:
    """Write a study's images, and return the options of a run on them."""
    if study not in _PARTITIONS:
        images = drawn(dataset, TRAIN if study == "search" else TEST, _ROTATED_IMAGES, seed)
        return write_rotated(*images, folder, _CLIENTS, _ROTATIONS, alpha=2.0, seed=seed)
    options, number = _PARTITIONS[study]
    x_train, y_train = drawn(dataset, TRAIN, number, seed)
    x_test, y_test = drawn(dataset, TEST, _TEST_IMAGES, seed)
    np.savez(folder / "images.npz", x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
    return {"data": str(folder / "images.npz"), "clients": _CLIENTS, **options}


def tested_rows(data: Path, run: Path) -> pd.DataFrame:
    """Return the test images with their labels, and the client that holds each, if any."""
    split = pd.read_csv(run / "split.csv").query("side == 'test'")
    images = np.asarray(load(Data(source=str(data))).inputs)[split["sample"]]
    return split.assign(image=list(images))


def accuracy(run: Path, rows: pd.DataFrame, counts: dict, users: dict[str | None, list]) -> float:
    """Return the mean over clients of the accuracy with the risks moved to the client's class mix.

    `users` has the clients of each model, by the `client` that opens it. A client's test images are
    its own. If it has none, they are all, weighted by its class mix.
    """
    accuracies, have_no_owner = [], rows.client.isna().all()
    for opened_by, clients in users.items():
        model = fedtail.load(run, client=opened_by)
        scored = rows if have_no_owner else rows[rows.client.isin(clients)]
        likelihoods = model.predict_proba(np.stack(scored.image)) / [*model.class_mix.values()]
        for client in clients:
            is_right = (likelihoods * shares_of(counts[client])).argmax(axis=1) == scored.label
            if have_no_owner:
                recalls = is_right.groupby(scored.label).mean()
                accuracies.append(np.average(recalls, weights=counts[client]))
            else:
                accuracies.append(is_right[scored.client == client].mean())
    return 100 * float(np.mean(accuracies))


def measure(study: str, dataset: Dataset, seed: int, method: str) -> dict[str, float]:
    """Run a method, and return its figures."""
    with tempfile.TemporaryDirectory() as scratch:
        options = write_data(study, dataset, seed, Path(scratch))
        if method != DIRECT:
            options |= {**_TRAINING, "set": {"scoring.window": 1}}
        options |= {"method": method, "seed": seed, "device": "cpu", "out": f"{scratch}/run"}
        spec, run = one_run(read_options(None, options), "run", silent)
        began = time.process_time()
        summary = execute(spec, run, silent, workers=1)
        figures = {"cpu_seconds": time.process_time() - began}
        clusters = summary.get("clusters", [])
        if clusters:
            figures["clusters"] = len(clusters)
        if clusters and study not in _PARTITIONS:
            found = [(name.split()[-1], k) for k, names in enumerate(clusters) for name in names]
            figures["rand_index"] = adjusted_rand_score(*zip(*found, strict=True))
        if study == "search":
            return figures | {"own": 100 * summary["final"]["accuracy"]}
        rows = tested_rows(Path(options["data"]), run)
        counts = {name: row for name, row in summary["partition"]["counts"].items() if sum(row)}
        users = {names[0]: names for names in clusters or [[name] for name in counts]}
        figures["own"] = accuracy(
            run, rows, counts, {None: [*counts]} if len(users) == 1 else users
        )
        if clusters:
            figures["shared"] = accuracy(run, rows, counts, {None: [*counts]})
        return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--study", action="append", choices=STUDIES, help="only these")
    parser.add_argument("--results", type=Path, default=RESULTS)
    given = parser.parse_args()
    dataset = load(Data(source=given.data))
    rows = pd.read_csv(given.results).to_dict("records") if given.results.exists() else []
    done = {(row["study"], row["seed"], row["method"]) for row in rows}
    for study in given.study or STUDIES:
        seeds, methods = STUDIES[study]
        for seed in seeds:
            for method in (name for name in methods if (study, seed, name) not in done):
                figures = measure(study, dataset, seed, method)
                rows.append({"study": study, "seed": seed, "method": method, **figures})
                pd.DataFrame(rows).round(2).to_csv(given.results, index=False)
                print(rows[-1], flush=True)


if __name__ == "__main__":
    main()
