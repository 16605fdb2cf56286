"""Sizes past which data is refused. Each is far above real use, so passing one means a mistake."""

from fedtail.errors import FedtailError

#: Classes, where a sample has exactly one.
CLASSES = 10_000
#: Labels, where a sample may have several.
LABELS = 2_000
#: Columns of a table, or channels of an array.
COLUMNS = 100_000
#: Categories in one column. A column with more is left out.
CATEGORIES = 1_000
#: Different values of a label that has fractions. With more, it is taken for a measurement, and not
#: for classes.
GRADES = 20
#: Characters in one cell of free text.
TEXT_CHARACTERS = 100_000
#: Pixels in one image.
PIXELS = 150_000_000
#: Values in one signal, over all its channels.
SIGNAL_VALUES = 10_000_000
#: Bytes in one table, image or array file, once it is unpacked.
FILE_BYTES = 16 << 30
#: The one lower limit: a shared file describes no text, leaf or bin that fewer patients have.
FEWEST_PATIENTS = 5


def check(amount: int, limit: int, what: str, where: object) -> None:
    """Refuse an amount that is over its limit."""
    if amount > limit:
        raise FedtailError(f"{where} has {amount:,} {what}, and fedtail takes at most {limit:,}.")
