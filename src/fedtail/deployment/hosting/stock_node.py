"""A site on Flower's own SuperNode, for versions of Flower whose private code is not tested."""

import shutil
import time
from pathlib import Path
from typing import NoReturn

import tomli_w

from fedtail import files
from fedtail.config.deployment_options import read_site
from fedtail.deployment.hosting import vetting
from fedtail.deployment.hosting.processes import HOST, Programs, free_port
from fedtail.deployment.records import log

_NAME = "supernode"
_RESTART_SECONDS = 10
#: Python runs this first in each of Flower's processes.
_GUARD = f"import {vetting.__name__}\n{vetting.__name__}.guard_imports()\n"


def run_stock_node(path: Path) -> NoReturn:
    """Keep a SuperNode running until the process is stopped. It imports no foreign app."""
    site = read_site(path)
    work = Path(site.out, _NAME)
    files.make_folder(work)
    files.write(work / "sitecustomize.py", _GUARD)
    files.write(work / "node.toml", tomli_w.dumps({"site": str(path.resolve())}))
    flags = [
        f"--superlink={site.server}",
        f"--host={HOST}",
        f"--auth-supernode-private-key={site.key}",
        "--node-config=node.toml",
    ]
    if site.authority is not None:
        files.write(work / "authority.crt", site.authority)
        flags.append("--root-certificates=authority.crt")
    # Compiled files in an app's folder would count as foreign.
    settings = {"PYTHONDONTWRITEBYTECODE": "1"}
    with Programs(work, settings, first_on_path=work) as programs:
        programs.end_leftovers()
        while True:
            shutil.rmtree(programs.flower_home, ignore_errors=True)
            programs.start(_NAME, "flower-supernode", *flags, f"--port={free_port()}").wait()
            log(Path(site.out), f"Restarting the SuperNode. See {programs.log(_NAME)}.")
            time.sleep(_RESTART_SECONDS)
