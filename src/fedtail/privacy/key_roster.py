"""The sites of a secure run, each with the public key that it signs with."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Self

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic import StringConstraints, TypeAdapter

from fedtail.errors import CannotMaskError

#: With two sites, each could take its own share from a total and find the other's.
FEWEST_SITES = 3
#: Every pair of sites shares a mask, so the work grows with the square of their number.
MOST_SITES = 200

_KEYS = TypeAdapter(dict[str, Annotated[str, StringConstraints(pattern="^[0-9a-f]{64}$")]])


@dataclass(frozen=True)
class KeyRoster:
    #: Each site's Ed25519 key in hexadecimal, by its name.
    keys: Mapping[str, str]

    @classmethod
    def parse(cls, text: str) -> Self:
        """Return the roster that has this `text`, or raise ValueError."""
        return cls(_KEYS.validate_json(text))

    @property
    def text(self) -> str:
        return json.dumps(dict(self.keys), sort_keys=True, indent=1, ensure_ascii=False) + "\n"

    @property
    def digest(self) -> str:
        """The SHA-256 of its text, which each site pins."""
        return hashlib.sha256(self.text.encode()).hexdigest()


def check_cohort(sites: int) -> None:
    """Refuse a secure run with too few sites, or too many."""
    if not FEWEST_SITES <= sites <= MOST_SITES:
        raise CannotMaskError(
            f"--secure needs from {FEWEST_SITES} to {MOST_SITES} sites with training samples, and "
            f"this run has {sites:,}."
        )


def public_text(identity: Ed25519PrivateKey) -> str:
    """Return a site's key as a roster lists it."""
    return identity.public_key().public_bytes_raw().hex()
