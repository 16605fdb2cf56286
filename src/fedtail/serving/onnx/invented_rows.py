"""A few invented samples, with which an exported graph is checked here and wherever it goes."""

from dataclasses import replace

import numpy as np

from fedtail.config.schema import Data
from fedtail.data.dataset import Array, Dataset, Form, unlabelled
from fedtail.data.preprocessing import Preprocessing
from fedtail.serving.onnx.cell_rules import NO_CATEGORY, CellRules, read_cells

NUMBERS, CATEGORIES = "numbers", "categories"
#: Images and signals take room in the file, so there are fewer of them.
_TABLE_ROWS, _OTHER_ROWS = 8, 3


def invented_samples(
    form: Form, fitted: Preprocessing, rules: CellRules, options: Data
) -> tuple[dict[str, Array], Dataset]:
    """Return samples as the graph takes them, by input name, and as `predict` reads them."""
    rng = np.random.default_rng(0)
    if form.kind != "table":
        values = _noise(form, _OTHER_ROWS, rng)
        return {f"{form.kind}s": values}, Dataset(form.kind, values, **unlabelled(len(values)))

    numbers, texts = _numbers(form, fitted, rules, rng), _texts(rules, rng)
    cells = {column.name: own for column, own in zip(rules.number_columns, numbers, strict=True)}
    cells |= {column.name: own for column, own in zip(rules.category_columns, texts, strict=True)}
    if rules.site_column is not None:
        texts.append(np.resize([*rules.sites, ""], _TABLE_ROWS).tolist())
        cells[rules.site_column] = texts[-1]
    table = read_cells(form, options, cells)
    feeds = {}
    if form.image is not None:
        feeds["images"] = _noise(form.image, _TABLE_ROWS, rng)
        table = replace(table, images=feeds["images"])
    if numbers:
        feeds[NUMBERS] = np.array(numbers).T.copy()
    if texts:
        feeds[CATEGORIES] = np.array(texts, object).T.copy()
    return feeds, table


def _noise(form: Form, count: int, rng: np.random.Generator) -> Array:
    values = rng.random((count, *form.shape)).round(3)
    return (values * 255).astype(np.uint8) if form.pixels else values.astype(np.float32)


def _numbers(
    form: Form, fitted: Preprocessing, rules: CellRules, rng: np.random.Generator
) -> list[list[str | float]]:
    """Return each number column's cells: any that a rule names, usual ones, a far one and none."""
    columns = []
    indices = [index for index, column in enumerate(form.columns) if column.categories is None]
    for place, index in enumerate(indices):
        column = form.columns[index]
        deviations = rng.uniform(-1, 1, _TABLE_ROWS)
        deviations[-2] = 100
        cells = fitted.mean[index] + deviations * fitted.scale[index]
        cells = np.array([float(f"{cell:.5g}") for cell in cells])
        if column.type == "date":
            cells = cells.round().clip(-25_567, 47_481)
        if column.type == "boolean":
            cells = rng.integers(2, size=_TABLE_ROWS).astype(float)
        named = [value for owner, value in rules.named_numbers if owner == place]
        named += [low for owner, low, _ in fitted.stand_ins if owner == index]
        shown = named[-_TABLE_ROWS // 2 :]
        cells[: len(shown)] = shown
        cells[-1] = np.nan
        columns.append(cells.tolist())
    return columns


def _texts(rules: CellRules, rng: np.random.Generator) -> list[list[str | float]]:
    """Return each category column's cells: known texts, another spelling, a new text and none."""
    columns = []
    for categories in rules.categories.max(axis=0):
        known = [rules.vocabulary[code - 1] for code in np.flatnonzero(categories != NO_CATEGORY)]
        cells = rng.choice(np.array(known or [""], object), _TABLE_ROWS).tolist()
        cells[-3:] = [f" {cells[-3]} ", "never seen", ""]
        columns.append(cells)
    return columns
