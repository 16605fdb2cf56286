"""The entry and the folder name that a run gets from its spec."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fedtail import files
from fedtail.config.options import essential
from fedtail.errors import FedtailError
from fedtail.runs.spec import RunSpec
from fedtail.runs.used_options import used_options
from fedtail.store.manifest import Entry, Manifest


def entry_for(spec: RunSpec) -> Entry:
    """Return a run's entry in a comparison."""
    settings = _settings(spec)
    data = _data_identity(spec)
    code = spec.fingerprints
    name = _name(spec.label, settings, data, code)
    return Entry(
        label=spec.label,
        method=spec.typed,
        seed=spec.config.seed,
        settings=settings,
        data=data,
        code=code,
        path=f"runs/{name}/seed-{spec.config.seed}",
    )


def variant_name(spec: RunSpec) -> str:
    """Return the name that a run's folder shares with those of its other seeds."""
    return _name(spec.label, _settings(spec), _data_identity(spec), spec.fingerprints)


def common_cycle(earlier: Manifest, specs: Iterable[RunSpec]) -> int:
    """Return the least common multiple of all the methods' periods, earlier ones included."""
    return math.lcm(earlier.cycle, *(spec.method.cycle for spec in specs))


def _name(label: str, settings: dict[str, Any], data: str, code: dict[str, str]) -> str:
    """Return a name made from all that decides a result, so that edited code gets a new one."""
    # Options that are not set stay out, so that adding an option to fedtail renames no folder.
    deciding = essential(settings)
    given = {key: value for key, value in deciding.items() if value not in (None, [])}
    identity = files.digest({"label": label, "options": given, "data": data, "code": code})
    return f"{files.slug(label)}-{identity[:10]}"


def _settings(spec: RunSpec) -> dict[str, Any]:
    """Return the options that a run uses, apart from the seed."""
    used = used_options(spec.config, spec.method)
    return {key: value for key, value in used.items() if key != "seed"}


def _data_identity(spec: RunSpec) -> str:
    """Return a digest of the data, and of its split file if it has one."""
    identity = spec.dataset.fingerprint
    if spec.config.data.split_file:
        identity += _file_digest(Path(spec.config.data.split_file))
    return identity


def _file_digest(path: Path) -> str:
    try:
        return files.file_digest(path)[:16]
    except OSError as error:
        raise FedtailError(f"Cannot read the split file {path}: {error.strerror}.") from None
