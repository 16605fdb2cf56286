"""Studies on real tables, of which 30% of the rows never reach the run."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from quiet_runs import trained
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.model_selection import train_test_split

import fedtail

LEVEL = 0.9
SEEDS = 10
#: Each table's label and sites.
RISK_TABLES = {
    "covertype": {"label": "cover_type", "client_column": "site"},
    "heart-disease": {"label": "severity", "client_column": "site"},
    "mammography": {"label": "label"},
    "page-blocks": {"label": "label"},
    "steel-plates": {"label": "label"},
    "wine-quality": {"label": "label"},
}


def covertype(tables: Path) -> Iterator[dict[str, object]]:
    """Yield what each class's promises achieve, and how far the areas are from scikit-learn's."""
    roles = RISK_TABLES["covertype"]
    for seed in range(SEEDS):
        seen, unseen = _seen_and_unseen(tables / "covertype.csv", roles["label"], seed)
        with trained(data=seen, method="direct", seed=seed, **roles) as folder:
            model = fedtail.load(folder, coverage=LEVEL)
            scores, stated = model.evaluate(unseen), model.predict_proba(unseen)
            for label, name in enumerate(model.classes):
                is_case = unseen[roles["label"]] == name
                flagged = fedtail.load(folder, sensitivity={name: LEVEL}).predict(unseen) == name
                own, ranked = scores["per_class"][name], (is_case, stated[:, label])
                yield {
                    "seed": seed,
                    "class": name,
                    "cases": int(is_case.sum()),
                    "sensitivity": flagged[is_case].mean(),
                    "false_alarms": flagged[~is_case].mean(),
                    "coverage": scores["candidates"]["coverage"][name],
                    "size": scores["candidates"]["mean_size"],
                    "referred": scores["candidates"]["referred"],
                    "auroc_error": abs(own["auroc"] - roc_auc_score(*ranked)),
                    "auprc_error": abs(own["auprc"] - average_precision_score(*ranked)),
                }


def risks(tables: Path) -> Iterator[dict[str, object]]:
    """Yield the Brier score and the log loss at the training mix, without and with calibration."""
    for table, roles in RISK_TABLES.items():
        seen, unseen = _seen_and_unseen(tables / f"{table}.csv", roles["label"], seed=0)
        for method in ("direct", "fedtail", "fedavg"):
            with trained(data=seen, method=method, **roles) as folder:
                for calibrated in (False, True):
                    model = fedtail.load(folder, class_mix="training", calibrated=calibrated)
                    stated = model.predict_proba(unseen)
                    truth = unseen[roles["label"]].to_numpy(str)[:, None] == model.classes
                    yield {
                        "table": table,
                        "method": method,
                        "calibrated": calibrated,
                        "brier": np.square(stated - truth).sum(axis=1).mean(),
                        "log_loss": -np.log(stated[truth].clip(1e-15)).mean(),
                    }


def _seen_and_unseen(path: Path, label: str, seed: int) -> list[pd.DataFrame]:
    warnings.simplefilter("ignore", UserWarning)  # Of new rows that lie far out.
    table = pd.read_csv(path)
    return train_test_split(table, test_size=0.3, stratify=table[label], random_state=seed)
