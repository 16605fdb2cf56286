"""The protocol of the masks, which uses only primitives of the `cryptography` package.

- Each site has an Ed25519 signing key. The plan lists those keys, and each site approves the plan's
  SHA-256.
- Whenever a run starts or resumes, each site offers a fresh X25519 key. It signs that key together
  with the protocol's version, the hash of all signing keys, a hash of the run's terms and plan, and
  its own name. It checks all the offers, and that its own is among them.
- For each request, each pair of sites derives a key by HKDF-SHA256. The salt is a hash of the
  offers. The info is a counter, both names and a hash of the whole request. The pair's mask is that
  key's ChaCha20 stream.
- The site with the lower name adds the mask and the other subtracts it. So the masks cancel in a
  total over all sites, and in no smaller one.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedtail.data.dataset import Array
from fedtail.errors import RefusalError
from fedtail.privacy.fixed_point import Layout
from fedtail.privacy.key_roster import FEWEST_SITES, KeyRoster
from fedtail.privacy.keystream import random_words

_VERSION = "fedtail secure sums 1"


@dataclass(frozen=True)
class Offer:
    """A site's public key for one session, and its signature, in hexadecimal."""

    site: str
    key: str
    signature: str


@dataclass(frozen=True)
class Member:
    """One site, with its private key for a session and what that session is about."""

    name: str
    key: X25519PrivateKey
    roster: KeyRoster
    #: A hash of the run's terms.
    terms: str

    @property
    def public_key(self) -> str:
        return self.key.public_key().public_bytes_raw().hex()

    def offer(self, identity: Ed25519PrivateKey) -> Offer:
        """Return the site's signed offer."""
        signature = identity.sign(self.signed_text(self.name, self.public_key))
        return Offer(self.name, self.public_key, signature.hex())

    def signed_text(self, site: str, key: str) -> bytes:
        """Return what a site that agrees with this one has signed."""
        return framed(_VERSION, self.roster.digest, self.terms, site, key)


class Session:
    """One site's secrets with each of the others, once it has checked all their offers."""

    def __init__(self, member: Member, offers: Sequence[Offer]) -> None:
        _check_offers(member, offers)
        self.name = member.name
        self.sites = sorted(member.roster.keys)
        ordered = sorted(offers, key=lambda offer: offer.site)
        texts = (text for offer in ordered for text in (offer.site, offer.key))
        self.id = hashlib.sha256(framed(*texts)).digest()
        self._secrets = {
            offer.site: member.key.exchange(
                X25519PublicKey.from_public_bytes(bytes.fromhex(offer.key))
            )
            for offer in ordered
            if offer.site != member.name
        }

    def mask(self, vector: Array, layout: Layout, counter: int, request_hash: str) -> None:
        """Mask the site's vector in place. A counter must never serve for two vectors."""
        for peer, secret in self._secrets.items():
            lower, higher = sorted([self.name, peer])
            info = framed(str(counter), lower, higher, request_hash)
            mask = random_words(derived_key(secret, self.id, info), len(vector))
            layout.add(vector, mask, subtract=self.name == higher)


def derived_key(secret: bytes, salt: bytes, info: bytes) -> bytes:
    """Return a key of 32 bytes, by HKDF with SHA-256."""
    return HKDF(SHA256(), 32, salt, info).derive(secret)


def framed(*texts: str) -> bytes:
    """Return texts in UTF-8, each after its length, so that no two lists give the same bytes."""
    encoded = [text.encode() for text in texts]
    return b"".join(len(text).to_bytes(4, "big") + text for text in encoded)


def _check_offers(member: Member, offers: Sequence[Offer]) -> None:
    keys = member.roster.keys
    if len(keys) < FEWEST_SITES:
        raise RefusalError(f"a secure sum needs {FEWEST_SITES} sites, and there are {len(keys)}")
    if sorted(offer.site for offer in offers) != sorted(keys):
        raise RefusalError("it takes part only in totals over every site of its roster")
    for offer in offers:
        signer = Ed25519PublicKey.from_public_bytes(bytes.fromhex(keys[offer.site]))
        try:
            signer.verify(bytes.fromhex(offer.signature), member.signed_text(offer.site, offer.key))
        except (InvalidSignature, ValueError):
            raise RefusalError(
                f"the key given for {offer.site} is not signed by that site for this run"
            ) from None
        if offer.site == member.name and offer.key != member.public_key:
            raise RefusalError("the request is from a session that it has left")
