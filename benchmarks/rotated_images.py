"""Deal images to clients in groups, and turn each group's images by another quarter turn.

    python benchmarks/rotated_images.py DATA OUT [--clients 20] [--rotations 4] [--samples 6000]
    fedtail run --data OUT/images.npz --split-file OUT/split.csv --method direct+clustered

DATA is any set of square images that fedtail reads, such as digits or fashion-mnist. Client k is in
group k mod rotations, and its name gives the angle. Each client has test images of its own.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

from fedtail.config.schema import Data
from fedtail.data.read.sources import load
from fedtail.data.split.partition import spread_dirichlet

_TEST_SHARE = 1 / 3


def write_rotated(
    images: np.ndarray,
    labels: np.ndarray,
    folder: Path,
    clients: int,
    rotations: int,
    alpha: float,
    seed: int,
) -> dict[str, str]:
    """Write `images.npz` and `split.csv`, and return the options of a run on them."""
    rng = np.random.default_rng(seed)
    counts = spread_dirichlet(np.bincount(labels), clients, alpha, rng)
    owners = np.empty_like(labels)
    for label, by_client in enumerate(counts.T):
        owners[labels == label] = rng.permutation(np.repeat(np.arange(clients), by_client))
    turns = owners % rotations * (4 // rotations)
    rotated = np.stack([np.rot90(*pair) for pair in zip(images, turns, strict=True)])
    split = {
        "sample": np.arange(len(labels)),
        "client": [f"c{k:02} at {90 * turn}" for k, turn in zip(owners, turns, strict=True)],
        "side": np.where(rng.random(len(labels)) < _TEST_SHARE, "test", "train"),
    }
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / "images.npz", x=rotated, y=labels)
    pd.DataFrame(split).to_csv(folder / "split.csv", index=False)
    return {"data": str(folder / "images.npz"), "split_file": str(folder / "split.csv")}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data")
    parser.add_argument("out", type=Path)
    parser.add_argument("--clients", type=int, default=20)
    parser.add_argument("--rotations", type=int, choices=(1, 2, 4), default=4)
    parser.add_argument("--samples", type=int, help="take only so many images")
    parser.add_argument("--alpha", type=float, default=2.0, help="lower makes class mixes differ")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    dataset = load(Data(source=given.data))
    taken = np.random.default_rng(given.seed).permutation(len(dataset.labels))[: given.samples]
    images, labels = np.asarray(dataset.inputs)[taken], dataset.labels[taken]
    write_rotated(
        images, labels, given.out, given.clients, given.rotations, given.alpha, given.seed
    )


if __name__ == "__main__":
    main()
