"""The file of `--class-names`: a table with the columns `class` and `description`.

It may be in any format that a table of samples may be in. `class` is a label as the data spells
it, apart from letter case and spaces. `description` says what the class is in a few words, such as
"a chest X-ray with a collapsed lung". A class that the file leaves out, or whose description is
empty, goes by its own name. A described class that the data lacks is added to the model, which
then predicts it from its description alone. A description has at most 300 characters.
"""

from collections.abc import Mapping
from pathlib import Path

from fedtail.config.schema import Data
from fedtail.data import names
from fedtail.data.read.tables.header import HeaderClues
from fedtail.data.read.tables.reader import read_format
from fedtail.data.read.user_files import UserFile
from fedtail.errors import FedtailError

_CLASS, _DESCRIPTION = "class", "description"
_MOST_CHARACTERS = 300
_MOST_CLASSES = 20_000


def read_descriptions(given: str | Mapping[object, object]) -> dict[str, str]:
    """Return each class's description, from a file's path or from a mapping."""
    if isinstance(given, Mapping):
        return _checked([(str(name), str(text)) for name, text in given.items()], "class_names")
    path = Path(given).expanduser()
    if not path.is_file():
        raise FedtailError(f"There is no file {given} for --class-names.")
    clues = HeaderClues([_CLASS, _DESCRIPTION], exists=True)
    cells = read_format(UserFile.at(path), clues, Data(source=given))
    columns = [cells.fields[cells.require(name, "column")] for name in (_CLASS, _DESCRIPTION)]
    return _checked(list(zip(*(column.cells() for column in columns), strict=True)), given)


def _checked(pairs: list[tuple[str, str]], where: str) -> dict[str, str]:
    """Return the descriptions that are not empty, unless some are at odds or too long."""
    if len(pairs) > _MOST_CLASSES:
        raise FedtailError(f"{where} has {len(pairs):,} classes. The limit is {_MOST_CLASSES:,}.")
    spelling = names.unify(dict.fromkeys((name.strip() for name, _ in pairs), 1), exact=False)
    descriptions: dict[str, str] = {}
    for typed_name, typed_text in pairs:
        name, text = spelling[typed_name.strip()], " ".join(typed_text.split())
        if not text:
            continue
        if not name:
            raise FedtailError(f"{where} has the description {text[:80]!r} without a class.")
        if len(text) > _MOST_CHARACTERS:
            raise FedtailError(
                f"{where} describes {name!r} in {len(text):,} characters. Shorten that to "
                f"{_MOST_CHARACTERS}."
            )
        if descriptions.setdefault(name, text) != text:
            raise FedtailError(f"{where} has two descriptions of the class {name!r}. Keep one.")
    if not descriptions:
        raise FedtailError(f"{where} describes no class. Fill in its column {_DESCRIPTION!r}.")
    return descriptions
