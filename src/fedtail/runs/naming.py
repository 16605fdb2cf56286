"""The entry and the folder name that a run gets from its spec."""

import math
from collections.abc import Iterable
from pathlib import Path

from fedtail import files
from fedtail.config.options import essential
from fedtail.errors import FedtailError
from fedtail.runs.spec import RunSpec
from fedtail.store.manifest import Entry, Manifest


def entry_for(spec: RunSpec) -> Entry:
    """A run's folder is named by all that decides its result, so edited code gets a new one."""
    settings = spec.config.flat()
    seed, data = settings.pop("seed"), spec.dataset.fingerprint
    if split_file := settings["data.split_file"]:
        data += _file_digest(Path(split_file))
    code = spec.fingerprints
    # Options that are not set stay out, so that a release which adds one finds the same folders.
    given = {key: value for key, value in essential(settings).items() if value not in (None, [])}
    identity = files.digest([spec.label, given, data, code])
    name = f"{files.slug(spec.label)}-{identity[:10]}"
    return Entry(
        label=spec.label,
        method=spec.typed,
        seed=seed,
        settings=settings,
        data=data,
        code=code,
        path=f"runs/{name}/seed-{seed}",
    )


def common_cycle(earlier: Manifest, specs: Iterable[RunSpec]) -> int:
    return math.lcm(earlier.cycle, *(spec.method.cycle for spec in specs))


def _file_digest(path: Path) -> str:
    try:
        return files.file_digest(path)[:16]
    except OSError as error:
        raise FedtailError(f"Cannot read the split file {path}: {error.strerror}.") from None
