"""Random generators that depend only on the seed and on what they are for.

No generator is carried from one round to the next, so a checkpoint holds no random state and it
does not matter which process trains a client.
"""

import hashlib

import numpy as np


def derive(seed: int, *purpose: str | int) -> int:
    """A 63-bit seed for one purpose, such as `("order", round, client)`."""
    # A client's name in other letters is the same client.
    text = "\x1f".join(map(str, (seed, *purpose))).casefold()
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


def generator(seed: int, *purpose: str | int) -> np.random.Generator:
    """A fresh generator for one purpose."""
    return np.random.Generator(np.random.PCG64(derive(seed, *purpose)))
