"""The studies behind docs/results.md. Each one resumes, and skips the runs that are done.

python benchmarks/accuracy --cifar10 DIR --fashion DIR --tables DIR --ptbxl DIR [STUDY ...]
"""

import argparse
from pathlib import Path

from records import RESULTS, record
from studies import studies

import fedtail


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="STUDY", help="all of them by default")
    parser.add_argument("--cifar10", default="cifar10", help="a local copy, in place of a download")
    parser.add_argument("--fashion", default="fashion-mnist", help="the same")
    parser.add_argument("--tables", default=".", help="holds covertype.csv and heart-disease.csv")
    parser.add_argument("--ptbxl", default="ptb-xl", help="the PTB-XL folder")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--work", type=Path, default=Path("runs/studies"))
    given = parser.parse_args()
    known = studies(given.cifar10, given.fashion, Path(given.tables), given.ptbxl)
    if unknown := set(given.names) - set(known):
        parser.error(f"no study {min(unknown)}; choose from {', '.join(known)}")
    for name in given.names or known:
        for options in known[name]:
            result = fedtail.compare(**options, workers=given.workers, out=given.work / name)
            record(result, RESULTS / f"{name}.csv")
        print(result)


if __name__ == "__main__":
    main()
