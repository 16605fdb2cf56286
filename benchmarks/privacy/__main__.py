"""How the private fit was chosen, and what it reaches. See benchmarks/privacy.md.

python benchmarks/privacy tuning --tables FOLDER --images FASHION_FOLDER
python benchmarks/privacy epsilon --tables FOLDER --images CIFAR_10
"""

import argparse
from pathlib import Path

import pandas as pd
from by_epsilon import by_epsilon
from estimators import tuning

RESULTS = Path(__file__).resolve().parent.parent / "results"
STUDIES = {"tuning": tuning, "epsilon": by_epsilon}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--tables", type=Path, required=True, help="the pooling study's tables")
    parser.add_argument("--images", required=True, help="Fashion-MNIST to tune, or else CIFAR-10")
    given = parser.parse_args()
    rows = STUDIES[given.study](given.tables, given.images)
    pd.DataFrame(rows).round(4).to_csv(RESULTS / f"privacy-{given.study}.csv", index=False)


if __name__ == "__main__":
    main()
