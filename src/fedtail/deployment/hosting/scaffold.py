"""A deployment's folder: its Flower app, and a file for each site.

| In `deployment` | Contents |
|---|---|
| `app`, `server.toml` | The run's options, and the server's address |
| `sites`, `keys` | The files to send to the sites, and their admitted public keys |
| `roster.json`, `data_protection.html` | The plan, and the same plan in words |
| `tls` | The certificates, and `server.key`, which is the one secret |
| `runs.json` | Each run's folder and sites, for `deploy status` and `deploy revoke` |
| `run` | The model, its last checkpoint, its scores and its logs |
| `server` | The lock that keeps a second server out. Messages are held only in memory |

`split.csv` and `predictions.csv` stay at the sites. `deploy revoke` marks the model card of each
run that holds the revoked site's data.

Given `--data` and `--client-column` in place of `--site`, `deploy init` takes the sites from a
sample table, and the plan then names that table's columns.
"""

import itertools
import json
import textwrap
import tomllib
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import tomli_w

from fedtail import files, migrate
from fedtail.config.deployment_options import Address, ServerOptions, read_site
from fedtail.deployment.hosting.vetting import COMPONENTS, CONFIG, MODULES, PROJECT
from fedtail.errors import FedtailError
from fedtail.migrate import FORMAT, SITE_FORMAT

APP, SITE_FILES, KEYS, TLS, RUN = "app", "sites", "keys", "tls", "run"
SERVER_FILE, ROSTER_FILE = "server.toml", "roster.json"
_LONGEST_STEM = 48
_HEADER = "This file stays at the site. Relative paths start from its folder."
#: The comment above each key of a site's file.
_HELP = {
    "data": "The site's own table, folder or .npz file.",
    "out": "Where it keeps its state, the log of what it sent, and each run's model and report.",
    "label": "It refuses a run that predicts another column.",
    "columns": "The only columns that a run may learn from. fedtail deploy check lists them all.",
    "text": "Columns of free text. A run may encode them here or ignore them, and nothing else.",
    "label_separator": "The mark between the names in a cell of the label's column.",
    "min_count": "Classes and categories with fewer samples are left out, and so is any item "
    "that could show fewer. Held-out samples of a class that are fewer go to training.",
    "plan": "The hash of the one plan that it takes part in. fedtail deploy pin sets it.",
    "secure": "It refuses a run without masks, in which the server would see its own sums.",
    "identity": "The private key that it signs with in secure runs, from fedtail deploy key.",
    "epsilon_limit": "It refuses a run with no ε, or one that takes its ledger's total past this.",
    "delta": "The δ at which that total is worked out.",
    "ledger": "The file of all that was spent on these patients. Unset, it lies beside the data.",
    "group_column": "It refuses a private run that does not protect these rows together.",
    "rename": "This, missing, map and rescale are lists that mend the table as it is read.",
    "code": "Parts and models from outside fedtail that the server may ask it to load.",
    "server": "The server's address. The site only calls out, and opens no port.",
    "key": "Its private key, from fedtail deploy key. That never leaves the site.",
    "authority": "It trusts only a server that this certificate vouches for.",
}
#: Shown as a comment where a key has no value.
_EXAMPLES = {"columns": ["age", "sex"], "min_count": 5, "rename": ["OLD=NEW"]}


@dataclass(frozen=True)
class App:
    """A run as a Flower app."""

    #: The run's configuration as text.
    config: str
    options: ServerOptions
    #: The run folder's absolute path on the server.
    out: str

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Return the app in a deployment's folder."""
        path = folder / APP / PROJECT
        if not path.is_file():
            raise FedtailError(f"{folder} holds no deployment. Make one with fedtail deploy init.")
        try:
            given = _read_toml(path)["tool"]["flwr"]["app"]["config"]
            options, out = ServerOptions.from_run_config(given), given["out"]
        except KeyError as error:
            raise FedtailError(f"{path} lacks {error}.") from None
        return cls((folder / APP / CONFIG).read_text(encoding="utf-8-sig"), options, out)

    def files(self) -> dict[Path, str]:
        """Return each file's text, by its path in the deployment's folder."""
        options = self.options
        run_config = {
            "out": self.out,
            "sites": json.dumps(options.sites, ensure_ascii=False),
            "timeout": options.timeout,
            "min-sites": options.min_sites or 0,
            "size-ratio": options.size_ratio,
            "wait-for-all": options.wait_for_all,
        }
        if options.roster is not None:
            run_config["roster"] = options.roster
        if options.plan is not None:
            run_config["plan"] = options.plan
        app = {"publisher": "fedtail", "components": COMPONENTS, "config": run_config}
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
                "flwr": {"app": app},
            },
        }
        texts = MODULES | {CONFIG: self.config, PROJECT: tomli_w.dumps(project)}
        return {Path(APP, name): text for name, text in texts.items()}


def server_text(address: Address, agreed: Mapping[str, Any]) -> str:
    """Return the server's own file: its address, and what the files of later sites must state."""
    return tomli_w.dumps({"format": FORMAT, "address": str(address), "sites": dict(agreed)})


def read_server(folder: Path) -> tuple[Address, dict[str, Any]]:
    """Return what `server_text` was given."""
    path = folder / SERVER_FILE
    if not path.is_file():
        raise FedtailError(
            f"{folder} has no address or certificate. Run fedtail deploy init with --address."
        )
    tree = migrate.readable(_read_toml(path), path)
    return Address.of(str(tree.get("address", ""))), tree.get("sites", {})


def new_stem(name: str, taken: Collection[str]) -> str:
    """Return a file name for a site that keeps its letters, in any script, and is not taken."""
    letters = [
        letter if unicodedata.category(letter)[0] in "LMN" or letter in "+_" else " "
        for letter in unicodedata.normalize("NFC", name).lower()
    ]
    stem = "-".join("".join(letters).split())[:_LONGEST_STEM] or "site"
    numbered = (f"{stem}-{number}" for number in itertools.count(2))
    return next(free for free in itertools.chain([stem], numbered) if free not in taken)


def site_stems(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Return each site's file name. One that has a file in the folder keeps it, and its state."""
    stems = {read_site(path).name: path.stem for path in (folder / SITE_FILES).glob("*.toml")}
    for name in names:
        if name not in stems:
            stems[name] = new_stem(name, stems.values())
    return {name: stems[name] for name in names}


def site_file(name: str, stem: str, entries: Mapping[str, Any]) -> dict[Path, str]:
    """Return a site's file by its path."""
    values = {"data": f"{stem}.csv", "out": stem, "plan": "", **entries}
    if "server" in values:
        values |= {"key": f"{stem}.key", "identity": f"{stem}.identity"}
    blocks = [_comment(_HEADER) + tomli_w.dumps({"format": SITE_FORMAT, "name": name})]
    for key in _HELP | values:
        if key in values:
            line = tomli_w.dumps({key: values[key]}, multiline_strings=key == "authority")
        elif key in _EXAMPLES and not (key == "min_count" and "epsilon_limit" in values):
            line = f"# {key} = {json.dumps(_EXAMPLES[key])}\n"
        else:
            continue
        blocks.append(_comment(_HELP.get(key, "")) + line)
    return {Path(SITE_FILES, f"{stem}.toml"): "\n".join(blocks)}


def write_files(folder: Path, texts: Mapping[Path, str], replace: bool = False) -> None:
    """Write the files. Without `replace`, write none if one of them exists with other content."""
    if not replace:
        check_free(folder, texts)
    for path, text in texts.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        files.write(folder / path, text, shared=True)


def check_free(folder: Path, texts: Mapping[Path, str]) -> None:
    """Raise if one of the files exists with other content."""
    for path, text in texts.items():
        target = folder / path
        if target.exists() and target.read_bytes() != text.encode():
            raise FedtailError(f"{target} exists and holds something else. Choose another --out.")


def _comment(text: str) -> str:
    return "".join(f"# {line}\n" for line in textwrap.wrap(text, 92))


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise FedtailError(f"Cannot read {path}: {error}") from None
