"""Importing users' parts and models, and telling their modules from installed ones."""

import importlib.util
import pkgutil
import site
import sys
import sysconfig
from functools import cache
from pathlib import Path

from fedtail.errors import FedtailError


def imported(reference: str) -> object:
    """Return the object that `package.module:name` names. The working folder is searched too."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    importlib.invalidate_caches()
    try:
        return pkgutil.resolve_name(reference)
    except Exception as error:  # Importing runs the user's code.
        raise FedtailError(f"Cannot load {reference}: {type(error).__name__}: {error}") from None


def package_of(module: str) -> str:
    return module.partition(".")[0]


def is_users(module: str | None) -> bool:
    """Return whether a module is the user's, and not Python's, fedtail's or an installed one."""
    if module is None or module == "__main__":
        return True
    return not is_installed(module, getattr(sys.modules.get(package_of(module)), "__file__", None))


@cache
def is_installed(module: str, file: str | None) -> bool:
    """Return whether a module, whose package is in this file, is Python's, fedtail or a library."""
    if package_of(module) == "fedtail":
        return True
    if file is None:
        return package_of(module) in sys.stdlib_module_names
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return any(Path(file).resolve().is_relative_to(Path(folder).resolve()) for folder in folders)
