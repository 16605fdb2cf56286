"""Errors whose message is meant for the user, and help in wording them."""

from collections.abc import Iterable
from difflib import get_close_matches


class FedtailError(Exception):
    """Something the user can put right. The message names the cause and the fix."""


class RunStoppedError(FedtailError):
    """The input was valid, but training could not go on."""


class DivergedError(RunStoppedError):
    """Training produced NaN or infinity and cannot recover."""


def missing_extra(feature: str, extra: str, packages: str) -> FedtailError:
    return FedtailError(f"{feature} needs fedtail's `{extra}` extra. Run: pip install {packages}")


def first_line(error: BaseException) -> str:
    """The gist of another library's error, to quote in one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def listing(names: Iterable[object], limit: int = 12) -> str:
    """Join names for a message, shortening a long list."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest


def nearest(given: str, known: Iterable[str]) -> str | None:
    """The known name that `given` most likely misspells, if any is close."""
    folded = {name.casefold(): name for name in known}
    close = get_close_matches(given.casefold(), folded, n=1)
    return folded[close[0]] if close else None


def unknown(what: str, given: str, known: Iterable[str]) -> FedtailError:
    """The error for a name that does not exist, with a suggestion or the choices."""
    choices = list(known)
    if match := nearest(given, choices):
        hint = f"Did you mean {match!r}?"
    else:
        hint = f"Choose from: {listing(choices, 24)}." if choices else "There are none."
    return FedtailError(f"Unknown {what} {given!r}. {hint}")
