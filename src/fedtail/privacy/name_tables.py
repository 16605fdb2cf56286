"""Counts by name as a vector that adds up, for names that the server does not yet know.

It is an invertible Bloom lookup table (Goodrich and Mitzenmacher, 2011). An entry is added to one
cell in each of five rows. A cell that holds a single entry gives it back, and taking that from its
other cells frees more. The summed table follows from the summed counts, so it shows nothing else.
"""

import hashlib
import json
from collections import Counter
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedtail.data.dataset import Array

#: Counts above zero, each under a path of names such as ("training", "melanoma").
NameCounts = Counter[tuple[str, ...]]

_ROWS = 5
#: With this many cells to spare in each row, under one table in 100,000 cannot be read.
_SPARE_CELLS = 64
_COUNT_BITS, _CHECK_BYTES = 64, 8
#: The length of what `extent` returns.
EXTENT = 32


def extent(counts: NameCounts) -> Array:
    """Return what a table's size depends on: the entries, and a 1 for the longest one's length."""
    found = np.zeros(EXTENT)
    found[0] = len(counts)
    found[max((len(_text(path)) for path in counts), default=1).bit_length()] = 1
    return found


@dataclass(frozen=True)
class NameTable:
    cells_in_row: int
    #: The size of a cell, in words of 64 bits.
    words: int
    salt: str

    @classmethod
    def holding(cls, summed_extents: Array, salt: str) -> Self:
        """Return a table with room for all sites' entries."""
        longest = 1 << int(np.flatnonzero(summed_extents).max())
        # A cell has a count, a check, the text, and room for the text times its count.
        return cls(int(summed_extents[0]) // 2 + _SPARE_CELLS, longest // 8 + 4, salt)

    @property
    def cells(self) -> int:
        return _ROWS * self.cells_in_row

    def filled(self, counts: NameCounts) -> Array:
        """Return one site's cells."""
        cells = np.zeros(self.cells, object)
        for path, count in counts.items():
            self._add(cells, _text(path), count)
        return cells

    def read(self, total: Array) -> NameCounts | None:
        """Return the counts in a total of all sites' cells, or None if some stay tangled."""
        cells = total.copy()
        counts = NameCounts()
        candidates = list(range(self.cells))
        while candidates:
            entry = self._lone_entry(cells[candidates.pop()])
            if entry is not None:
                text, count = entry
                counts[tuple(json.loads(text))] = count
                candidates += self._add(cells, text, -count)
        return None if cells.any() else counts

    def _add(self, cells: Array, text: bytes, count: int) -> list[int]:
        """Add an entry to its cells, and return their positions."""
        digest = self._digest(text)
        item = int.from_bytes(digest[:_CHECK_BYTES] + text, "little")
        draws = np.frombuffer(digest, "<u4", _ROWS, offset=_CHECK_BYTES).tolist()
        width = self.cells_in_row
        positions = [row * width + draw % width for row, draw in enumerate(draws)]
        for position in positions:
            cells[position] += count * ((item << _COUNT_BITS) + 1)
        return positions

    def _lone_entry(self, cell: int) -> tuple[bytes, int] | None:
        items, count = divmod(cell, 1 << _COUNT_BITS)
        if cell <= 0 or not count or items % count:
            return None
        content = (items // count).to_bytes(8 * self.words, "little").rstrip(b"\0")
        check, text = content[:_CHECK_BYTES], content[_CHECK_BYTES:]
        return (text, count) if check == self._digest(text)[:_CHECK_BYTES] else None

    def _digest(self, text: bytes) -> bytes:
        return hashlib.sha256(self.salt.encode() + text).digest()


def _text(path: tuple[str, ...]) -> bytes:
    return json.dumps(path, ensure_ascii=False).encode()
