"""The words that tables have in place of a value, and for yes and no."""

from fedtail.data.dataset import Array
from fedtail.data.read.tables.cells import Field, matching

#: Ways to write an empty cell, unless `data.missing` gives others.
MISSING = ("?", "NA", "N/A", "NaN", "null", "#N/A", "<NA>", "NaT", r"\N")
#: These are empty cells too among numbers and dates. Among categories they are names.
BLANK = ("None", "-", "--", "–", "—", ".")
TRUE = ("true", "yes", "t", "y")
FALSE = ("false", "no", "f", "n")

_NOT_GIVEN = (
    "known|sure|applicable|available|asked|answered|done|recorded|measured|reported|stated|tested"
    "|assessed|ascertained|specified|collected|evaluated|performed|in universe"
)
#: A pattern for what surveys, laboratories and spreadsheets write where there is no value.
NO_ANSWER = (
    rf"(?i)[\W\d]*(?:(?:do(?:es)? ?n.?t know|not (?:{_NOT_GIVEN})|no (?:answer|response|data)"
    r"|unknown|unsure|uncertain|refus(?:ed|al)|declined|prefer not|inapplicable)\b.*"
    r"|(?:missing(?: data| value)?|unk|dk|n\.?/?a|n\.?/?d|iap)\W*)"
    r"|#(?:DIV/0!|VALUE!|NUM!|NULL!|REF!|NAME\?)"
)
#: A column of numbers with more different words than this holds something else as well.
_FEW_WORDS = 10


def words_for_gaps(field: Field, unread: Array, must_repeat: bool = True) -> tuple[Array, Array]:
    """Return which unread texts are known to mean no answer, and which are one of a few words.

    A text with a digit in it, or of one letter, is more likely a slip or a code, and is no word.
    """
    no_answers = matching(field.texts, NO_ANSWER, unread)
    words = matching(field.texts, r"\D{2,}|[[:punct:]]", unread & ~no_answers)
    if words.sum() > _FEW_WORDS:
        words[:] = False
    if must_repeat:
        words &= field.counts > 1
    return no_answers, words
