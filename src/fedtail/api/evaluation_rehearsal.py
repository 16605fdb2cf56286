"""`fedtail deploy evaluate --data`: an evaluation with a real server and sites on this machine."""

import shutil
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tomlkit

from fedtail import files
from fedtail.api import deploy
from fedtail.api.approving import Approval
from fedtail.api.evaluating import (
    carry_out,
    checked_models,
    file_of,
    opened_server,
    stage,
    unused_folder,
)
from fedtail.api.joining import make_key
from fedtail.api.local_sites import LocalSites
from fedtail.api.site_keys import admit_keys
from fedtail.config.deployment_options import Address, read_site
from fedtail.data.read import sources
from fedtail.deployment.evaluating.server import Evaluated
from fedtail.deployment.hosting import scaffold
from fedtail.deployment.hosting.environment import HOST, free_port, require_flower
from fedtail.errors import FedtailError, RunStoppedError
from fedtail.report.formats.terminal import ProgressBar
from fedtail.serving.opening import load
from fedtail.store import run_folder
from fedtail.store.run_folder import REHEARSAL

#: The file that marks a folder as one that the next try may delete.
_MARK = "evaluation-rehearsal"


def rehearse(
    models: Sequence[Path],
    data: str,
    reading: Mapping[str, str],
    out: Path | None,
    no_secure: bool,
    timeout: str | None,
    trust_code: bool,
) -> Evaluated:
    """Evaluate on loopback, with a real site for each of the data's own. No row is copied.

    `reading` may have the `label`, the `client_column` and the `group_column`.
    """
    require_flower()
    folder, source = unused_folder(out, Path()), sources.locate(data)
    run_folder.check_outside(folder, [source])
    checked_models(models)
    work, address = folder / REHEARSAL, Address(HOST, free_port())
    with LocalSites() as sites, ProgressBar() as monitor:
        paths = _rehearsal_sites(models, source, reading, work, address, no_secure, trust_code)
        staged = stage(models, work, folder, timeout=timeout)
        for path in paths:
            _edit(path, code=list(staged.plan.code))
            # Whoever rehearses owns every site, and so approves for all of them.
            Approval.of(path, folder / scaffold.ROSTER_FILE).pin()
        with opened_server(staged, address, monitor) as link:
            ended = RunStoppedError(f"A site's process has ended. Its log is under {work}.")
            sites.start(paths, when_ended=partial(link.fail, ended))
            return carry_out(staged, link, monitor)


def _rehearsal_sites(
    models: Sequence[Path],
    source: str,
    reading: Mapping[str, str],
    work: Path,
    address: Address,
    no_secure: bool,
    trust_code: bool,
) -> list[Path]:
    """Make a deployment in `work` whose sites are admitted, and return their files."""
    opened = [load(path, trust_code=trust_code) for path in models]
    stated = {**opened[0]._metadata.reading, **reading}
    found = [model._read(source, reading, labelled=True) for model in opened]
    if not found[0].sites:
        raise FedtailError(f"{source} has no sites. Name their column with --client-column.")
    if work.exists() and not (work / _MARK).exists():
        raise FedtailError(f"{work} is not the rehearsal of an evaluation. Choose another --out.")
    shutil.rmtree(work, ignore_errors=True)
    files.make_folder(work.parent)
    files.make_folder(work)
    files.write(work / _MARK, "")
    options: dict[str, Any] = {
        name: stated[name] for name in ("label", "group_column") if name in stated
    }
    options |= {"out": str(work), "secure": not no_secure}
    deploy.init(None, options, {"sites": found[0].sites}, str(address))
    paths = sorted((work / scaffold.SITE_FILES).resolve().glob("*.toml"))
    admit_keys(work, [make_key(path)[0] for path in paths], None)
    renames = [item for model in opened for item in model._metadata.reading.get("rename", ())]
    entries = {"data": source, "shares_data": True, "rename": list(dict.fromkeys(renames))}
    if "client_column" in stated:
        entries["client_column"] = stated["client_column"]
    for path in paths:
        _edit(path, **entries)
        for position, model in enumerate(models):
            _give_training_record(model, Path(read_site(path).out, f"training-{position + 1}"))
    return paths


def _edit(site_file: Path, **entries: Any) -> None:
    text = tomlkit.parse(site_file.read_text(encoding="utf-8"))
    text.update(entries)
    files.write(site_file, tomlkit.dumps(text))


def _give_training_record(model: Path, folder: Path) -> None:
    """Give a rehearsal's site what a real one keeps of a run: the model, and its rows' hashes."""
    run = file_of(model).parent
    of_rehearsal = run.glob(f"{REHEARSAL}/{scaffold.SITE_FILES}/*/*/{run_folder.TRAINING_HASHES}")
    kept = [*run.glob(run_folder.TRAINING_HASHES), *run.glob(run_folder.ADAPTATION_HASHES)]
    kept += of_rehearsal
    if kept:
        files.make_folder(folder.parent)
        files.make_folder(folder)
        files.write(folder / run_folder.MODEL, file_of(model).read_bytes())
        with files.replacing(folder / run_folder.TRAINING_HASHES) as stream:
            np.save(stream, np.concatenate([np.load(path) for path in kept]))
