"""What a row's contributions cost, and how near they are to those of far more work."""

import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from quiet_runs import trained
from scipy.special import expit, logit
from unseen_rows import COVERTYPE, RISK_TABLES

import fedtail
from fedtail.serving import contributions

TABLES = {name: RISK_TABLES[name] for name in ("gusto.csv.gz", "stroke.csv.gz")}
TABLES["covertype.csv"] = COVERTYPE
WIDTHS = (300, 3000)
ROWS, WIDE_ROWS = 40, 8
#: The comparison has this many times the reference rows.
MORE_WORK = 16


def reasons(tables: Path) -> Iterator[dict[str, object]]:
    """Yield the figures of `direct` on each table, for its rarest class."""
    warnings.simplefilter("ignore", fedtail.FedtailWarning)
    for name, roles in TABLES.items():
        table = pd.read_csv(tables / name)
        with trained(data=table, **roles) as folder:
            rows = table.sample(ROWS, random_state=0)
            yield {"table": name.split(".")[0]} | _measured(folder, rows)
    for width in WIDTHS:
        table = _wide_table(width)
        with trained(data=table, label="y", clients=2) as folder:
            yield {"table": "simulated"} | _measured(folder, table[:WIDE_ROWS])


def _wide_table(width: int) -> pd.DataFrame:
    """Return 800 patients whose risk comes from the first five columns."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(800, width)).round(2)
    is_ill = rng.random(800) < expit(values[:, :5].sum(axis=1) - 2)
    return pd.DataFrame(values).add_prefix("x").assign(y=np.where(is_ill, "ill", "well"))


def _measured(folder: Path, rows: pd.DataFrame) -> dict[str, object]:
    model = fedtail.load(folder)
    name = min(model.classes, key=model.class_mix.__getitem__)
    started = time.process_time()
    model.contributions(rows[:1], name)
    after_one = time.process_time()
    found = model.contributions(rows, name)
    after_all = time.process_time()
    risks = model.predict_proba(rows)[:, model.classes.index(name)].astype(float)
    references = MORE_WORK * len(model._explainer.references)
    steps = 2 * references * (found.shape[1] - 1)
    with mock.patch.multiple(contributions, _STEPS=steps, _MOST_REFERENCE_ROWS=references):
        finer = fedtail.load(folder).contributions(rows, name).to_numpy()[:, :-1]
    own = found.to_numpy()[:, :-1]
    return {
        "columns": own.shape[1],
        "references": len(model._explainer.references),
        "one_row_seconds": after_one - started,
        "seconds_a_row": (after_all - after_one) / len(rows),
        "sum_error": np.abs(found.sum(axis=1) - logit(risks)).max(),
        "relative_error": np.abs(own - finer).sum() / np.abs(finer).sum(),
        "same_first": np.mean(np.abs(own).argmax(axis=1) == np.abs(finer).argmax(axis=1)),
    }
