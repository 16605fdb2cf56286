"""Telling fedtail's own Flower app from any other."""

import io
import tomllib
import zipfile
from collections.abc import Mapping

from fedtail.errors import FedtailError

PACKAGE = "fedtail_app"
PROJECT = "pyproject.toml"
CONFIG = f"{PACKAGE}/config.toml"
COMPONENTS = {"serverapp": f"{PACKAGE}.server:app", "clientapp": f"{PACKAGE}.client:app"}
#: The app's code. Sites compare it letter by letter, so it must never change.
MODULES = {
    f"{PACKAGE}/__init__.py": '"""A fedtail run as a Flower app."""\n',
    f"{PACKAGE}/server.py": (
        "from pathlib import Path\n\nfrom fedtail.flower import server_app\n\n"
        'app = server_app(Path(__file__).with_name("config.toml"))\n'
    ),
    f"{PACKAGE}/client.py": "from fedtail.flower import client_app\n\napp = client_app()\n",
}
#: Flower adds a list of the files.
_SETTINGS = {PROJECT, CONFIG, ".info/CONTENT"}
_MOST_BYTES = 1 << 20


class ForeignAppError(FedtailError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"The site runs only fedtail's own app, and this one {reason}.")


def check_bundle(bundle: bytes) -> None:
    """Raise `ForeignAppError` unless a zip file is fedtail's app. Nothing is unpacked to disk."""
    try:
        with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > _MOST_BYTES:
                raise ForeignAppError("is too large")
            contents = {name: archive.read(name) for name in archive.namelist()}
    except zipfile.BadZipFile:
        raise ForeignAppError("is not a zip file") from None
    _check_files(contents)


def _check_files(contents: Mapping[str, bytes]) -> None:
    added = contents.keys() - MODULES.keys() - _SETTINGS
    if added:
        raise ForeignAppError(f"has the file {min(added)[:80]!r}")
    for name, text in MODULES.items():
        if contents.get(name, b"").splitlines() != text.encode().splitlines():
            raise ForeignAppError(f"differs in {name}")
    try:
        project = tomllib.loads(contents[PROJECT].decode())
        starts_ours = project["tool"]["flwr"]["app"]["components"] == COMPONENTS
        installs = project["project"].get("dependencies")
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ForeignAppError(f"has no sound {PROJECT}") from None
    if installs or not starts_ours:
        raise ForeignAppError(f"names other code in its {PROJECT}")
