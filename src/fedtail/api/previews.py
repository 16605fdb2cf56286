"""Looking before training: the partition, a draft schema, and a comparison's runs and cost."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedtail import files
from fedtail.analysis.standings import describe
from fedtail.api import planning
from fedtail.api.given_options import read_options
from fedtail.data.declaring import draft_text
from fedtail.data.split.census import PartitionDescription
from fedtail.data.split.split_file import split_text
from fedtail.errors import FedtailError
from fedtail.events import full_texts
from fedtail.report.tables.table import Table, count, duration
from fedtail.runs.compare import plan
from fedtail.runs.prepare import findings_in, side_by_side, split_for, split_notices
from fedtail.runs.shared_inputs import drafted_schema
from fedtail.runs.timing import TimeEstimator
from fedtail.store.manifest import varying
from fedtail.store.run_folder import SPLIT


def partition(
    config: str | Path | None, options: Mapping[str, Any]
) -> tuple[PartitionDescription, list[str]]:
    """Return the split's description and notices. `out` is a file or folder to write it to."""
    given = read_options(config, options)
    spec = planning.one_spec(given.without_methods(), "partition")
    split = split_for(spec)
    if "out" in given.explicit and given.out:
        path = given.out if given.out.suffix.lower() == ".csv" else given.out / SPLIT
        _write_new(path, split_text(split))
    census = replace(split.census, group_shares=spec.config.scoring.group_shares)
    return census.describe(), full_texts([*split_notices(spec, split), *findings_in(spec, split)])


def draft_schema(config: str | Path | None, options: Mapping[str, Any]) -> Path:
    """Write a schema that suits the data, for people to review, and return its path."""
    given = read_options(config, options)
    text = draft_text(drafted_schema(planning.one_spec(given.without_methods(), "schema").source))
    path = given.out if "out" in given.explicit and given.out else Path("schema.toml")
    _write_new(path, text)
    return path


def _write_new(path: Path, text: str) -> None:
    if path.exists() and path.read_bytes() != text.encode():
        raise FedtailError(f"{path} exists and holds something else. Choose another --out.")
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write(path, text)


def dry_run(config: str | Path | None, options: Mapping[str, Any]) -> Table:
    """Return the runs that `compare` would do, and their time as judged from a short trial."""
    given = read_options(config, options)
    specs, folder, select = planning.comparison(given)
    planned = plan(specs, folder, select)
    pending = [entry.variant for entry, _ in planned.pending()]
    varied = varying([entry.settings for entry, _ in planned.runs])
    variants = {entry.variant: (entry, spec) for entry, spec in planned.runs}
    estimator = TimeEstimator()
    rows = []
    total = 0.0
    for variant, (entry, spec) in variants.items():
        seeds = [str(other.seed) for other, _ in planned.runs if other.variant == variant]
        left = pending.count(variant)
        seconds = left * estimator.seconds(spec) if left else 0.0
        total += seconds
        settings = describe(
            {key: entry.settings[key] for key in varied if entry.settings.get(key) is not None}
        )
        rows.append([entry.label, settings, ",".join(seeds), str(left), duration(seconds)])
    width = side_by_side(specs[0])
    note = (
        f"{count(len(planned.runs), 'run')}, {len(pending):,} to do: about "
        f"{duration(total / width)} with {count(width, 'worker')}, judged from a short trial."
    )
    header = ["Method", "Settings", "Seeds", "To do", "One worker"]
    return Table("runs", f"Runs for {planned.folder}", header, rows, [note], names=3)
