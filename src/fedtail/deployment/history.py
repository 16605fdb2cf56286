"""The runs that a deployment has served, and whose data each holds. This imports no torch."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fedtail import files
from fedtail.deployment import records
from fedtail.migrate import FORMAT
from fedtail.report.formats.markup import escaped
from fedtail.store import run_folder
from fedtail.store.revocations import add_revocation, revocation_sentence, revocations

#: In a run's folder: what the sites told the server.
SETUP_RECORD = "deployment.json"
#: In a deployment's folder: each run folder's absolute path, with the sites that the run had.
_RUNS = "runs.json"


@dataclass(frozen=True)
class PastRun:
    """A run that a deployment's server has begun."""

    folder: Path
    #: The sites that it was begun with.
    sites: list[str]

    @property
    def status(self) -> str | None:
        """The status in its summary. None if its folder has gone, or it has none yet."""
        status: str | None = _stored(self.folder / run_folder.SUMMARY).get("status")
        return status

    @property
    def holds_data(self) -> bool:
        """Whether sites have sent it sums. That is assumed of a folder that has been moved."""
        return self.status is not None or not self.folder.exists()

    @property
    def day(self) -> str:
        """The day on which its summary was last written, which for an ended run is its last."""
        written = (self.folder / run_folder.SUMMARY).stat().st_mtime
        return _stored(self.folder / SETUP_RECORD).get("ended") or _day_of(written)


def remember_run(deployment: Path, folder: Path, sites: tuple[str, ...]) -> None:
    """Add a run to the deployment's list, or move it to the end. One with data keeps its sites."""
    listed = _stored(deployment / _RUNS).get("runs", {})
    path = str(folder.resolve())
    earlier = listed.pop(path, None)
    has_begun = earlier is not None and (folder / run_folder.SUMMARY).exists()
    listed[path] = earlier if has_begun else list(sites)
    files.write_json(deployment / _RUNS, {"format": FORMAT, "runs": listed})


def past_runs(deployment: Path) -> list[PastRun]:
    """Return the listed runs, the latest last, after any others in the deployment's folder."""
    stored = _stored(deployment / _RUNS).get("runs", {})
    listed = {Path(path): sites for path, sites in stored.items()}
    inside = sorted(path.parent.resolve() for path in deployment.glob(f"*/{SETUP_RECORD}"))
    folders = [*(folder for folder in inside if folder not in listed), *listed]
    return [PastRun(folder, _sites_in(folder) or listed.get(folder, [])) for folder in folders]


def mark_revoked(run: PastRun, site: str) -> None:
    """Record in a run's folder, and on any model card there, that one of its sites is revoked."""
    if not run.folder.exists() or site in revocations(run.folder):
        return
    add_revocation(run.folder, site, records.today())
    card = run.folder / run_folder.CARD
    if card.exists():
        title, rest = card.read_text(encoding="utf-8").split("\n\n", 1)
        warning = escaped(revocation_sentence(site, records.today()))
        files.write(card, f"{title}\n\n{warning}\n\n{rest}")


def _sites_in(folder: Path) -> list[str]:
    record = _stored(folder / SETUP_RECORD)
    return list(record.get("sizes") or record.get("counts") or ())


def _stored(path: Path) -> dict[str, Any]:
    return run_folder.read_record(path, []) if path.is_file() else {}


def _day_of(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).date().isoformat()
