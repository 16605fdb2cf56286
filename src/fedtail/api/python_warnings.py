"""Notices as Python warnings, for those who call fedtail and do not type its commands."""

import inspect
import warnings

from fedtail.config.spelling import in_python
from fedtail.errors import FedtailWarning
from fedtail.events import Event, Monitor, Notice, NoticeKind, silent

#: A warning is laid at the first line of the call stack that is outside these packages.
_NOT_THE_CALLER = ("fedtail", "sklearn", "contextlib")


def warn(text: str, as_options: bool = False) -> None:
    """Raise a `FedtailWarning` at the user's own line, with any advice in Python's spelling."""
    words = in_python(text.removeprefix("Warning: "), as_options)
    printable = "".join(letter if letter.isprintable() else "?" for letter in words)
    warnings.warn(printable, FedtailWarning, stacklevel=_callers_level())


class PythonWarnings:
    """A monitor that raises each notice once as a warning. Routine events go to `others`."""

    def __init__(self, others: Monitor = silent, as_options: bool = False) -> None:
        """With `as_options`, advice is spelled as the estimator takes it."""
        self._others = others
        self._as_options = as_options
        self._seen: set[Notice] = set()
        #: What it has warned of, without any cells, so that it can be kept with a model.
        self.notices: list[str] = []

    def __call__(self, event: Event) -> None:
        if not isinstance(event, Notice) or event.kind is NoticeKind.ROUTINE:
            self._others(event)
            return
        stored = in_python(event.text, self._as_options)
        is_known = stored in self.notices
        if not is_known:
            self.notices.append(stored)
        # Notices that read alike when stored may quote different cells.
        if not is_known or (event.with_cells and event not in self._seen):
            self._seen.add(event)
            warn(event.in_full, self._as_options)


def _callers_level() -> int:
    """Return the `stacklevel` of the user's line, for a warning that `warn` raises."""
    level = 0
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_CALLER:
        frame = frame.f_back
        level += 1
    return level
