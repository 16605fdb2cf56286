"""Score `direct` against pooling the rows, on the study's 16 tables.

    python benchmarks/pooling TABLES [--method NAME ...] [--table NAME ...]

Rows that the results file already has are skipped.
"""

import argparse
import time
from pathlib import Path

import pandas as pd
from contenders import CONTENDERS, Answers
from sklearn.metrics import recall_score, roc_auc_score
from table_folds import LABEL, Fold, all_folds

_KEY = ["table", "fold", "method"]


def score(fold: Fold, answers: Answers) -> dict[str, float]:
    """Return balanced accuracy in %, and the risks' macro AUROC in % and Brier score."""
    labels, risks = fold.test[LABEL].to_numpy(), answers.risks
    present = sorted(set(labels))
    balanced = recall_score(labels, answers.predicted, labels=present, average="macro")
    areas = [roc_auc_score(labels == name, risks[name]) for name in present]
    truth = labels[:, None] == risks.columns.to_numpy()
    return {
        "balanced": round(100 * balanced, 2),
        "auroc": round(100 * sum(areas) / len(areas), 2),
        "brier": round(((risks.to_numpy() - truth) ** 2).sum(axis=1).mean(), 5),
    }


def record(path: Path, fold: Fold, method: str) -> None:
    """Score one method on one fold, and add its row to the results."""
    start = time.process_time()
    answers = CONTENDERS[method](fold)
    seconds = round(time.process_time() - start, 1)
    row = {"table": fold.table, "half": fold.half, "fold": fold.number, "method": method}
    row |= score(fold, answers) | {"cpu_seconds": seconds}
    pd.DataFrame([row]).to_csv(path, mode="a", header=not path.exists(), index=False)


def recorded(path: Path) -> set[tuple[str, int, str]]:
    if not path.exists():
        return set()
    return set(pd.read_csv(path)[_KEY].itertuples(index=False, name=None))


def main() -> None:
    results = Path(__file__).parent.parent / "results" / "pooling.csv"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, help="a folder of CSV files")
    parser.add_argument("--method", action="append", choices=CONTENDERS, help="only these")
    parser.add_argument("--table", action="append", help="only these")
    parser.add_argument("--results", type=Path, default=results)
    given = parser.parse_args()
    done = recorded(given.results)
    for fold in all_folds(given.tables):
        if given.table and fold.table not in given.table:
            continue
        for method in given.method or CONTENDERS:
            if (fold.table, fold.number, method) not in done:
                print(fold.table, fold.number, method, flush=True)
                record(given.results, fold, method)


if __name__ == "__main__":
    main()
