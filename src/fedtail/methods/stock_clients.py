"""What parts can do for clients that are not fedtail's, and send nothing but their models."""

import torch

from fedtail.methods.intervention.ci import TAIL_SCORE
from fedtail.methods.part import Part
from fedtail.methods.views import Tensors

DEFAULT_METHOD = "crepa+ci"


def suits_stock_clients(part: Part) -> bool:
    """Return whether a part only weighs clients, by what the server can work out itself."""
    if part.slot not in ("weights", "intervention") or "class counts" in part.needs():
        return False
    return part.discloses().keys() <= {TAIL_SCORE}


def wants_score(part: Part) -> bool:
    """Return whether a part learns from a score of the global model."""
    return TAIL_SCORE in part.discloses()


def score_report(score: float | None) -> Tensors:
    """Return the report that stands for a client's own, from the server's score of the model."""
    summed_and_count = [0.0, 0.0] if score is None else [score, 1.0]
    return {TAIL_SCORE: torch.tensor(summed_and_count, dtype=torch.float64)}
