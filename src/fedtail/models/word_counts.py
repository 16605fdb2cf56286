"""A text's words, counted in buckets by their hashes, so that no vocabulary is kept or shared."""

from collections.abc import Sequence

import numpy as np

from fedtail.data.dataset import Array

USUAL_WORD_BUCKETS = 2048


def word_counts(texts: Sequence[str], buckets: int) -> Array:
    """Return for each text a vector of length one, with the root of each bucket's count.

    A word's hash also gives it a sign, so that words in one bucket do not all add up.
    """
    from sklearn.feature_extraction.text import HashingVectorizer
    from sklearn.preprocessing import normalize

    hashing = HashingVectorizer(
        n_features=buckets, norm=None, strip_accents="unicode", dtype=np.float32
    )
    counts = hashing.transform(texts)
    counts.data = np.sign(counts.data) * np.sqrt(np.abs(counts.data))
    vectors: Array = normalize(counts).toarray()
    return vectors
