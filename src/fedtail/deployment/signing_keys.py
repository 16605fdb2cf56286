"""The key that a site signs with in secure runs. Its connection to the server has another."""

from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
)

from fedtail import files
from fedtail.errors import FedtailError


def make_identity(path: Path) -> Ed25519PrivateKey:
    """Write a key unless there is one, and return it."""
    if not path.exists():
        key = Ed25519PrivateKey.generate()
        content = key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption())
        files.write(path, content)
    return read_identity(path)


def public_line(identity: Ed25519PrivateKey, site: str) -> str:
    """Return the line of a site's `.pub` file that has this key."""
    public = identity.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)
    return f"{public.decode()} {site}\n"


def signing_key_in(path: Path) -> str:
    """Return the signing key in a site's `.pub` file, as a roster lists it."""
    for line in path.read_text(encoding="utf-8-sig").splitlines():
        with suppress(ValueError, UnsupportedAlgorithm):
            key = serialization.load_ssh_public_key(line.strip().encode())
            if isinstance(key, Ed25519PublicKey):
                return key.public_bytes_raw().hex()
    raise FedtailError(
        f"{path} has no signing key, which a secure run needs. The site must run fedtail deploy "
        "key on the file that deploy init --secure wrote."
    )


def read_identity(path: Path) -> Ed25519PrivateKey:
    """Return a site's signing key."""
    key = read_private_key(path)
    if not isinstance(key, Ed25519PrivateKey):
        raise FedtailError(f"{path} is not an OpenSSH Ed25519 private key without a passphrase.")
    return key


def read_private_key(path: Path) -> object:
    """Return the key in a file that fedtail deploy key has written, or None if it is damaged."""
    if not path.exists():
        raise FedtailError(f"There is no key at {path}. Make it with fedtail deploy key.")
    try:
        return serialization.load_ssh_private_key(path.read_bytes(), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        return None
