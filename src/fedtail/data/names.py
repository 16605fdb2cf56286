"""Names as people type them: of classes, clients, categories and columns."""

import hashlib
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

_INVISIBLE = re.compile("[\0\u200b\ufeff]")
_WHOLE = re.compile(r"(-?\d+)[.,]00?")
#: How R and Arrow write some whole numbers, such as 1e+05.
_WITH_EXPONENT = re.compile(r"-?\d(\.\d+)?e\+(0\d|1[0-5])")
_ZEROS_IN_FRONT = re.compile(r"^0+(?=\d+$)")


def key(name: str, exact: bool = False) -> str:
    """Return a name without letter case, extra spaces and a trailing `.` or `.0`."""
    if exact:
        return name
    visible = _INVISIBLE.sub("", unicodedata.normalize("NFKC", name))
    text = " ".join(visible.split()).casefold()
    if text.endswith(".") and text[-2:-1].isalnum():
        text = text[:-1]
    if _WITH_EXPONENT.fullmatch(text) and float(text).is_integer():
        return str(int(float(text)))
    whole_number = _WHOLE.fullmatch(text)
    return whole_number[1] if whole_number else text


def positions(names: Iterable[str], known: Sequence[str]) -> list[int]:
    """Return each name's position among the known ones, in this or another spelling; or -1."""
    position = {key(name): index for index, name in enumerate(known)}
    position |= {name: index for index, name in enumerate(known)}
    return [position.get(name, position.get(key(name), -1)) for name in names]


def ordered_names(names: Iterable[str]) -> list[str]:
    """Return distinct names in label order: by value if all are numbers, otherwise by name."""
    distinct = sorted(set(names), key=lambda name: (key(name), name))
    try:
        finite = all(math.isfinite(float(name)) for name in distinct)
    except ValueError:
        return distinct
    return sorted(distinct, key=float) if finite else distinct


def unify(counts: Mapping[str, int], exact: bool) -> dict[str, str]:
    """Return the spelling that stands for each: the commonest of those with its key."""
    apart = _codes_that_look_alike(counts)
    keys = {name: name if name in apart else key(name, exact) for name in counts}
    chosen: dict[str, str] = {}
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        chosen.setdefault(keys[name], name)
    if not exact and all(re.fullmatch(r"(-?\d+)?", plain) for plain in chosen):
        chosen = {plain: plain for plain in chosen}
    return {name: chosen[keys[name]] for name in counts}


def _codes_that_look_alike(names: Collection[str]) -> set[str]:
    """Return names such as 250.0 and 250.00, which differ as diagnosis codes do.

    Where every name is a whole number and several come in both forms, they are only notations.
    """
    longer = [name for name in names if re.fullmatch(r"\d+\.00", name) and name[:-1] in names]
    if len(longer) > 1 and all(re.fullmatch(r"(-?\d+)?", key(name)) for name in names):
        return set()
    return {*longer, *(name[:-1] for name in longer)}


def encode(
    codes: NDArray[np.integer], texts: Sequence[str], exact: bool = False
) -> tuple[NDArray[np.int64], list[str], list[str]]:
    """Return the position of each cell, `texts[code]`, among the ordered names, and those names.

    The third result describes the spellings that were taken as one name.
    """
    counts: Counter[str] = Counter()
    for text, count in zip(texts, np.bincount(codes, minlength=len(texts)).tolist(), strict=True):
        if count:
            counts[text] += count
    spelling = unify(counts, exact)
    names = ordered_names(spelling.values())
    position = {name: index for index, name in enumerate(names)}
    found = np.array(
        [position[spelling[text]] if text in spelling else -1 for text in texts], np.int64
    )
    merged = [
        f"{written!r} as {chosen!r}"
        for written, chosen in spelling.items()
        if written != chosen and chosen in spelling
    ]
    return found[codes], names, merged


def encode_all(values: Iterable[str], exact: bool = False) -> tuple[NDArray[np.int64], list[str]]:
    """Return each value's position among the ordered names, and those names."""
    texts: dict[str, int] = {}
    codes = np.array([texts.setdefault(value, len(texts)) for value in values], np.int64)
    encoded, names, _ = encode(codes, list(texts), exact)
    return encoded, names


def hashes(names: Iterable[str], exact: bool = False) -> NDArray[np.uint64]:
    """Return a number for each name, which is the same at every site."""
    digests = (hashlib.blake2b(key(n, exact).encode(), digest_size=8).digest() for n in names)
    return np.frombuffer(b"".join(digests), "<u8")


def id_hashes(ids: Iterable[str], exact: bool = False) -> NDArray[np.uint64]:
    """Return a number for each id, under which `000012`, `12` and `12.0` are one id.

    A pass through a spreadsheet drops the zeros in front, so two files may differ in them.
    """
    if exact:
        return hashes(ids, exact=True)
    unpadded = (_ZEROS_IN_FRONT.sub("", key(text)) for text in ids)
    return hashes(unpadded, exact=True)


# The search for a header asks about the same cells for each separator and each clue.
@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """Return a key under which `Blood pressure` and `blood_pressure` are one column."""
    return re.sub(r"[ _]", "", key(name)) or name


class Finder:
    """Looks columns up by name: as written, or else in the one other spelling that is there."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_key: dict[str, list[str]] = {}
        for name in names:
            self._by_key.setdefault(column_key(name), []).append(name)

    def __call__(self, name: str) -> str | None:
        """Return the column's name as the table spells it, or None."""
        spellings = self._by_key.get(column_key(name), [])
        if name in spellings:
            return name
        return spellings[0] if len(spellings) == 1 else None
