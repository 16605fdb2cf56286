"""Names as people type them: of classes, clients, categories and columns."""

import hashlib
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

_INVISIBLE = re.compile("[\0\u200b\ufeff]")
_WHOLE = re.compile(r"(-?\d+)[.,]00?")


def key(name: str, exact: bool = False) -> str:
    """What is left of a name without letter case, extra spaces and a trailing `.` or `.0`."""
    if exact:
        return name
    text = " ".join(_INVISIBLE.sub("", unicodedata.normalize("NFKC", name)).split()).casefold()
    text = text[:-1] if text.endswith(".") and text[-2:-1].isalnum() else text
    return whole[1] if (whole := _WHOLE.fullmatch(text)) else text


def positions(wanted: Iterable[str], known: Sequence[str]) -> list[int]:
    """Where each name is among the known ones, as written or else in another spelling; or -1."""
    at = {key(name): index for index, name in enumerate(known)}
    at |= {name: index for index, name in enumerate(known)}
    return [at.get(name, at.get(key(name), -1)) for name in wanted]


def ordered_names(names: Iterable[str]) -> list[str]:
    """Distinct names in label order: by value if all are numbers, otherwise by name."""
    distinct = sorted(set(names), key=lambda name: (key(name), name))
    try:
        finite = all(math.isfinite(float(name)) for name in distinct)
    except ValueError:
        return distinct
    return sorted(distinct, key=float) if finite else distinct


def unify(counts: Mapping[str, int], exact: bool) -> dict[str, str]:
    """For each spelling, the one that stands for it: the commonest of those with its key."""
    chosen: dict[str, str] = {}
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        chosen.setdefault(key(name, exact), name)
    if not exact and all(re.fullmatch(r"(-?\d+)?", plain) for plain in chosen):
        chosen = {plain: plain for plain in chosen}
    return {name: chosen[key(name, exact)] for name in counts}


def encode(
    codes: NDArray[np.integer], texts: Sequence[str], exact: bool = False
) -> tuple[NDArray[np.int64], list[str], list[str]]:
    """For cells that hold `texts[code]`: positions among the ordered names, and those names.

    The third result describes the spellings that were taken as one name.
    """
    counts: Counter[str] = Counter()
    for text, count in zip(texts, np.bincount(codes, minlength=len(texts)).tolist(), strict=True):
        counts[text] += count
    spelling = unify(+counts, exact)
    names = ordered_names(spelling.values())
    position = {name: index for index, name in enumerate(names)}
    found = np.array([position.get(spelling.get(text, ""), -1) for text in texts], np.int64)
    merged = [f"{a!r} as {b!r}" for a, b in spelling.items() if a != b and b in spelling]
    return found[codes], names, merged


def encode_all(values: Iterable[str], exact: bool = False) -> tuple[NDArray[np.int64], list[str]]:
    """`encode` for one name a sample."""
    texts: dict[str, int] = {}
    codes = np.array([texts.setdefault(value, len(texts)) for value in values], np.int64)
    return encode(codes, list(texts), exact)[:2]


def hashes(names: Iterable[str], exact: bool = False) -> NDArray[np.uint64]:
    """A number for each name, which is the same at every site."""
    digests = (hashlib.blake2b(key(n, exact).encode(), digest_size=8).digest() for n in names)
    return np.frombuffer(b"".join(digests), "<u8")


def column_key(name: str) -> str:
    """`Blood pressure` and `blood_pressure` name the same column."""
    return re.sub(r"[ _]", "", key(name)) or name


class Finder:
    """Looks columns up by name: as written, or else in the one other spelling that is there."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_key: dict[str, list[str]] = {}
        for name in names:
            self._by_key.setdefault(column_key(name), []).append(name)

    def __call__(self, name: str) -> str | None:
        found = self._by_key.get(column_key(name), [])
        return name if name in found else found[0] if len(found) == 1 else None
