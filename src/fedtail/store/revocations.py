"""`revoked.json`: the sites that were revoked after a run had used their data."""

import json
from pathlib import Path

from fedtail import files

_REVOKED = "revoked.json"


def revocations(folder: Path) -> dict[str, str]:
    """Return the day on which each of a run's sites was revoked, for those that were."""
    path = folder / _REVOKED
    days: dict[str, str] = json.loads(path.read_bytes()) if path.exists() else {}
    return days


def add_revocation(folder: Path, site: str, day: str) -> None:
    """Record that a site was revoked."""
    files.write_json(folder / _REVOKED, revocations(folder) | {site: day})


def revocation_sentence(site: str, day: str) -> str:
    """Return what a model card says of a revoked site."""
    return (
        f"Warning: {site} was revoked on {day}, and this model holds its data. To honour a "
        "withdrawal, delete the model and its copies, and train again."
    )
