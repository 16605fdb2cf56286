"""Measure how far `direct`'s scores move when frozen features are computed in bfloat16.

    python benchmarks/feature_precision.py CIFAR100 TEXTS

CIFAR-100's test images pass through DINOv2-small. TEXTS is a CSV file with the columns `text` and
`label`, and the first words of each text pass through MiniLM. Each seed holds out another half of
the samples. The rows go to benchmarks/results/feature-precision.csv.

Use a processor with bfloat16. Any other emulates it, which is several times slower.
"""

import argparse
import tempfile
from pathlib import Path

import pandas as pd

import fedtail
from fedtail.config.schema import Data
from fedtail.data.dataset import TEST
from fedtail.data.read import sources

_RESULTS = Path(__file__).parent / "results/feature-precision.csv"
_SEEDS = range(5)
_WORDS = 30


def studies(cifar100: str, texts: Path) -> dict[str, dict]:
    """Return the options of each study's runs."""
    images = sources.load(Data(source=cifar100))
    is_test = images.sides == TEST
    table = pd.read_csv(texts)
    table["text"] = table.text.str.split().str[:_WORDS].str.join(" ")
    return {
        "CIFAR-100, DINOv2-small at 70 pixels": {
            "data": (images.inputs[is_test], images.labels[is_test]),
            "model": "facebook/dinov2-small",
            "model.resolution": 70,
        },
        "Ohsumed, MiniLM": {
            "data": table[["text", "label"]],
            "label": "label",
            "text": "text",
            "data.word_buckets": 0,
        },
    }


def tested(options: dict, precision: str, seed: int) -> tuple[dict, pd.DataFrame]:
    """Return a run's final scores, and its predictions for the test samples."""
    usual = {"clients": 3, "workers": 1, "data.test_share": 0.5, "seed": seed}
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "run")
        result = fedtail.run(
            **options, **usual, out=out, **{"running.feature_precision": precision}
        )
        return result.summary["final"], pd.read_csv(out / "predictions.csv")


def compared(options: dict, seed: int) -> dict:
    """Return the scores in both precisions, and how far the test samples' answers differ."""
    exact, exact_answers = tested(options, "float32", seed)
    rounded, rounded_answers = tested(options, "bfloat16", seed)
    gaps = (exact_answers.filter(regex="^p_") - rounded_answers.filter(regex="^p_")).abs()
    return {
        "float32": 100 * exact["balanced"],
        "bfloat16": 100 * rounded["balanced"],
        "changed_decisions": 100 * (exact_answers.prediction != rounded_answers.prediction).mean(),
        "mean_gap": gaps.max(axis=1).mean(),
        "largest_gap": gaps.max(axis=None),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cifar100")
    parser.add_argument("texts", type=Path)
    given = parser.parse_args()
    rows = []
    for study, options in studies(given.cifar100, given.texts).items():
        for seed in _SEEDS:
            rows.append({"study": study, "seed": seed, **compared(options, seed)})
            print(rows[-1], flush=True)
            pd.DataFrame(rows).round(4).to_csv(_RESULTS, index=False)


if __name__ == "__main__":
    main()
