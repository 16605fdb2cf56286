"""Measure what the classes' names add to `direct`, on images and on text.

    python benchmarks/class_names.py --cifar100 PLACE --ohsumed ohsumed.csv.gz

A study runs only if its data is given. Runs that the results file already has are skipped.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedtail.api.given_options import read_options
from fedtail.api.planning import one_run
from fedtail.events import silent
from fedtail.runs.execute import execute

RESULTS = Path(__file__).resolve().parent / "results" / "class-names.csv"
#: Ohsumed is cut to the first words of some abstracts. The last of those are the test set.
_ABSTRACTS, _WORDS, _TEST_ABSTRACTS = 2000, 40, 1000
#: In one variant, this share of the classes, the rarest, lose all their training samples.
_UNSAMPLED = 0.1

Options = dict[str, Any]


def cifar100(place: str) -> Iterator[tuple[str, Options, np.ndarray]]:
    """Yield the study's name, the options of its runs, and the training labels."""
    from accuracy.studies import cifar100_lt

    options = {"model": "google/siglip-base-patch16-224", "clients": 20, "alpha": 0.5}
    data = cifar100_lt(place)
    yield "CIFAR-100-LT", options | data, data["data"][1]


def ohsumed(place: str) -> Iterator[tuple[str, Options, np.ndarray]]:
    """Yield the same for a small and a larger training set."""
    table = pd.read_csv(place).sample(_ABSTRACTS, random_state=0)
    table["text"] = table["text"].str.split().str[:_WORDS].str.join(" ")
    options = {
        "label": "label",
        "text": "text",
        "clients": 5,
        "test_data": table[-_TEST_ABSTRACTS:],
    }
    for size in (200, _ABSTRACTS - _TEST_ABSTRACTS):
        yield (
            f"Ohsumed, {size:,} abstracts",
            options | {"data": table[:size]},
            table["label"][:size].to_numpy(),
        )


def variants(options: Options, labels: np.ndarray) -> dict[str, Options]:
    """Return the options of each way to use the names."""
    rarest_first = pd.Series(labels).value_counts().sort_index().sort_values(kind="stable").index
    numbers = np.random.default_rng(0).permutation(len(rarest_first))
    codes = {name: f"K{number}" for name, number in zip(rarest_first, numbers, strict=True)}

    unsampled = rarest_first[: round(_UNSAMPLED * len(rarest_first))]
    is_kept, data = ~np.isin(labels, unsampled), options["data"]
    if isinstance(data, tuple):
        fewer, article = tuple(part[is_kept] for part in data), "a "
    else:
        fewer, article = data[is_kept], ""
    described = {name: article + name.replace("_", " ") for name in unsampled}
    return {
        "samples alone": options | {"method": "direct(only=samples)"},
        "names alone": options | {"method": "direct(only=names)"},
        "both": options,
        "meaningless names": options | {"class_names": codes},
        "unsampled classes": options | {"data": fewer, "class_names": described},
    }


def measure(variant: str, options: Options) -> dict[str, float]:
    """Run `direct`, and return its scores in per cent."""
    with tempfile.TemporaryDirectory() as scratch:
        given = read_options(None, {"method": "direct", **options, "out": scratch})
        final = execute(*one_run(given, "run", silent), silent, workers=1)["final"]
    scores = {name: 100 * final[name] for name in ("many", "medium", "few", "balanced")}
    if variant == "unsampled classes":
        recalls = [final["per_class"][name]["recall"] for name in options["class_names"]]
        scores["unsampled"] = 100 * np.nanmean(np.array(recalls, float))
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar100")
    parser.add_argument("--ohsumed")
    parser.add_argument("--results", type=Path, default=RESULTS)
    given = parser.parse_args()
    rows = pd.read_csv(given.results).to_dict("records") if given.results.exists() else []
    done = {(row["study"], row["variant"]) for row in rows}
    studies = [*(cifar100(given.cifar100) if given.cifar100 else ())]
    studies += ohsumed(given.ohsumed) if given.ohsumed else ()
    for study, options, labels in studies:
        for variant, varied in variants(options, labels).items():
            if (study, variant) not in done:
                rows.append({"study": study, "variant": variant, **measure(variant, varied)})
                pd.DataFrame(rows).round(2).to_csv(given.results, index=False)
                print(rows[-1], flush=True)


if __name__ == "__main__":
    main()
