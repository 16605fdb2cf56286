"""Compare adapters with a frozen backbone on a small set of images that are unlike photographs.

    python benchmarks/adapters.py validation|test|traffic

The images are scikit-learn's digits of 8×8 pixels, and the backbone is DINOv2-small. Each seed
draws a long tail of 60 down to 6 images a class, and deals it to three clients. `validation`
scores on the images on which the defaults were chosen, and `test` on others. Both add only what
their file in benchmarks/results lacks. `traffic` counts the bytes of a run of one round.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits

import fedtail

RESULTS = Path(__file__).parent / "results"
_BACKBONE = "facebook/dinov2-small"
_TEST_IMAGES, _VALIDATION_IMAGES = 50, 25
_TRAINING_IMAGES = np.geomspace(60, 6, 10).round().astype(int)
_SEEDS = (1, 2, 3)
_VALIDATION_SEED = 0

_FROZEN = {"model.resolution": 28}
_ADAPTERS = _FROZEN | {"adapters": True, "rounds": 8}
#: Each is a kind of model and a run's options. The method is `fedtail` unless they name another.
_CONTENDERS = [
    ("Frozen", _FROZEN | {"method": "direct"}),
    ("Frozen", _FROZEN),
    ("Adapters", _ADAPTERS),
]


def images_of(seed: int, side: str) -> tuple[tuple, tuple]:
    """Return a seed's training images and labels, and the `validation` or `test` ones."""
    digits = load_digits()
    images = (digits.images[..., None] * 255 / 16).round().astype(np.uint8)
    fixed, drawn = np.random.default_rng(0), np.random.default_rng(seed)
    rows = {"test": [], "validation": [], "training": []}
    for label, count in enumerate(_TRAINING_IMAGES):
        of_class = fixed.permutation(np.flatnonzero(digits.target == label))
        test, validation, pool = np.split(of_class, np.cumsum([_TEST_IMAGES, _VALIDATION_IMAGES]))
        rows["test"] += list(test)
        rows["validation"] += list(validation)
        rows["training"] += list(drawn.choice(pool, count, replace=False))
    return tuple((images[rows[name]], digits.target[rows[name]]) for name in ("training", side))


def summary_of(options: dict, training: tuple, scored: tuple, seed: int) -> dict:
    """Return the summary of a run that is scored after its last round only."""
    with tempfile.TemporaryDirectory() as folder:
        usual = {"model": _BACKBONE, "clients": 3, "workers": 1, "out": Path(folder, "run")}
        if options.get("method") != "direct":
            usual |= {"method": "fedtail", "eval_every": 1000, "scoring.window": 1}
        return fedtail.run(data=training, test_data=scored, seed=seed, **usual | options).summary


def add_scores(name: str, contenders: list, seeds: tuple[int, ...], side: str) -> None:
    """Run what a results file lacks, and add each run's scores to it."""
    path = RESULTS / f"adapters-{name}.csv"
    rows = pd.read_csv(path).to_dict("records") if path.exists() else []
    for seed in seeds:
        for title, options in contenders:
            run = {"model": title, "options": json.dumps(options, sort_keys=True), "seed": seed}
            if any(run.items() <= row.items() for row in rows):
                continue
            began = time.process_time()
            final = summary_of(options, *images_of(seed, side), seed)["final"]
            scores = {key: round(100 * final[key], 2) for key in ("balanced", "few")}
            rows.append(run | scores | {"cpu_seconds": round(time.process_time() - began, 1)})
            pd.DataFrame(rows).to_csv(path, index=False)
            print(rows[-1], flush=True)


def count_traffic() -> None:
    """Write the bytes that three clients exchange in one round, with its scoring."""
    (images, labels), (tested, tested_labels) = images_of(_VALIDATION_SEED, "validation")
    # A round's bytes do not depend on the number of samples.
    training, scored = (images[::6], labels[::6]), (tested[::25], tested_labels[::25])
    whole = _FROZEN | {"model.frozen": False}
    rows = []
    for title, options in (("Adapters", _ADAPTERS), ("Whole backbone", whole)):
        for secure in (False, True):
            one_round = options | {"method": "fedavg", "rounds": 1, "secure": secure}
            sent = summary_of(one_round, training, scored, _VALIDATION_SEED)["bytes"]
            rows.append({"model": title, "secure": secure, **sent})
    pd.DataFrame(rows).to_csv(RESULTS / "adapters-traffic.csv", index=False)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("study", choices=("validation", "test", "traffic"))
    study = parser.parse_args().study
    if study == "validation":
        add_scores("validation", _CONTENDERS, (_VALIDATION_SEED,), "validation")
    elif study == "test":
        add_scores("test", _CONTENDERS, _SEEDS, "test")
    else:
        count_traffic()


if __name__ == "__main__":
    main()
