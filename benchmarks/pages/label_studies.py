"""The tables of benchmarks/beyond_one_label."""

from functools import cache

import pandas as pd

from fedtail.scoring.intervals import estimate
from pages.reading import RESULTS, markdown

_SETS = {
    "mi-complications": "Infarctions",
    "ptb-xl superclasses": "PTB-XL, 5 superclasses",
    "ptb-xl statements": "PTB-XL, 44 statements",
    "goemotions": "GoEmotions",
}
_ON_LABELS = {
    "direct": "`direct`",
    "fedtail": "`fedtail`",
    "fedavg": "`fedavg`",
    "crepa+ci": "`crepa+ci`",
    "logistic": "Pooled logistic",
    "tuned logistic": "Pooled logistic, tuned",
    "exact ridge": "Pooled least squares, exact",
    "shared ridge": "Pooled least squares, shared",
}
_ON_TEXT = {
    "direct": "`direct`",
    "direct, no word counts": "`direct`, without word counts",
    "tf-idf": "Pooled TF-IDF",
    "tuned tf-idf": "Pooled TF-IDF, tuned",
}


@cache
def _by_seed(study: str, measure: str) -> pd.DataFrame:
    """Return a figure with a row for each seed and a column for each method."""
    rows = pd.read_csv(RESULTS / "beyond-one-label.csv")
    rows = rows[(rows.study == study) & (rows.measure == measure)]
    return rows.pivot_table("value", "seed", "method")


def _mean(found: pd.DataFrame, method: str) -> str:
    return f"{found[method].mean():.1f}" if method in found else ""


def _lead(found: pd.DataFrame, method: str, rival: str) -> str:
    """Return the paired difference, with its 95% interval if there are several seeds."""
    lead = estimate((found[method] - found[rival]).tolist())
    return f"{lead.mean:+z.1f}" + ("" if lead.margin is None else f" ±{lead.margin:.1f}")


def several_labels() -> str:
    areas = [_by_seed(study, "auroc") for study in _SETS]
    rows = [[title, *(_mean(a, method) for a in areas)] for method, title in _ON_LABELS.items()]
    rows.append(
        ["`direct` minus tuned logistic", *(_lead(a, "direct", "tuned logistic") for a in areas)]
    )
    rows.append(["Seeds", *map(len, areas)])
    return markdown(["", *_SETS.values()], rows)


def unrecorded_labels() -> str:
    found = [_by_seed("unrecorded", measure) for measure in ("recall", "specificity", "auroc")]
    rows = []
    for method in ("direct", "fedtail"):
        for variant in ("with the site", "without the site", "with its cells as 0"):
            rows.append(
                [f"`{method}` {variant}", *(_mean(f, f"{method} {variant}") for f in found)]
            )
        leads = (_lead(f, f"{method} with the site", f"{method} without the site") for f in found)
        rows.append([f"`{method}`, with it minus without it", *leads])
    return markdown(["", "Sensitivity", "Specificity", "AUROC"], rows)


def free_text() -> str:
    found = [_by_seed("ohsumed", measure) for measure in ("balanced", "few")]
    rows = [[title, *(_mean(f, method) for f in found)] for method, title in _ON_TEXT.items()]
    rows.append(
        ["`direct` minus tuned TF-IDF", *(_lead(f, "direct", "tuned tf-idf") for f in found)]
    )
    return markdown(["", "Balanced", "Few"], rows)


TABLES = {
    "several-labels": several_labels,
    "unrecorded-labels": unrecorded_labels,
    "free-text": free_text,
}
