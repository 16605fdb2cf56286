"""The columns of a table that may say whose a row is. data/patients chooses among them."""

from collections.abc import Iterable

import numpy as np

from fedtail.config.schema import Data
from fedtail.data import names
from fedtail.data.dataset import Array
from fedtail.data.patients.headers import (
    names_a_person,
    names_patient_id,
    names_what_patients_share,
)
from fedtail.data.patients.ids import FEW_ROWS, NO_ID
from fedtail.data.read.reading import Reading
from fedtail.data.read.tables.cells import Cells, Field
from fedtail.data.read.tables.columns import is_named_as_identifier, missing_in
from fedtail.data.read.tables.dates import dates_in
from fedtail.data.read.tables.numbers import numbers_in
from fedtail.data.read.tables.words import BLANK

#: Longer text is a remark, and not a name or an address.
_LONGEST_ID = 80


def identifiers_in(cells: Cells, columns: Iterable[str], reading: Reading) -> dict[str, Array]:
    """Return a hash of each cell, for those of the columns that are named or filled as ids are."""
    known = cells.find(reading.known_group) if reading.known_group else None
    found = {}
    for name in columns:
        field = cells.fields[name]
        if name == known or _may_identify(name, field, reading.options):
            found[name] = id_hashes(field, reading)
    return found


def typed_ids(cells: Cells, columns: Iterable[str], group: str | None) -> dict[str, list[str]]:
    """Return the text of the `group` column, and of those columns that are named as ids are.

    They go only into `predictions.csv`. People's names do not, unless they make the groups.
    """
    chosen = [name for name in columns if _holds_ids(name, cells.fields[name])]
    if group is not None:
        chosen.insert(0, group)
    return {name: cells.fields[name].cells() for name in chosen}


def _holds_ids(name: str, field: Field) -> bool:
    """Return whether a column numbers patients or rows, and is no code such as `ward_id`."""
    if names_patient_id(name):
        return True
    has_few_rows_each = len(field.codes) <= FEW_ROWS * len(field.texts)
    return (
        is_named_as_identifier(name) and has_few_rows_each and not names_what_patients_share(name)
    )


def id_hashes(field: Field, reading: Reading) -> Array:
    """Return a hash of each cell's id, or `NO_ID` for an empty cell."""
    hashes = names.id_hashes(field.texts.to_pylist(), reading.exact)
    is_empty = missing_in(field, reading.options) | field.among(BLANK)
    by_row: Array = np.where(is_empty, NO_ID, hashes)[field.codes]
    return by_row


def _may_identify(name: str, field: Field, options: Data) -> bool:
    if names_what_patients_share(name):
        return False
    if names_a_person(name, has_many_values=True) or is_named_as_identifier(name):
        return True
    rows = len(field.codes)
    if rows > FEW_ROWS * len(field.texts):
        return False
    is_other = missing_in(field, options) | numbers_in(field).either
    if field.counts[is_other].sum() > rows / 2:
        return False
    is_other = is_other | (field.lengths > _LONGEST_ID) | dates_in(field)
    return bool(field.counts[is_other].sum() <= rows / 2)
