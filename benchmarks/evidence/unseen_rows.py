"""Studies on real tables, of which 30% of the rows never reach the run."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from quiet_runs import trained
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split

import fedtail
from fedtail.serving.predictor import Predictor

LEVEL = 0.9
SEEDS = 10
COVERTYPE = {"label": "cover_type", "client_column": "site"}
#: Each clinical table's file, and the roles of its columns.
RISK_TABLES = {
    "stroke.csv.gz": {"label": "label", "client_column": "site", "ignore": ["hospital"]},
    "gusto.csv.gz": {"label": "label", "client_column": "site"},
    "heart-disease.csv": {"label": "severity", "client_column": "site"},
}


def covertype(tables: Path) -> Iterator[dict[str, object]]:
    """Yield what each class's promises achieve."""
    roles = COVERTYPE
    for seed in range(SEEDS):
        seen, unseen = _seen_and_unseen(tables / "covertype.csv", roles["label"], seed)
        with trained(data=seen, method="direct", seed=seed, **roles) as folder:
            model = fedtail.load(folder, coverage=LEVEL)
            scores = model.evaluate(unseen)
            for name in model.classes:
                is_case = unseen[roles["label"]] == name
                flagged = fedtail.load(folder, sensitivity={name: LEVEL}).predict(unseen) == name
                yield {
                    "seed": seed,
                    "class": name,
                    "cases": int(is_case.sum()),
                    "sensitivity": flagged[is_case].mean(),
                    "false_alarms": flagged[~is_case].mean(),
                    "coverage": scores["candidates"]["coverage"][name],
                    "size": scores["candidates"]["mean_size"],
                    "referred": scores["candidates"]["referred"],
                }


def risks(tables: Path) -> Iterator[dict[str, object]]:
    """Yield how well each class's default risks agree with what happened, and with calibration."""
    for file, roles in RISK_TABLES.items():
        seen, unseen = _seen_and_unseen(tables / file, roles["label"], seed=0)
        labels = unseen[roles["label"]].to_numpy(str)
        for method in ("direct", "fedtail", "fedavg"):
            with trained(data=seen, method=method, **roles) as folder:
                for calibrated in (False, True):
                    model = fedtail.load(folder, calibrated=calibrated)
                    setting = {"table": file.split(".")[0], "method": method}
                    for scores in _class_scores(model, unseen, labels):
                        yield {**setting, "calibrated": calibrated, **scores}


def _class_scores(
    model: Predictor, unseen: pd.DataFrame, labels: np.ndarray
) -> Iterator[dict[str, object]]:
    """Yield each class's counts, its AUROC, and its cases' part of the log loss."""
    stated = model.predict_proba(unseen).astype(float)
    for name, own in zip(model.classes, stated.T, strict=True):
        is_case = labels == name
        yield {
            "class": name,
            "observed": int(is_case.sum()),
            "expected": own.sum(),
            "variance": (own * (1 - own)).sum(),
            "auroc": roc_auc_score(is_case, own),
            "log_loss": -np.log(own[is_case]).sum() / len(labels),
            "constant_log_loss": -np.log(model.class_mix[name]) * is_case.mean(),
        }


def _seen_and_unseen(path: Path, label: str, seed: int) -> list[pd.DataFrame]:
    warnings.simplefilter("ignore", UserWarning)  # Of new rows that lie far out.
    table = pd.read_csv(path)
    return train_test_split(table, test_size=0.3, stratify=table[label], random_state=seed)
