"""Errors whose message is meant for the user, and help in wording them."""

import os
import re
from collections.abc import Iterable
from difflib import get_close_matches

#: Where an absolute path can start, on POSIX and on Windows.
_PATH_START = re.compile(r"(?<![^\s'\"(=])(?:/|[A-Za-z]:[/\\])")


class FedtailError(Exception):
    """Something the user can put right. The message names the cause and the fix."""


class RunStoppedError(FedtailError):
    """The input was valid, but training could not go on."""


class DivergedError(RunStoppedError):
    """Training produced NaN or infinity and cannot recover."""


class RefusalError(FedtailError):
    """A site's reason that the server may be told. Other errors can quote data, and stay there."""


class CannotMaskError(FedtailError):
    """A run's sites, method or options rule out the masks of `--secure`."""


class FedtailWarning(UserWarning):
    """Something was left out, changed or assumed, or makes a result doubtful."""


def missing_extra(feature: str, extra: str, packages: str) -> FedtailError:
    """Return the error for a feature whose optional packages are not installed."""
    return FedtailError(f"{feature} needs fedtail's `{extra}` extra. Run: pip install {packages}")


def first_line(error: BaseException) -> str:
    """Return the gist of another library's error, to quote in one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def without_folders(text: str) -> str:
    """Return a message with each absolute path cut to its last name, for a file that is shared.

    Folders often name a user, a hospital or a study. Their names may hold spaces, so a path's
    folder is taken to be the longest one that exists.
    """
    for start in reversed([match.start() for match in _PATH_START.finditer(text)]):
        rest = text[start:]
        ends = [match.end() for match in re.finditer(r"(?<=.)[/\\]", rest)]
        # Unlike `Path.is_dir`, this takes text that is too long for a path.
        folder_ends = [end for end in ends if os.path.isdir(rest[:end])]  # noqa: PTH112
        text = text[:start] + rest[max(folder_ends, default=0) :]
    return text


def listing(names: Iterable[object], limit: int = 12) -> str:
    """Return names joined for a message. A long list is shortened."""
    texts = [str(name) for name in names]
    shown = ", ".join(texts[:limit])
    if len(texts) > limit:
        return f"{shown} and {len(texts) - limit} more"
    return shown


def nearest(given: str, known: Iterable[str]) -> str | None:
    """Return the known name that `given` most likely misspells, if any is close."""
    folded = {name.casefold(): name for name in known}
    close = get_close_matches(given.casefold(), folded, n=1)
    return folded[close[0]] if close else None


def unknown(what: str, given: str, known: Iterable[str]) -> FedtailError:
    """Return the error for a name that does not exist, with a suggestion or the choices."""
    choices = list(known)
    match = nearest(given, choices)
    if match:
        hint = f"Did you mean {match!r}?"
    elif choices:
        hint = f"Choose from: {listing(choices, 24)}."
    else:
        hint = "There are none."
    return FedtailError(f"Unknown {what} {given!r}. {hint}")
