"""Runs that draw no report and leave no folder."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedtail.api.planning import one_spec
from fedtail.config.layers import read_options
from fedtail.events import silent
from fedtail.runs.execute import execute


@contextmanager
def trained(**options: Any) -> Iterator[Path]:
    """Yield the folder of a finished run."""
    with tempfile.TemporaryDirectory() as scratch:
        execute(one_spec(read_options(None, options), "run"), Path(scratch), silent, workers=1)
        yield Path(scratch)
