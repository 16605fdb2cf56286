"""The methods of the study. Each gives a decision and risks for every test row."""

import json
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pandas as pd
from measures import Answers
from pooled_rivals import fit_catboost, fit_lightgbm, fit_logistic, pooled
from table_folds import GROUP, LABEL, SITE, Fold

import fedtail


def federated(method: str, simulated_clients: int, fold: Fold) -> Answers:
    """Run a method over the table's sites, or over simulated clients if it has none.

    The costs are those of the whole run, which also reads the files and scores the test rows.
    """
    if SITE in fold.train:
        sites = fold.train[SITE].nunique()
        options = {"client_column": SITE}
    else:
        sites = simulated_clients
        options = {"clients": simulated_clients}
    if GROUP in fold.train:
        options["group_column"] = GROUP
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        train, test, out = (Path(folder) / name for name in ("train.csv", "test.csv", "run"))
        fold.train.to_csv(train, index=False)
        fold.test.to_csv(test, index=False)
        options |= {"data": train, "test_data": test, "label": LABEL, "workers": 1, "out": out}
        start = time.process_time()
        fedtail.run(method=method, **options)
        seconds = time.process_time() - start
        costs = {"cpu_seconds": round(seconds, 2)}
        if method == "direct":
            summary = json.loads((out / "summary.json").read_text())
            traffic = summary["bytes"]
            costs["site_bytes"] = round((traffic["up"] + traffic["down"]) / sites)
            costs["exchanges"] = summary["exchanges"]
        model = fedtail.load(out)
        risks = pd.DataFrame(model.predict_proba(test), columns=model.classes)
        return Answers(model.predict(test), risks, costs)


CONTENDERS: dict[str, Callable[[Fold], Answers]] = {
    "direct": partial(federated, "direct", 4),
    "fedtail": partial(federated, "fedtail", 10),
    "fedavg": partial(federated, "fedavg", 10),
    "catboost": partial(pooled, fit_catboost),
    "lightgbm": partial(pooled, fit_lightgbm),
    "logistic": partial(pooled, fit_logistic),
}
