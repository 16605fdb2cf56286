"""Hashed word counts of free text, which need no shared vocabulary.

The counts keep rare terms that a small encoder blurs. Each word is hashed to one of 2,048 buckets.
`data.word_buckets` sets up to 8,192, and 0 leaves the counts out. Single letters and digits count
as words. Scripts without spaces, such as Chinese, Japanese and Thai, give their characters and each
pair of neighbouring characters.

Hashing does not make the counts anonymous: anyone can test a guessed word against the buckets.
"""

import unicodedata
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from fedtail.data.dataset import Array

USUAL_WORD_BUCKETS = 2048

#: The accents of Latin, Greek and Cyrillic letters. In other scripts, such marks are vowels.
_ACCENTS = dict.fromkeys(range(0x300, 0x370))
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"


def word_counts(texts: Sequence[str], buckets: int, all_words: bool = True) -> Array:
    """Return for each text a vector of length one, with the root of each bucket's count.

    A word's hash also gives it a sign, so that words in one bucket do not all add up. Without
    `all_words`, a word is a run of two or more letters and digits, as in scikit-learn.
    """
    from sklearn.feature_extraction.text import HashingVectorizer
    from sklearn.preprocessing import normalize

    splitting = {"analyzer": words_of} if all_words else {"strip_accents": "unicode"}
    hashing = HashingVectorizer(n_features=buckets, norm=None, dtype=np.float32, **splitting)
    counts = hashing.transform(texts)
    counts.data = np.sign(counts.data) * np.sqrt(np.abs(counts.data))
    vectors: Array = normalize(counts).toarray()
    return vectors


def words_of(text: str) -> list[str]:
    """Return a text's words, in lower case and without accents. The B of hepatitis B is one.

    A script that is written without spaces gives its characters, and each pair of neighbours.
    """
    decomposed = unicodedata.normalize("NFKD", text).lower()
    plain = unicodedata.normalize("NFC", decomposed.translate(_ACCENTS))
    words = []
    for unspaced, word in _word_pattern().findall(plain):
        if word:
            words.append(word)
        else:
            words += [*unspaced, *map("".join, pairwise(unspaced))]
    return words


@cache
def _word_pattern() -> Any:
    # Python's own `re` knows no scripts, and ends a Hindi word at each vowel sign.
    import regex

    return regex.compile(rf"({_UNSPACED}+)|([\w--{_UNSPACED}]+)", regex.VERSION1)
