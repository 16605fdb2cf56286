"""Sizes past which data is refused. Each is far above real use, so passing one means a mistake."""

from fedtail.errors import FedtailError

CLASSES = 10_000
#: Classes of which a sample may have several.
LABELS = 2_000
COLUMNS = 100_000
#: Categories in one column. A column with more is left out.
CATEGORIES = 1_000
#: More labels than this, if they have fractions, make a measurement and not a set of grades.
GRADES = 20
#: Characters in one cell of free text.
TEXT_CHARACTERS = 100_000
PIXELS = 150_000_000
#: Values in one signal, over all its channels.
SIGNAL_VALUES = 10_000_000
#: One table, image or array file, once it is unpacked.
FILE_BYTES = 16 << 30
#: The one lower limit: a shared file describes no text, leaf or bin that fewer patients have.
FEWEST_PATIENTS = 5


def check(amount: int, limit: int, what: str, where: object) -> None:
    """Refuse an amount that is over its limit."""
    if amount > limit:
        raise FedtailError(f"{where} has {amount:,} {what}, and fedtail takes at most {limit:,}.")
