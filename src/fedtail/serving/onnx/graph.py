"""A served model in torch operations alone, so that it can be traced."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fedtail.data.feed import SignalGuard
from fedtail.data.table_encoding import squeezed
from fedtail.models.frozen import brightest
from fedtail.serving.onnx.cell_rules import CellRules
from fedtail.serving.onnx.exportable_layers import replace_adaptive_max_pools
from fedtail.serving.served_model import ServedModel

_NO_BOUND = 1e150


class Graph(nn.Module):
    """Takes any images or signals, then any numbers, and then any texts as the rules' codes."""

    def __init__(self, served: ServedModel, rules: CellRules) -> None:
        super().__init__()
        self.encoder: nn.Module | None = served.encoder
        joined = served.metadata.joined
        if joined is not None and joined.image is not None:
            self.encoder = joined.encoders.image_encoder(joined.image)[0]
        self.model = copy.deepcopy(served.model).float()
        self.model.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        replace_adaptive_max_pools(self.model)
        self._preprocessing = served.metadata.preprocessing
        self._form = served.form
        self.guard = SignalGuard(self._preprocessing) if self._form.kind == "signal" else None
        self._output_rule = served.rule
        self._rules = rules
        self._site_rows = rules.site_rows
        columns = self._preprocessing.columns
        self._numeric = [i for i, column in enumerate(columns) if column.categories is None]
        self._coded = [i for i, column in enumerate(columns) if column.categories is not None]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Return each sample's probabilities, its answer as a label, and any candidates."""
        if self._preprocessing.kind == "table":
            scaled = self._table(inputs)
        else:
            scaled = self._channels(inputs[0])
        _, logits = self.model(scaled)
        outputs = self._output_rule(logits)
        if outputs.candidates is None:
            return outputs.probabilities, outputs.answers
        return outputs.probabilities, outputs.answers, outputs.candidates

    def _channels(self, values: Tensor) -> Tensor:
        """Return scaled images or signals."""
        if self._form.kind == "image":
            values = values.float().permute(0, 3, 1, 2)
        by_channel = (-1, *[1] * (values.ndim - 2))
        mean = torch.tensor(self._preprocessing.mean).view(by_channel)
        scale = torch.tensor(self._preprocessing.scale).view(by_channel)
        scaled = (values - mean) / scale
        return scaled if self.guard is None else self.guard(scaled)

    def _table(self, inputs: Sequence[Tensor]) -> Tensor:
        """Return a table's scaled numbers, one-hot categories and flags for missing values."""
        rules, codes = self._rules, inputs[-1]
        site = torch.zeros(1, dtype=torch.int64)
        if rules.sites:
            site = torch.tensor(self._site_rows)[codes[:, -1]]
        numbers = []
        if rules.number_columns:
            numbers.append(self._corrected(inputs[0 if self.encoder is None else 1], site))
        if self.encoder is not None:
            pixels = inputs[0].float().permute(0, 3, 1, 2)
            features = self.encoder(pixels / brightest(self._form.image or self._form))
            numbers.append(features.double() if numbers else features)

        pieces: list[Tensor] = []
        flags: list[Tensor] = []
        if numbers:
            scaled, flags = self._scaled(torch.cat(numbers, dim=1))
            pieces.append(scaled)
        if self._coded:
            pieces.append(self._one_hot(codes[:, : len(self._coded)], site))
        # The model has each column's values in the order of the columns, and the flags last.
        columns = self._preprocessing.columns
        owners = [*self._numeric, *(i for i in self._coded for _ in range(columns[i].width))]
        owners += [len(columns)] * self._preprocessing.flags
        order = torch.tensor(np.argsort(owners, kind="stable").tolist())
        return torch.cat([*pieces, *flags], dim=1).index_select(1, order)

    def _corrected(self, raw: Tensor, site: Tensor) -> Tensor:
        """Return the numbers as `predict` reads them."""
        rules = self._rules
        factors, offsets = (
            raw.new_tensor(by.tolist())[site] for by in (rules.factors, rules.offsets)
        )
        numbers = raw * factors + offsets
        if not rules.named_numbers:
            return numbers
        places = torch.tensor([place for place, _ in rules.named_numbers])
        named = raw.new_tensor([value for _, value in rules.named_numbers])
        is_date = torch.tensor([column.type == "date" for column in rules.number_columns])
        # A mark that is a day stands for any time of that day.
        cells = torch.where(is_date, raw.floor(), raw).index_select(1, places)
        # A cell equals at most one named number, so this sum is that one's place, counted from 1.
        of_column = places[:, None] == torch.arange(len(rules.number_columns))
        numbered = of_column * torch.arange(1, len(places) + 1)[:, None]
        which = ((cells == named).float() @ numbered.float()).long()
        results = raw.new_tensor(np.pad(rules.named_results, ((0, 0), (1, 0))).ravel().tolist())
        return torch.where(which > 0, results[site[:, None] * (1 + len(places)) + which], numbers)

    def _one_hot(self, codes: Tensor, site: Tensor) -> Tensor:
        """Return a 0 or 1 for each category of each column."""
        _, columns, vocabulary = self._rules.categories.shape
        starts = (site[:, None] * columns + torch.arange(columns)) * vocabulary
        categories = torch.tensor(self._rules.categories.ravel().tolist())[starts + codes]
        widths = [column.width for column in self._rules.category_columns]
        owners = torch.tensor([place for place, width in enumerate(widths) for _ in range(width)])
        wanted = torch.tensor([category for width in widths for category in range(width)])
        return (categories.index_select(1, owners) == wanted).float()

    def _scaled(self, numbers: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return a table's scaled numbers, and its groups of flags."""
        fitted, numeric = self._preprocessing, self._numeric
        mean = numbers.new_tensor([fitted.mean[i] for i in numeric])
        scale = numbers.new_tensor([fitted.scale[i] for i in numeric])
        scaled = (numbers - mean) / scale
        if fitted.ranges:
            ranges = [fitted.ranges[i] or (-_NO_BOUND, _NO_BOUND) for i in numeric]
            low, high = numbers.new_tensor(ranges).unbind(1)
            scaled = squeezed(numbers, low, high, mean, scale)
        is_blank = numbers.isnan()
        flags = []
        if fitted.flagged:
            flagged = torch.tensor([numeric.index(i) for i in fitted.flagged])
            flags.append(is_blank.index_select(1, flagged).float())
        if fitted.stand_ins:
            places = torch.tensor([numeric.index(i) for i, _, _ in fitted.stand_ins])
            low, high = numbers.new_tensor([span for _, *span in fitted.flag_spans]).unbind(1)
            cells = numbers.index_select(1, places)
            flags.append(((cells >= low) & (cells <= high)).float())
            if fitted.blanks_stand_ins:
                of_column = (places[:, None] == torch.arange(len(numeric))).float()
                is_blank = is_blank | (flags[-1] @ of_column > 0)
        return torch.where(is_blank, 0.0, scaled.float()), flags
