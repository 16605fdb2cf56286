"""Each column's contribution to a row's log-odds, as a Shapley value against reference rows.

Starting from a reference row, the patient's values are put in one column after another. Each column
is credited with the change in log-odds at its step, so the credits add up exactly. A column's
Shapley value is its mean credit over all orders of the columns. With more than four columns, a
fixed sample of orders is used, each with its reverse. That is still exact where columns act alone
or in pairs. A row's contributions never depend on the other rows.

For a linear model of two classes or of several labels, a contribution is the coefficient times the
value's distance from the mean. With more classes, one class's log-odds are not linear.

A column's categories and its missing-value indicator count as that one column. A text or an image
beside the columns counts as one input. Models of images, signals or text alone are refused.
"""

from collections.abc import Iterator, Sequence
from itertools import permutations

import numpy as np
import torch
from torch import Tensor

from fedtail.data.dataset import Array, Dataset
from fedtail.errors import FedtailError
from fedtail.events import Monitor, Working
from fedtail.seeds import generator
from fedtail.serving.reference_rows import reference_rows
from fedtail.serving.served_model import ServedModel

#: About how many times the model is run for one row. Wide tables get fewer reference rows.
_STEPS = 1024
_MOST_REFERENCE_ROWS = 32
#: Up to this many columns, every order is taken.
_MOST_EXACT_COLUMNS = 4
#: The model is given about this many values at once.
_PASS_VALUES = 1 << 18


class Explainer:
    """Gives the contributions of a table's columns to one model's risks."""

    def __init__(self, served: ServedModel) -> None:
        if served.form.kind != "table" or not served.form.columns:
            takes = "free text alone" if served.form.texts else f"{served.form.kind}s"
            raise FedtailError(
                f"Reasons are given by a table's columns, and this model takes {takes}. It can "
                "predict without them."
            )
        fitted = served.metadata.preprocessing
        spans = fitted.spans
        self.served = served
        #: The user's columns. A text or an image beside them counts as one.
        self.columns = list(spans)
        #: The column that each of the model's inputs comes from.
        self._owners = torch.zeros(fitted.shape, dtype=torch.int64)
        for column, span in enumerate(spans.values()):
            self._owners[span] = column

        count = min(max(_STEPS // (2 * len(spans)), 1), _MOST_REFERENCE_ROWS)
        self.references = torch.from_numpy(reference_rows(fitted, count)).to(served.dtype)
        self._reference_logits = served.logits_of(self.references)
        orders = torch.from_numpy(_orders(len(spans), count))
        #: For each path: its reference row, its order of columns, and the step that sets an input.
        self._starts = torch.arange(count).repeat_interleave(orders.shape[1])
        self._orders = orders.flatten(0, 1)
        self._input_steps = self._orders.argsort(dim=1)[:, self._owners]

    def each_row(
        self, dataset: Dataset, labels: Sequence[int], monitor: Monitor
    ) -> Iterator[Array]:
        """Yield each row's contributions to the log-odds of its label, and last the baseline.

        Each row is worked out alone, so that the other rows cannot change even its last digits.
        """
        rows = (row for batch in self.served.input_batches(dataset) for row in batch)
        for number, (row, label) in enumerate(zip(rows, labels, strict=True)):
            contributions = self._contributions(row, label)
            if not np.isfinite(contributions).all():
                raise FedtailError(
                    f"Sample {number} has no finite log-odds to explain. Check it for extreme "
                    "values, and give no class a share of 0 in --class-mix."
                )
            monitor(Working("Reasons", number + 1, len(labels), "row"))
            yield contributions

    def _contributions(self, row: Tensor, label: int) -> Array:
        at_references = self.served.rule.log_odds(self._reference_logits, label)
        # A step changes nothing where the row equals the reference, so it is left out.
        is_unequal = (self.references != row).long()
        unequal_inputs = is_unequal.new_zeros(len(is_unequal), len(self.columns))
        unequal_inputs.index_add_(1, self._owners, is_unequal)
        paths, steps = unequal_inputs[self._starts[:, None], self._orders].nonzero().T

        after = self._log_odds_after(row, label, paths, steps)
        is_first = paths.diff(prepend=torch.tensor([-1])) != 0
        before = torch.where(is_first, at_references[self._starts[paths]], after.roll(1))
        credits = after.new_zeros(len(self.columns))
        credits.index_add_(0, self._orders[paths, steps], after - before)
        return np.append(credits.numpy() / len(self._orders), at_references.mean().item())

    def _log_odds_after(self, row: Tensor, label: int, paths: Tensor, steps: Tensor) -> Tensor:
        """Return the log-odds after each of these steps of these paths."""
        log_odds = torch.empty(len(paths), dtype=torch.float64)
        size = max(_PASS_VALUES // len(row), 1)
        for start in range(0, len(paths), size):
            piece = slice(start, start + size)
            is_taken = self._input_steps[paths[piece]] <= steps[piece, None]
            mixed = torch.where(is_taken, row, self.references[self._starts[paths[piece]]])
            log_odds[piece] = self.served.rule.log_odds(self.served.logits_of(mixed), label)
        return log_odds


def _orders(columns: int, references: int) -> Array:
    """Return the orders in which the columns are taken, as (reference row, order, step)."""
    if columns <= _MOST_EXACT_COLUMNS:
        return np.tile(list(permutations(range(columns))), (references, 1, 1))
    pairs = max(_STEPS // (2 * references * columns), 1)
    in_order = np.tile(np.arange(columns), (references, pairs, 1))
    forward = generator(0, "orders of columns").permuted(in_order, axis=2)
    return np.concatenate([forward, forward[..., ::-1]], axis=1)
