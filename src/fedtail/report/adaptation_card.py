"""The card of a model that was adapted to one site."""

from collections.abc import Sequence
from datetime import date
from importlib.metadata import version

from fedtail.report.formats.markup import bullets, escaped, markdown
from fedtail.report.tables.recalibration_tables import change_table
from fedtail.report.tables.table import Table
from fedtail.store.model_file import ModelMetadata

_LIMITS = (
    "The risks hold at the site whose rows adapted the model, and only if those rows were its "
    "patients as they come. Rows that were picked by outcome give wrong risks.",
    "Adapting corrects how high the risks are. It does not improve how well they tell patients "
    "apart.",
    "The card of the original run says how the model was trained, and what its weights may reveal.",
)
_FILE_HOLDS = (
    "Beside the original model, the file holds the offsets and slope, the site's number of rows "
    "and its prevalence, and the rows' risks in bins of at least five. It holds no row and no "
    "patient's risk. Any differential privacy of the original run does not cover these rows."
)


def adaptation_card(
    metadata: ModelMetadata, findings: Sequence[str], tables: Sequence[Table], use: Sequence[str]
) -> str:
    """Return the card as Markdown. `use` says what the model's outputs mean and promise."""
    assert metadata.adaptation is not None
    made = f"Adapted on {date.today().isoformat()} with fedtail {version('fedtail')}."
    figures = [*tables, change_table(metadata, metadata.adaptation.change)]
    sections = {
        "Use": bullets(use),
        "What changed": "\n\n".join([bullets([made, *findings]), *map(markdown, figures)]),
        "Privacy": _FILE_HOLDS,
        "Limits": bullets(_LIMITS),
    }
    body = "\n\n".join(f"## {title}\n\n{text}" for title, text in sections.items())
    return f"# Model card: {escaped(metadata.method)}, adapted to one site\n\n{body}\n"
