"""Measure how far `direct`'s scores move when frozen features are computed in bfloat16.

    python benchmarks/feature_precision.py TEXTS

The images are scikit-learn's digits under DINOv2-small. TEXTS is a CSV file with the columns `text`
and `label`, of which the first words of some rows pass through MiniLM. Each seed holds out another
half of the samples. The rows go to benchmarks/results/feature-precision.csv.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_digits
from torch.utils._python_dispatch import TorchDispatchMode

import fedtail
from fedtail.models.feature_precision import has_bfloat16

_RESULTS = Path(__file__).parent / "results/feature-precision.csv"
_SEEDS = range(3)
_TEXTS, _WORDS = 1000, 12
_PRODUCTS = ("addmm", "mm", "bmm", "linear", "convolution")


class ProductsThroughFloat32(TorchDispatchMode):
    """Multiplies bfloat16 numbers as the instructions do: summed in float32, and rounded once.

    That is several times faster than PyTorch's own emulation, on a processor without them.
    """

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        is_product = operation.overloadpacket.__name__ in _PRODUCTS
        if not is_product or arguments[0].dtype != torch.bfloat16:
            return operation(*arguments, **keywords or {})
        widened = [each.float() if torch.is_tensor(each) else each for each in arguments]
        return operation(*widened, **keywords or {}).bfloat16()


def studies(texts: Path) -> dict[str, dict]:
    """Return the options of each study's runs."""
    digits = load_digits()
    images = (digits.images[:1000, ..., None] * 255 / 16).round().astype(np.uint8)
    table = pd.read_csv(texts).sample(_TEXTS, random_state=0)
    table["text"] = table.text.str.split().str[:_WORDS].str.join(" ")
    return {
        "Digits, DINOv2-small at 28 pixels": {
            "data": (images, digits.target[:1000]),
            "model": "facebook/dinov2-small",
            "model.resolution": 28,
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
    if seed != _SEEDS[0] or has_bfloat16(torch.device("cpu")):
        rounded, rounded_answers = tested(options, "bfloat16", seed)
    else:  # Only the first seed computes features. The others find them in the cache.
        with ProductsThroughFloat32():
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
    parser.add_argument("texts", type=Path)
    rows = []
    for study, options in studies(parser.parse_args().texts).items():
        for seed in _SEEDS:
            rows.append({"study": study, "seed": seed, **compared(options, seed)})
            print(rows[-1], flush=True)
            pd.DataFrame(rows).round(4).to_csv(_RESULTS, index=False)


if __name__ == "__main__":
    main()
