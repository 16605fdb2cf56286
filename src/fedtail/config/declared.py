"""A declared schema: all that a private run knows of the data without looking at it.

    classes = ["healthy", "asthma", "rare"]

    [columns]
    age = { range = [18, 90] }
    marker = { range = [1000, 2700], may_be_empty = true }
    town = { categories = ["bern", "genève"] }
    smoker = { type = "boolean" }
    visit = { type = "date", range = [18200, 19200] }

Only these columns are read, and a category that is not listed sets no input. Names that differ only
in letter case need `data.exact_names`. For images, an `[images]` table replaces `[columns]`.

`fedtail schema` drafts the file. Its ranges run from about the 1st to the 99th percentile, and it
lists the categories that at least ten rows and five patients have. A simulation with no `--schema`
uses that draft as it is, and says so. A private deployment needs `--schema`.
"""

import tomllib
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, ValidationError, model_validator

from fedtail import migrate
from fedtail.config.schema import Options
from fedtail.errors import FedtailError


class DeclaredColumn(Options):
    """A column of numbers or dates with its range, of categories, or of yes and no."""

    #: The lowest and highest value of a number or date. A value outside counts as the nearer end.
    #: Dates are in days since 1970.
    range: tuple[float, float] | None = None
    #: The values of a categorical column.
    categories: tuple[str, ...] | None = Field(None, min_length=1)
    #: Marks a column of dates, which also needs a `range`, or one of yes and no.
    type: Literal["date", "boolean"] | None = None
    #: Whether an empty cell gets a flag as an input of its own. It otherwise counts as the middle
    #: of the range.
    may_be_empty: bool = False

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        kinds = [self.range is not None, self.categories is not None, self.type == "boolean"]
        if sum(kinds) != 1 or (self.type == "date" and self.range is None):
            raise ValueError('needs just one of `range`, `categories` and type = "boolean"')
        if self.range is not None and self.range[0] >= self.range[1]:
            raise ValueError("needs a range whose low end is below its high end")
        return self


class DeclaredImages(Options):
    """The size at which images are read."""

    #: The height in pixels.
    height: int = Field(ge=1, le=4096)
    #: The width in pixels.
    width: int = Field(ge=1, le=4096)
    #: 1 for grey, and 3 for colour.
    channels: Literal[1, 3]
    #: The value that stands for white, in images with more than 8 bits a channel.
    white: int | None = Field(None, ge=1)
    #: False for arrays of floats from 0 to 1.
    pixels: bool = True


class DeclaredSchema(Options):
    #: The classes. Samples of any other class are left out.
    classes: tuple[str, ...] = Field(min_length=2)
    #: For a table: each column that is read, by name.
    columns: dict[str, DeclaredColumn] = Field(default_factory=dict)
    #: For images: their size.
    images: DeclaredImages | None = None

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if bool(self.columns) == (self.images is not None):
            raise ValueError("needs either [columns] or [images]")
        return self

    @property
    def text(self) -> str:
        """The schema on one line, as a run's options hold it."""
        return self.model_dump_json(exclude_defaults=True)


def is_inline(given: str) -> bool:
    """Return whether an option holds a schema's `text`, and not a path."""
    return given.startswith('{"')


def read_schema(given: str) -> DeclaredSchema:
    """Return the schema in a TOML file, or the one whose `text` this is."""
    is_text = is_inline(given)
    where = "The schema" if is_text else given
    try:
        if is_text:
            return DeclaredSchema.model_validate_json(given)
        tree = tomllib.loads(Path(given).expanduser().read_text(encoding="utf-8-sig"))
        migrate.readable(tree, given).pop("format", None)
        return DeclaredSchema.model_validate(tree)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"])) or "it"
        reason = problem["msg"].removeprefix("Value error, ")
        raise FedtailError(f"{where} is not a valid schema. {place}: {reason}.") from None
    except (OSError, ValueError) as error:
        raise FedtailError(f"Cannot read the schema {given}: {error}") from None
