"""Which side each file of a Hugging Face data set is on, by the name of its split."""

import re
from collections.abc import Sequence

from fedtail.data.dataset import SIDE_NAMES, TRAIN, VALIDATION
from fedtail.data.read.reading import Reading
from fedtail.data.read.user_files import UserFile
from fedtail.errors import listing
from fedtail.events import Notice, NoticeKind

#: Beside a training split, these are held out too.
HELD_OUT_NAMES = dict.fromkeys(("dev", "eval", "development", "evaluation"), VALIDATION)
_KNOWN = SIDE_NAMES | HELD_OUT_NAMES
#: What the hub puts before a split of which it converted only the start.
_PARTIAL = "partial-"


def split_of(file: UserFile) -> str:
    """Return a file's split: its name without any shard number, or else its folder's."""
    name = re.sub(r"(^|[-_])\d+(-of-\d+.*)?$", "", file.stem.lower())
    return name or file.name.parent.name.lower()


def side_of(file: UserFile) -> int:
    """Return the side that a file's name or folder gives."""
    words = re.findall("[a-z]+", str(file.name).lower())
    return next((_KNOWN[word] for word in reversed(words) if word in _KNOWN), TRAIN)


def in_known_splits(
    files: Sequence[UserFile], reading: Reading
) -> tuple[list[UserFile], list[Notice]]:
    """Return the files of the usual splits, and notices of the others and of partial ones.

    All are kept unless they are Parquet files among which is a training split.
    """
    splits = {file: split_of(file) for file in files}
    sides = {file: _KNOWN.get(split.removeprefix(_PARTIAL)) for file, split in splits.items()}
    is_hub_layout = TRAIN in sides.values() and all(file.suffix == ".parquet" for file in files)
    if not is_hub_layout or not reading.labelled:
        return list(files), []
    notices = []
    others = sorted({split for file, split in splits.items() if sides[file] is None})
    if others:
        text = (
            f"Left out the splits {listing(others)}, which are not for training, validation or "
            "testing by their names. To use one, copy its files under such a name."
        )
        notices.append(Notice(text, NoticeKind.SKIPPED_FILES))
    kept = [file for file in files if sides[file] is not None]
    partial = sorted({splits[file] for file in kept if splits[file].startswith(_PARTIAL)})
    if partial:
        text = (
            f"Warning: {listing(partial)} holds only the start of its split, and may lack classes."
        )
        notices.append(Notice(text))
    return kept, notices
