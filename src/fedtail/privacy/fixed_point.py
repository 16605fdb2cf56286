"""A reply's sums as one vector of 64-bit words, in which masks cancel exactly.

A value v becomes round(v·2³²) modulo 2⁶⁴, with one fraction bit less for each doubling of the
samples past 32,768. Counts are integers, and two of them can share a word. Sums of unscaled columns
have 512 bits. A model has as many fraction bits as leave it room to grow a thousandfold. A site
refuses to send NaN or a value that could overflow, and never clips one.

The last word is a 1 from every site, so a total that does not end in the number of sites is known
to be wrong.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedtail.data.dataset import Array
from fedtail.errors import DivergedError, FedtailError

WORD = np.dtype("<u8")
FRACTION_BITS = 32
#: The most words in one reply, which is 512 MiB.
MOST_WORDS = 1 << 26

#: A slot's statistic, by its position in the exchange, and its key.
Place = tuple[int, str]


class UnsummableError(DivergedError):
    """A value that a total cannot hold. It is never clipped."""


@dataclass(frozen=True)
class Slot:
    """One tensor's place in the vector, and its ring."""

    statistic: int
    key: str
    shape: tuple[int, ...]
    words: int = 1
    #: The bits after the point. With None, the values are Python's integers, of any size.
    bits: int | None = FRACTION_BITS
    #: Whether its values are whole numbers of 32 bits, of which two share a word.
    paired: bool = False

    @classmethod
    def wide(cls, statistic: int, key: str, shape: tuple[int, ...]) -> "Slot":
        """Return a slot for values on any scale, such as a raw column's summed squares."""
        return cls(statistic, key, shape, words=8, bits=192)

    @property
    def length(self) -> int:
        if self.paired:
            return (math.prod(self.shape) + 1) // 2
        return math.prod(self.shape) * self.words

    def limit(self, sites: int) -> float:
        """Return the size that each site's values must stay below, for their total to fit."""
        ring_bits = 32 if self.paired else 64 * self.words
        return 2.0 ** (ring_bits - (self.bits or 0) - 2) / sites


class Layout:
    """The slots of one request, in order."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self._slots = slots
        self.length = sum(slot.length for slot in slots) + 1
        if self.length > MOST_WORDS:
            largest = max(slots, key=lambda slot: slot.length)
            raise FedtailError(
                f"A secure sum holds up to {MOST_WORDS:,} numbers, and {largest.key} alone "
                f"has {largest.length:,}."
            )

    def encode(self, values: Mapping[Place, Array], sites: int) -> Array:
        """Return one site's vector. A slot that has no values is zero."""
        vector = np.zeros(self.length, WORD)
        for slot, words in self._pieces(vector):
            given = values.get((slot.statistic, slot.key))
            if given is not None:
                _check(slot, given, sites)
                words[:] = _to_words(slot, given.ravel())
        vector[-1] = 1
        return vector

    def decode(self, total: Array, sites: int) -> dict[Place, Array] | None:
        """Return the values in a total of all vectors, or None if its masks have not cancelled."""
        if total[-1] != sites:
            return None
        return {
            (slot.statistic, slot.key): _from_words(slot, words).reshape(slot.shape)
            for slot, words in self._pieces(total)
        }

    def add(self, total: Array, vector: Array, subtract: bool = False) -> None:
        """Add a vector to a total in place, or subtract it, in each slot's own ring."""
        operation = np.subtract if subtract else np.add
        operation(total[-1:], vector[-1:], out=total[-1:])
        pieces = zip(self._pieces(total), self._pieces(vector), strict=True)
        for (slot, left), (_, right) in pieces:
            if slot.words == 1:
                operation(left, right, out=left)
            else:
                _add_with_carry(left, ~right if subtract else right, carry_in=subtract)

    def _pieces(self, vector: Array) -> Iterator[tuple[Slot, Array]]:
        """Yield each slot with a view of its words, as (value, word from the lowest up)."""
        start = 0
        for slot in self._slots:
            yield slot, vector[start : start + slot.length].reshape(-1, slot.words)
            start += slot.length


def _check(slot: Slot, values: Array, sites: int) -> None:
    name = slot.key
    if slot.bits is not None and not np.isfinite(values).all():
        raise UnsummableError(f"its {name} holds NaN or infinity")
    if values.shape != slot.shape:
        raise UnsummableError(f"its {name} does not have the shape that was asked for")
    if slot.bits is not None and (np.abs(values) >= slot.limit(sites)).any():
        raise UnsummableError(
            f"its {name} reaches {slot.limit(sites):.3g}, which is too large for a secure sum"
        )


def _to_words(slot: Slot, values: Array) -> Array:
    if slot.bits is not None:
        values = np.rint(np.ldexp(values.astype(np.float64), slot.bits))
    if slot.paired:
        low, high = np.pad(values.astype("<i8"), (0, len(values) % 2)).reshape(-1, 2).T
        values = low + (high << 32)
    if slot.words == 1:
        return values.astype("<i8").view(WORD)[:, None]
    encoded = (int(value).to_bytes(8 * slot.words, "little", signed=True) for value in values)
    return np.frombuffer(b"".join(encoded), WORD).reshape(-1, slot.words)


def _from_words(slot: Slot, words: Array) -> Array:
    if slot.paired:
        both = words.view("<i8")[:, 0]
        low = both.astype("<i4").astype("<i8")
        values = np.stack([low, (both - low) >> 32], axis=1).ravel()[: math.prod(slot.shape)]
    elif slot.words == 1:
        values = words.view("<i8")
    else:
        integers = [int.from_bytes(value.tobytes(), "little", signed=True) for value in words]
        values = np.array(integers, object)
    if slot.bits is None:
        return values
    return np.asarray(np.ldexp(values.astype(np.float64), -slot.bits))


def _add_with_carry(left: Array, right: Array, carry_in: bool) -> None:
    carry = np.full(len(left), carry_in, WORD)
    for word in range(left.shape[1]):
        partial = left[:, word] + right[:, word]
        left[:, word] = partial + carry
        carry = ((partial < right[:, word]) | (left[:, word] < partial)).astype(WORD)
