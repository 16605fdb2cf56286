"""How far a report's figures, which come from histograms, are from the same figures of the rows."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import statsmodels.api as sm
from quiet_runs import trained
from scipy.special import logit
from sklearn.metrics import roc_auc_score
from unseen_rows import RISK_TABLES

from fedtail.analysis.run_facts import FinishedRun
from fedtail.scoring.net_benefit import net_benefit
from fedtail.store.summary import read_summary

#: Each table's column of the patient's sex, which makes the subgroups.
SEX = {"stroke.csv.gz": "SEX", "gusto.csv.gz": "sex", "heart-disease.csv": "sex"}
THRESHOLDS = np.arange(1, 51) / 100


def agreement(tables: Path) -> Iterator[dict[str, object]]:
    """Yield each class's differences on the test rows of a default run, in all and by sex."""
    for file, roles in RISK_TABLES.items():
        with trained(data=str(tables / file), subgroup=SEX[file], **roles) as folder:
            run = FinishedRun(folder, read_summary(folder))
            rows = pd.read_csv(folder / "predictions.csv", dtype={"label": str})
            sexes = pd.read_csv(tables / file, dtype=str)[SEX[file]].to_numpy()[rows["sample"]]
            for label, (name, scores) in enumerate(run.per_class.items()):
                place = {"table": file.split(".")[0], "class": name}
                is_case, risks = (rows["label"] == name).to_numpy(), rows[f"p_{name}"].to_numpy()
                counted = net_benefit(run.evidence.class_risks(label), THRESHOLDS)
                benefit = np.abs(counted - _net_benefit(is_case, risks)).max()
                overall = {"rows": "all", "net_benefit": benefit}
                yield place | overall | _differences(scores, is_case, risks)
                for sex, by_class in run.summary["subgroup_scores"][SEX[file]].items():
                    if name in by_class and sex in sexes:
                        own = is_case[sexes == sex], risks[sexes == sex]
                        yield place | {"rows": sex} | _differences(by_class[name], *own)


def _differences(
    scores: Mapping[str, Any], is_case: np.ndarray, risks: np.ndarray
) -> dict[str, float]:
    binomial, log_odds = sm.families.Binomial(), logit(risks)
    level = sm.GLM(is_case, np.ones(len(risks)), binomial, offset=log_odds).fit()
    line = sm.GLM(is_case, sm.add_constant(log_odds), binomial).fit()
    of_rows = {
        "auroc": roc_auc_score(is_case, risks),
        "observed_over_expected": is_case.sum() / risks.sum(),
        "slope": line.params[1],
        "intercept": level.params[0],
    }
    differences = {name: abs(scores[name] - value) for name, value in of_rows.items()}
    return differences | {"slope_in_errors": differences["slope"] / line.bse[1]}


def _net_benefit(is_case: np.ndarray, risks: np.ndarray) -> np.ndarray:
    gains = np.where(is_case[:, None], 1, -THRESHOLDS / (1 - THRESHOLDS))
    return (gains * (risks[:, None] >= THRESHOLDS)).mean(axis=0)
