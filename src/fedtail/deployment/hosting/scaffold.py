"""Writing a Flower app, and a configuration for each site."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from fedtail import files
from fedtail.config.deployment_options import ServerOptions
from fedtail.config.schema import FORMAT
from fedtail.errors import FedtailError

APP = "app"
SITE_FILES = "sites"
PACKAGE = "fedtail_app"
CONFIG = "config.toml"

_MODULES = {
    "__init__.py": '"""A fedtail run as a Flower app."""\n',
    "server.py": (
        "from pathlib import Path\n\nfrom fedtail.flower import server_app\n\n"
        f'app = server_app(Path(__file__).with_name("{CONFIG}"))\n'
    ),
    "client.py": "from fedtail.flower import client_app\n\napp = client_app()\n",
}
_SITE_HELP = """\
# This file stays at the site. Relative paths start from its folder.
#   data:  the site's own table, folder or .npz file
#   out:   where it keeps its state, its predictions and the log of what it sent
#   allow: what may leave besides the model, sizes, summaries for scaling and confusion counts.
#          A run does without "score histograms" and other optional items that a site removes.
#   rename, missing, map, rescale: optional lists that mend this site's table as it is read
#   code:  parts and models from outside fedtail that the server may ask it to load
"""


def site_slugs(names: tuple[str, ...]) -> dict[str, str]:
    """Return a file name for each site. Names that would share one are numbered."""
    slugs = [files.slug(name).lower() for name in names]
    return {
        name: slug if slugs.count(slug) == 1 else f"{slug}.{index}"
        for index, (name, slug) in enumerate(zip(names, slugs, strict=True))
    }


def deployment_files(
    config: str, options: ServerOptions, out: str, sites: Mapping[str, Mapping[str, Any]]
) -> dict[Path, str]:
    """Return each file's relative path and text. `config` is the run's configuration as text."""
    run_config = {
        "out": out,
        "sites": json.dumps(options.sites, ensure_ascii=False),
        "timeout": options.timeout,
        "min-sites": options.min_sites or 0,
    }
    project = {
        "build-system": {"requires": ["hatchling"], "build-backend": "hatchling.build"},
        "project": {
            "name": "fedtail-app",
            "version": "1.0.0",
            "description": "A fedtail run",
            "dependencies": [],
        },
        "tool": {
            "hatch": {"build": {"targets": {"wheel": {"packages": ["."]}}}},
            "flwr": {
                "app": {
                    "publisher": "fedtail",
                    "components": {
                        "serverapp": f"{PACKAGE}.server:app",
                        "clientapp": f"{PACKAGE}.client:app",
                    },
                    "config": run_config,
                }
            },
        },
    }
    texts = {Path(APP, PACKAGE, name): text for name, text in (_MODULES | {CONFIG: config}).items()}
    texts[Path(APP, "pyproject.toml")] = tomli_w.dumps(project)
    for name, slug in site_slugs(options.sites).items():
        site = {"format": FORMAT, "name": name, "data": f"{slug}.csv", "out": slug, **sites[name]}
        texts[Path(SITE_FILES, f"{slug}.toml")] = _SITE_HELP + tomli_w.dumps(site)
    return texts


def write_files(folder: Path, texts: Mapping[Path, str], replace: bool = False) -> None:
    """Write the files. Without `replace`, write none if one of them exists with other content."""
    if not replace:
        for path, text in texts.items():
            target = folder / path
            if target.exists() and target.read_bytes() != text.encode():
                raise FedtailError(
                    f"{target} exists and holds something else. Choose another --out."
                )
    for path, text in texts.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        files.write(folder / path, text)
