"""Score the default method against pooled rivals, on several labels and on free text.

    python benchmarks/beyond_one_label DATA --ptb-xl FOLDER [--study NAME ...]

DATA has multi-label/mi-complications.csv, multi-label/goemotions.csv.gz and text/ohsumed.csv.gz.
Rows that the results file already has are skipped. See benchmarks/pooling.md.
"""

import argparse
from pathlib import Path

import pandas as pd
from studies import studies

RESULTS = Path(__file__).resolve().parent.parent / "results" / "beyond-one-label.csv"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--ptb-xl", type=Path, required=True)
    parser.add_argument("--study", action="append", help="only these")
    parser.add_argument("--results", type=Path, default=RESULTS)
    given = parser.parse_args()
    done = set()
    if given.results.exists():
        done = set(pd.read_csv(given.results)[["study", "seed"]].itertuples(index=False, name=None))
    for name, (study, seeds) in studies(given.data, given.ptb_xl).items():
        for seed in range(seeds):
            if (name, seed) in done or (given.study and name not in given.study):
                continue
            print(name, seed, flush=True)
            rows = [
                {"study": name, "seed": seed, "method": method, "measure": measure, "value": value}
                for method, scores in study(seed).items()
                for measure, value in scores.items()
            ]
            is_new = not given.results.exists()
            pd.DataFrame(rows).round(3).to_csv(given.results, mode="a", header=is_new, index=False)


if __name__ == "__main__":
    main()
