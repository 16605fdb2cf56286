"""The keys that a server has admitted, as files in its folder."""

from contextlib import suppress
from pathlib import Path

from fedtail import files
from fedtail.deployment.hosting.credentials import PublicKey, read_public_key
from fedtail.deployment.hosting.scaffold import KEYS, new_stem
from fedtail.errors import FedtailError


def admitted(folder: Path) -> dict[PublicKey, Path]:
    """Return a deployment's admitted keys, with their files."""
    keys = {}
    for path in sorted((folder / KEYS).glob("*.pub")):
        # It may be revoked at this very moment.
        with suppress(FileNotFoundError):
            keys[read_public_key(path)] = path
    return keys


def admit(folder: Path, key: PublicKey) -> None:
    """Store a site's key, in place of any that it had."""
    keys = admitted(folder)
    for other in keys:
        if other.key == key.key and other.site != key.site:
            raise FedtailError(f"That key is already {other.site}'s. Each site needs its own.")
    earlier_files = [path for other, path in keys.items() if other.site == key.site]
    if earlier_files:
        target = earlier_files[0]
    else:
        stem = new_stem(key.site, [path.stem for path in keys.values()])
        target = folder / KEYS / f"{stem}.pub"
    target.parent.mkdir(exist_ok=True)
    files.write(target, key.line, shared=True)


def revoke(folder: Path, site: str) -> None:
    """Delete a site's key, if it has one."""
    for key, path in admitted(folder).items():
        if key.site == site:
            path.unlink()
