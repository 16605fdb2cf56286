"""A checksum inside a stored file, so that a damaged one is refused and never silently used."""

import hashlib
import re

_LABEL = "fedtail-sha256:"
#: What a file holds in its checksum's place until it is `sealed`.
BLANK = _LABEL + "0" * 64
_STATED = re.compile(_LABEL.encode() + rb"([0-9a-f]{64})")


def sealed(content: bytes) -> bytes:
    """Return the content with its first `BLANK` replaced by the hash of all of it."""
    checksum = _LABEL + hashlib.sha256(content).hexdigest()
    return content.replace(BLANK.encode(), checksum.encode(), 1)


def is_stated(content: bytes) -> bool:
    """Return whether the content holds a checksum."""
    return _STATED.search(content) is not None


def check(content: bytes) -> None:
    """Raise ValueError unless the content is as it was `sealed`."""
    stated = _STATED.search(content)
    if stated is not None:
        whole = memoryview(content)
        found = hashlib.sha256(whole[: stated.start()])
        found.update(BLANK.encode())
        found.update(whole[stated.end() :])
        if found.hexdigest().encode() == stated[1]:
            return
    raise ValueError("its content does not match its checksum")
