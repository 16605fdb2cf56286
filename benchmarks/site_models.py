"""What a model for one site gains in log loss. See benchmarks/site-models.md.

python benchmarks/site_models.py STUDY --tables FOLDER
"""

import argparse
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from evidence.quiet_runs import trained
from pooling.table_folds import LABEL, SITE, table_path, whole_table
from scipy.special import logit

import fedtail
from fedtail.serving.predictor import Predictor

RESULTS = Path(__file__).resolve().parent / "results"
TABLES = {
    "direct": [
        *("heart-disease", "stroke", "gusto", "covertype"),
        *("thyroid0387", "eicu-demo-discharge", "wine-quality"),
    ],
    "fedtail": ["heart-disease", "stroke", "wine-quality"],
}
FOLDS = 3
#: A risk counts as at least this. A class with no training row would otherwise decide the mean.
LEAST_RISK = 1e-6
LOCAL_CASES = (5, 10, 25, 50, 100, 400)
REPEATS = 20


def own(tables: Path) -> Iterator[dict[str, object]]:
    """Yield the log loss out of fold of the shared model, and what two others add to it.

    The folds are drawn at random. Stratified ones would give a site the same class shares in
    training and in testing, which flatters any model that uses those shares.
    """
    for method, names in TABLES.items():
        for name in names:
            table = whole_table(table_path(tables, name))
            folds = _folds(table)
            losses = pd.concat(_tested_on(table, folds == fold, method) for fold in range(FOLDS))
            row = {"table": name, "method": method, "sites": table[SITE].nunique()}
            row |= {"rows": len(losses), "shared": losses["shared"].mean()}
            for model in ("own", "class_mix"):
                changes = losses[model] - losses["shared"]
                row |= {model: changes.mean(), f"{model}_margin": 1.96 * changes.sem()}
            print(row, flush=True)
            yield row


def _folds(table: pd.DataFrame) -> np.ndarray:
    """Return each row's fold. Rows with equal inputs share one."""
    inputs = table.drop(columns=[LABEL, SITE])
    distinct, _ = pd.factorize(pd.util.hash_pandas_object(inputs, index=False))
    return np.random.default_rng(0).permutation(distinct.max() + 1)[distinct] % FOLDS


def _tested_on(table: pd.DataFrame, is_tested: np.ndarray, method: str) -> pd.DataFrame:
    """Return these rows' log loss under the three models, after training on the other rows."""
    split = pd.DataFrame({"client": table[SITE], "side": np.where(is_tested, "test", "train")})
    with tempfile.TemporaryDirectory() as scratch:
        split.assign(label=table[LABEL]).to_csv(Path(scratch, "split.csv"), index_label="sample")
        roles = {"label": LABEL, "client_column": SITE, "split_file": Path(scratch, "split.csv")}
        with trained(data=table, method=method, **roles) as folder:
            shared, by_site = fedtail.load(folder), []
            for site, rows in table[is_tested].groupby(SITE):
                models = {
                    "shared": shared,
                    "own": fedtail.load(folder, client=site),
                    "class_mix": fedtail.load(folder, class_mix=f"client:{site}"),
                }
                by_site.append(pd.DataFrame({name: _losses(m, rows) for name, m in models.items()}))
    return pd.concat(by_site)


def _losses(model: Predictor, rows: pd.DataFrame) -> np.ndarray:
    is_own_class = rows[LABEL].to_numpy(str)[:, None] == np.array(model.classes)
    return -np.log(
        (model.predict_proba(rows).astype(float) * is_own_class).sum(axis=1).clip(LEAST_RISK)
    )


def adapt(tables: Path) -> Iterator[dict[str, object]]:
    """Yield what adapting on so many cases gives, at a site whose odds are 3 or 1 times as high.

    A third of `gusto` trains the model, a third supplies the site's rows, and a third scores. The
    shift is planted by keeping one in three of the site's survivors.
    """
    table = whole_table(table_path(tables, "gusto")).sample(frac=1, random_state=0)
    case = table[LABEL].value_counts().idxmin()
    training, *thirds = (table[start::3] for start in range(3))
    with trained(data=training, label=LABEL, client_column=SITE) as folder:
        old = fedtail.load(folder)
    for shift in (3, 1):
        local, unseen = (
            rows[(rows[LABEL] == case) | (np.arange(len(rows)) % shift == 0)].drop(columns=SITE)
            for rows in thirds
        )
        is_case = (unseen[LABEL] == case).to_numpy()
        before = _case_risks(old, unseen, case)
        for cases in LOCAL_CASES:
            size = round(cases / (local[LABEL] == case).mean())
            for repeat in range(REPEATS):
                rows = local.sample(size, random_state=repeat)
                if (rows[LABEL] == case).any():
                    after = _case_risks(old.adapt(rows), unseen, case)
                    yield {"shift": shift, "cases": cases, **_gains(is_case, before, after)}


def _case_risks(model: Predictor, rows: pd.DataFrame, case: str) -> np.ndarray:
    return model.predict_proba(rows)[:, model.classes.index(case)].astype(float)


def _gains(is_case: np.ndarray, before: np.ndarray, after: np.ndarray) -> dict[str, float]:
    figures = {"odds_ratio": np.exp(np.average(logit(after) - logit(before), weights=before))}
    for when, risks in (("before", before), ("after", after)):
        figures[f"ratio_{when}"] = is_case.sum() / risks.sum()
        figures[f"loss_{when}"] = -np.log(np.where(is_case, risks, 1 - risks)).mean()
    return figures


def main() -> None:
    studies = {"own": own, "adapt": adapt}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("--tables", type=Path, required=True, help="the pooling study's tables")
    given = parser.parse_args()
    warnings.simplefilter("ignore", fedtail.FedtailWarning)  # Of new rows that lie far out.
    rows = pd.DataFrame(studies[given.study](given.tables))
    rows.round(6).to_csv(RESULTS / f"site-models-{given.study}.csv", index=False)


if __name__ == "__main__":
    main()
