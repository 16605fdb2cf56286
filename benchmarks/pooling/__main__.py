"""Score `direct` against pooling the rows, on the study's 18 tables.

    pip install -r benchmarks/pooling/requirements.txt
    python benchmarks/pooling TABLES [--method NAME ...] [--table NAME ...] [--half NAME] [--again]

A fold for which the results file has a method's log loss is skipped, so a stopped study goes on.
"""

import argparse
from pathlib import Path

import pandas as pd
from contenders import CONTENDERS
from measures import score
from table_folds import HALF_OF, HALVES, folds_of

_KEY = ["table", "fold", "method"]
_MEASURES = ["log_loss", "auprc", "balanced", "cpu_seconds", "site_bytes", "exchanges"]
_COLUMNS = ["table", "half", "fold", "method", *_MEASURES]


def read_results(path: Path) -> pd.DataFrame:
    """Return the rows that have been recorded."""
    if not path.exists():
        return pd.DataFrame(columns=_COLUMNS)
    return pd.read_csv(path)


def record(path: Path, row: dict[str, object]) -> None:
    """Add a row to the results, in place of any for the same table, fold and method."""
    rows = pd.DataFrame([*read_results(path).to_dict("records"), row], columns=_COLUMNS)
    rows = rows.drop_duplicates(_KEY, keep="last").sort_values(_KEY)
    unfinished = path.with_suffix(".part")
    rows.to_csv(unfinished, index=False, float_format="%.12g")
    unfinished.replace(path)


def print_means(rows: pd.DataFrame) -> None:
    """Print each method's means over the tables of each half that it has been scored on."""
    by_table = rows.dropna(subset="log_loss").groupby(["half", "method", "table"])[_MEASURES].mean()
    by_half = by_table.groupby(["half", "method"])
    print(by_half.mean().assign(tables=by_half.size()).round(2).to_string(na_rep=""))


def main() -> None:
    results = Path(__file__).parent.parent / "results" / "pooling.csv"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, help="a folder of CSV files")
    parser.add_argument("--method", action="append", choices=CONTENDERS, help="only these")
    parser.add_argument("--table", action="append", choices=HALF_OF, help="only these")
    parser.add_argument("--half", choices=HALVES, help="only this half's tables")
    parser.add_argument("--again", action="store_true", help="replace the rows that are there")
    parser.add_argument("--results", type=Path, default=results)
    given = parser.parse_args()
    scored = read_results(given.results).dropna(subset="log_loss")
    done = set(scored[_KEY].itertuples(index=False, name=None))
    for table in given.table or HALVES.get(given.half, HALF_OF):
        for fold in folds_of(given.tables, table):
            for method in given.method or CONTENDERS:
                if (table, fold.number, method) in done and not given.again:
                    continue
                answers = CONTENDERS[method](fold)
                figures = score(fold, answers) | answers.costs
                print(table, fold.number, method, *figures.values(), flush=True)
                names = {"table": table, "half": fold.half, "fold": fold.number, "method": method}
                record(given.results, names | figures)
    print_means(read_results(given.results))


if __name__ == "__main__":
    main()
