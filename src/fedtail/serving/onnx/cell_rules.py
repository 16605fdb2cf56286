"""How the graph applies corrections, missing-value marks and value labels.

The graph holds them as lookup tables. Each value that they name is passed through the reader that
`predict` uses, so the graph and `predict` treat that value alike.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

import numpy as np

from fedtail.config.mends import Mend
from fedtail.config.schema import Data
from fedtail.data import names
from fedtail.data.dataset import Array, Column, Dataset, Form
from fedtail.data.read import sources
from fedtail.data.read.reading import Reading
from fedtail.data.read.tables.words import MISSING

#: The place of a text that is none of a column's categories.
NO_CATEGORY = -1


@dataclass(frozen=True)
class CellRules:
    """The rules for a model's columns. Arrays have a row for no site, and then for each site."""

    number_columns: list[Column]
    category_columns: list[Column]
    #: The sites that have corrections of their own, and the column that names a row's site.
    sites: list[str]
    site_column: str | None
    #: Every text that means something in some column. Its code is its place here, counted from 1.
    vocabulary: list[str]
    #: The category of each code, as (site, category column, code).
    categories: Array
    #: The numbers that a rule names, each as its place among the number columns and its value.
    named_numbers: list[tuple[int, float]]
    #: What each of those becomes, as (site, named number).
    named_results: Array
    #: Any other number x becomes factor·x + offset. Both are (site, number column).
    factors: Array
    offsets: Array

    @classmethod
    def of(cls, form: Form, options: Data) -> Self:
        """Return the rules by which new rows are read for a model of this form."""
        numbers = [column for column in form.columns if column.categories is None]
        coded = [column for column in form.columns if column.categories is not None]
        sites = _sites_with_corrections(options)
        texts = {column.name: _named_texts(column, options) for column in coded}
        values = {column.name: _named_numbers(column, options) for column in numbers}
        named_texts = set(chain.from_iterable(texts.values()))
        vocabulary = sorted(named_texts | {*sites, *map(names.key, sites)})
        code_of = {text: code for code, text in enumerate(vocabulary, start=1)}

        categories = np.full((1 + len(sites), len(coded), 1 + len(vocabulary)), NO_CATEGORY)
        results, scalings = [], []
        for row, site in enumerate([None, *sites]):
            by_name = _read_named_cells(form, options, {**texts, **values}, site)
            for place, column in enumerate(coded):
                codes = [code_of[text] for text in texts[column.name]]
                categories[row, place, codes] = by_name[column.name]
                _take_other_spellings(categories[row, place], codes, vocabulary)
            results.append([value for column in numbers for value in by_name[column.name]])
            scalings.append([_scaling(column, options, site) for column in numbers])
        named = [(place, value) for place, c in enumerate(numbers) for value in values[c.name]]
        factors, offsets = np.array(scalings).reshape(1 + len(sites), -1, 2).transpose(2, 0, 1)
        site_column = options.client_column if sites else None
        return cls(
            numbers,
            coded,
            sites,
            site_column,
            vocabulary,
            categories,
            named,
            np.array(results),
            factors,
            offsets,
        )

    @property
    def site_rows(self) -> list[int]:
        """Each code's row in the arrays, if it stands in the column of sites."""
        return [0, *(1 + place for place in names.positions(self.vocabulary, self.sites))]


def read_cells(
    form: Form, options: Data, cells: Mapping[str, Sequence[str | float]], site: str | None = None
) -> Dataset:
    """Return rows as `predict` reads them, given each column's cells as the graph takes them."""
    import pandas as pd

    dates = {column.name for column in form.columns if column.type == "date"}
    written = dict(cells)
    for name in dates & cells.keys():
        written[name] = [_as_date(days) for days in cells[name]]
    frame = pd.DataFrame(written)
    table = replace(form, image=None, image_column=None)
    return sources.read(frame, Reading(options, table, labelled=False, cached=False, site=site))


def _read_named_cells(
    form: Form, options: Data, named: Mapping[str, Sequence[str | float]], site: str | None
) -> dict[str, Array]:
    """Return what each column's named cells become at a site: numbers, or places of categories."""
    rows = max(map(len, named.values()), default=0)
    if not rows:
        return {name: np.zeros(0) for name in named}
    cells = {}
    for column in form.columns:
        empty = math.nan if column.categories is None else ""
        cells[column.name] = [*named[column.name], *[empty] * (rows - len(named[column.name]))]
    table = read_cells(form, options, cells, site)
    results = {}
    for column, as_read, values in zip(form.columns, table.columns, table.inputs.T, strict=True):
        results[column.name] = values[: len(named[column.name])]
        if column.categories is not None:
            places = np.array(names.positions(as_read.categories or (), column.categories))
            results[column.name] = places[results[column.name].astype(int)]
    return results


def _take_other_spellings(categories: Array, own_codes: list[int], vocabulary: list[str]) -> None:
    """Give another column's spelling of one of this column's texts the same category."""
    own_texts = [vocabulary[code - 1] for code in own_codes]
    places = np.array(names.positions(vocabulary, own_texts))
    categories[1:][places >= 0] = categories[np.array(own_codes)[places[places >= 0]]]


def _sites_with_corrections(options: Data) -> list[str]:
    """Return the sites whose rows are corrected, if new rows can say which site they are from."""
    if options.client_column is None:
        return []
    corrected = [mend.site for mend in options.mends if mend.site and mend.option != "rename"]
    return list({names.key(site): site for site in corrected}.values())


def _mends_of(column: Column, options: Data) -> list[Mend]:
    find = names.Finder([column.name])
    return [mend for mend in options.mends if mend.option != "rename" and find(mend.column)]


def _named_in_rules(column: Column, options: Data) -> list[str]:
    """Return each text that a correction, a mark or a value label names for this column."""
    named = [*(options.missing_marks or MISSING), *column.value_labels]
    for mend in _mends_of(column, options):
        if mend.option != "rescale":
            named.append(mend.old if mend.option == "map" else mend.value)
    return named


def _named_texts(column: Column, options: Data) -> list[str]:
    """Return the texts that can give a category, each as written and in its plainest spelling."""
    written = ["", *(column.categories or ()), *column.value_labels.values()]
    written += _named_in_rules(column, options)
    return list(dict.fromkeys([*written, *map(names.key, written)]))


def _named_numbers(column: Column, options: Data) -> list[float]:
    """Return the numbers that need not be taken at face value in this column."""
    numbers = [0.0, 1.0] if column.type == "boolean" else []
    for text in _named_in_rules(column, options):
        try:
            if column.type == "date":
                number = float(np.datetime64(text, "D").astype(int)) if "-" in text else math.nan
            else:
                number = float(names.key(text))
        except ValueError:
            continue
        if math.isfinite(number):
            numbers.append(number)
    return list(dict.fromkeys(numbers))


def _scaling(column: Column, options: Data, site: str | None) -> tuple[float, float]:
    """Return the factor and the offset for a column's other numbers at a site."""
    if column.type == "boolean" and not column.text_only:
        return math.nan, math.nan
    for mend in _mends_of(column, options):
        applies = mend.site is None or names.key(mend.site) == names.key(site or "")
        if mend.option == "rescale" and applies:
            return mend.scaling
    return 1.0, 0.0


def _as_date(days: str | float) -> str:
    return "" if math.isnan(float(days)) else str(np.datetime64(int(days), "D"))
