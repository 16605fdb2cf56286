"""`site_offsets.json`: the offsets of the sites whose rows are on this machine.

Offsets tell how common each class is at a site. So they are in a file to keep, like the
predictions, and not in the run's model file or summary, which get passed around.
"""

from collections.abc import Mapping
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from fedtail import files, migrate
from fedtail.errors import FedtailError
from fedtail.scoring.calibration.recalibration import Recalibration
from fedtail.store.run_folder import SITE_OFFSETS, read_record

_BY_SITE = TypeAdapter(dict[str, Recalibration])


def write_offsets(folder: Path, by_site: Mapping[str, Recalibration]) -> None:
    """Replace the folder's file."""
    sites = {site: {"offsets": change.offsets} for site, change in by_site.items()}
    files.write_json(folder / SITE_OFFSETS, {"format": migrate.FORMAT, "sites": sites})


def read_offsets(folder: Path, site: str) -> Recalibration | None:
    """Return a site's offsets, or None if the folder has none for it."""
    path = folder / SITE_OFFSETS
    if not path.is_file():
        return None
    try:
        return _BY_SITE.validate_python(read_record(path, ["sites"])["sites"]).get(site)
    except ValidationError as error:
        raise FedtailError(f"{path} is damaged: {error.errors()[0]['msg']}.") from None
