"""Invented schemas of each kind of data, to list what a method sends before any data is seen."""

from collections.abc import Collection, Iterator

from fedtail.data.dataset import Column, Form
from fedtail.data.preprocessing import Preprocessing
from fedtail.data.targets import target_of
from fedtail.models.input_form import InputForm
from fedtail.sums.schema import Schema

KINDS = ("table", "image", "signal", "features", "joined")
_CLASSES = ("a", "b", "c")
_COLUMNS = (Column("number"), Column("category", ["a", "b"], "category"))
_FEATURES = (Column("text", type="text"),) * 2


def example_schemas(kinds: Collection[str] = KINDS, multi_label: bool = False) -> Iterator[Schema]:
    """Yield a schema of each of these kinds, and with `multi_label` one with several labels too.

    Each has repeated patients, since those only add to what is sent.
    """
    for kind in kinds:
        for has_several in (False, True) if multi_label else (False,):
            yield example_schema(kind, has_several)


def example_schema(kind: str, multi_label: bool) -> Schema:
    """Return a small schema of one of the `KINDS`. A `joined` table has a text's features too."""
    if kind == "image":
        form = Form("image", (32, 32, 3), multi_label=multi_label)
    elif kind == "signal":
        form = Form("signal", (2, 64), pixels=False, multi_label=multi_label)
    else:
        columns = {"table": _COLUMNS, "features": _FEATURES, "joined": _COLUMNS + _FEATURES}[kind]
        form = Form("table", (len(columns),), columns, pixels=False, multi_label=multi_label)
    ones = (1.0,) * form.channels
    fitted = Preprocessing(
        kind=form.kind, raw_shape=form.shape, mean=ones, scale=ones, columns=tuple(form.columns)
    )
    inputs = InputForm(
        "features" if kind == "features" else form.kind,
        fitted.shape,
        fitted.standardised,
        grouped=True,
        multi_label=multi_label,
        blocks=fitted.blocks,
    )
    return Schema(form, fitted, inputs, target_of(_CLASSES, multi_label), {"site": 10_000})
