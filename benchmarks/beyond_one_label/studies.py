"""Each study gives, for one seed, every method's scores in %."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import rivals
from sklearn.metrics import recall_score
from trained_runs import Trained

Scores = dict[str, dict[str, float]]
_SITES = 4


def several_labels(
    options: dict[str, Any], grid: list[float], others: list[str], ridges: bool, seed: int
) -> Scores:
    """Score the default, some other methods, and pooled rivals on the default's features."""
    default = Trained.of(**options, seed=seed)
    found = {"direct": _label_scores(default)}
    for method in others:
        found[method] = _label_scores(Trained.of(**options, seed=seed, method=method))
    features, new = default.by_side(default.features())
    marks, truth = default.by_side(default.spec.dataset.labels)
    scores = {
        "logistic": rivals.logistic(features, marks, new, 1.0),
        "tuned logistic": rivals.tuned_logistic(features, marks, new, grid),
    }
    if ridges:
        scores["exact ridge"] = rivals.tuned_ridge(features, marks, new, shared=False)
        scores["shared ridge"] = rivals.tuned_ridge(features, marks, new, shared=True)
    return found | {name: {"auroc": rivals.mean_auroc(truth, s)} for name, s in scores.items()}


def _label_scores(run: Trained) -> dict[str, float]:
    means = run.summary["final"]["by_group"]
    found = {measure: 100 * by_group["balanced"] for measure, by_group in means.items()}
    return found | {"few auroc": 100 * means["auroc"]["few"], "cpu seconds": run.cpu_seconds}


def free_text(path: Path, seed: int) -> Scores:
    """Score the default with and without word counts, and TF-IDF on the same split."""
    options = {"data": path, "label": "label", "text": "text", "seed": seed}
    runs = {
        "direct": Trained.of(**options),
        "direct, no word counts": Trained.of(**options, set={"data.word_buckets": 0}),
    }
    found = {
        name: {key: 100 * run.summary["final"][key] for key in ("balanced", "few")}
        | {"cpu seconds": run.cpu_seconds}
        for name, run in runs.items()
    }
    run = runs["direct"]
    texts, new = run.by_side(run.spec.source.texts["text"])
    labels, truth = run.by_side(run.spec.source.labels)
    few = run.split.census.groups["few"]
    for name, tuned in (("tf-idf", False), ("tuned tf-idf", True)):
        answers = rivals.tf_idf(texts, labels, new, tuned)
        found[name] = {
            key: 100 * recall_score(truth, answers, labels=classes, average="macro")
            for key, classes in (("balanced", np.unique(truth)), ("few", few))
        }
    return found


def unrecorded_labels(path: Path, seed: int) -> Scores:
    """Score the labels that the largest of four sites never records: with it, and without it.

    The sites take the patients by age, with some overlap, so that they differ. The largest has the
    oldest, and lacks every other label. Test rows are from all ages.
    """
    table = pd.read_csv(path)
    rng = np.random.default_rng(seed)
    labels = [name for name in table if name.startswith("label_")]
    unrecorded = labels[seed % 2 :: 2]
    ranks = (table["AGE"].fillna(62) + rng.normal(0, 10, len(table))).rank(pct=True)
    table = table.copy().assign(site=np.digitize(ranks, [0.2, 0.4, 0.6]).astype(str))
    is_tested = rng.random(len(table)) < 0.3
    training, test = table[~is_tested], table[is_tested].drop(columns="site")
    at_largest = training["site"] == str(_SITES - 1)
    variants = {
        "with the site": training.assign(**training[unrecorded].mask(at_largest, axis=0)),
        "without the site": training[~at_largest],
        "with its cells as 0": training.assign(**training[unrecorded].mask(at_largest, 0, axis=0)),
    }
    found = {}
    for method in ("direct", "fedtail"):
        for name, data in variants.items():
            roles = {"label": "label_*", "client_column": "site"}
            run = Trained.of(data=data, test_data=test, method=method, seed=seed, **roles)
            scores = pd.DataFrame(run.summary["final"]["per_class"])[unrecorded]
            measures = ["recall", "specificity", "auroc"]
            found[f"{method} {name}"] = (100 * scores.loc[measures].mean(axis=1)).to_dict()
    return found


def studies(data: Path, ptb_xl: Path) -> dict[str, tuple[Callable[[int], Scores], int]]:
    """Return each study with its number of seeds."""
    infarctions = data / "multi-label/mi-complications.csv"
    emotions = {
        "data": data / "multi-label/goemotions.csv.gz",
        "label": "label",
        "label_separator": "|",
        "text": "text",
    }
    small = [0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0]
    complications = {"data": infarctions, "label": "label_*"}
    trained = ["fedtail", "fedavg", "crepa+ci"]
    superclasses, statements = (
        {"data": ptb_xl, "label": n} for n in ("superclasses", "statements")
    )
    return {
        "mi-complications": (partial(several_labels, complications, small, trained, True), 5),
        "ptb-xl superclasses": (partial(several_labels, superclasses, small[:5], [], True), 3),
        "ptb-xl statements": (partial(several_labels, statements, small[1:4], [], False), 1),
        "goemotions": (partial(several_labels, emotions, [0.03, 0.1, 0.3], [], False), 1),
        "ohsumed": (partial(free_text, data / "text/ohsumed.csv.gz"), 3),
        "unrecorded": (partial(unrecorded_labels, infarctions), 6),
    }
