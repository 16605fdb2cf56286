"""What a method gives for a fold's test rows, and how that is scored."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score, recall_score
from table_folds import LABEL, Fold

#: A true class's risk counts as at least this, so that one row cannot make the loss infinite.
_LEAST_RISK = 1e-7


class Answers(NamedTuple):
    predicted: Sequence[str]
    #: Each class's probability at the training rows' class mix, with a column for each class.
    risks: pd.DataFrame
    #: What the fit cost: `cpu_seconds`, and for a federated one `site_bytes` and `exchanges`.
    costs: dict[str, float]


def prevalence(fold: Fold) -> pd.Series:
    """Return each class's share of the training rows."""
    return fold.train[LABEL].value_counts(normalize=True)


def score(fold: Fold, answers: Answers) -> dict[str, float]:
    """Return log loss in % of a constant's, and AUPRC and balanced accuracy in %."""
    labels, risks = fold.test[LABEL].to_numpy(), answers.risks
    shares = prevalence(fold)
    present = sorted(set(labels))

    of_true_class = risks.to_numpy(float)[np.arange(len(labels)), risks.columns.get_indexer(labels)]
    loss = -np.log(of_true_class.clip(_LEAST_RISK)).mean()
    constant_loss = -np.log(shares[labels]).mean()

    # Of two classes the rarer is the case. The common one's AUPRC is near 1 for any model.
    ranked = [shares.idxmin()] if len(shares) == 2 else present
    areas = [average_precision_score(labels == name, risks[name]) for name in ranked]
    balanced = recall_score(labels, answers.predicted, labels=present, average="macro")
    return {
        "log_loss": round(100 * loss / constant_loss, 2),
        "auprc": round(100 * np.mean(areas), 2),
        "balanced": round(100 * balanced, 2),
    }
