"""Random words from a key, for masks and for noise."""

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher
from cryptography.hazmat.primitives.ciphers.algorithms import ChaCha20

from fedtail.data.dataset import Array
from fedtail.privacy.fixed_point import FRACTION_BITS, WORD


def random_words(key: bytes, count: int) -> Array:
    """Return the start of a key's ChaCha20 stream. The nonce is zero, so a key serves only once."""
    stream = Cipher(ChaCha20(key, bytes(16)), mode=None).encryptor()
    return np.frombuffer(stream.update(bytes(count * WORD.itemsize)), WORD)


def with_noise(values: Array, deviations: Array, key: bytes) -> Array:
    """Return a vector plus Gaussian noise, rounded so that its last digits say nothing of it."""
    from scipy.special import ndtri

    words = random_words(key, len(values))
    signs = np.where(words & 1, 1.0, -1.0)
    # The lower tail is where floats are finest, so that draws reach nine deviations.
    lower_tail = ((words >> 1).astype(np.float64) + 0.5) / 2.0**64
    noisy = values + deviations * signs * ndtri(lower_tail)
    return np.asarray(np.ldexp(np.rint(np.ldexp(noisy, FRACTION_BITS)), -FRACTION_BITS))
