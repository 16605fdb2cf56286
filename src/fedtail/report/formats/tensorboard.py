"""A callback that writes scores for TensorBoard."""

from pathlib import Path
from typing import Any

from fedtail.errors import FedtailError, missing_extra
from fedtail.scoring.scores import HEADLINE
from fedtail.store.run_folder import MANIFEST
from fedtail.store.summary import read_summary


class TensorBoard:
    """Each run writes to a folder of its own, which is named after its run folder."""

    def __init__(self, folder: Path) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise missing_extra("--tensorboard", "tensorboard", "tensorboard") from None
        self._folder = folder.expanduser()
        self._new_writer = SummaryWriter
        self._writers: dict[Path, Any] = {}
        self._classes: dict[Path, list[str]] = {}
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise FedtailError(
                f"Cannot write TensorBoard logs to {folder}: {error.strerror}."
            ) from None

    def __call__(self, scores: dict[str, Any]) -> None:
        """Log one round's scores on one split."""
        run = scores["path"].resolve()
        split = scores["split"]
        step = scores["round"]
        if run not in self._writers:
            # Purging hides the rounds that a resumed run is about to repeat.
            logs = self._folder / _log_folder(run)
            self._writers[run] = self._new_writer(str(logs), purge_step=step)
            self._classes[run] = read_summary(run)["classes"]

        values = {f"{split}/{key}": scores[key] for key in HEADLINE}
        for name in self._classes[run]:
            values[f"{split} recall/{name}"] = scores[f"recall_{name}"]
        writer = self._writers[run]
        for tag, value in values.items():
            if value is not None:
                writer.add_scalar(tag, value, step)
        writer.flush()
        if step == scores["rounds"] and split == "test":  # Test comes last.
            self._writers.pop(run).close()

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()


def _log_folder(run: Path) -> Path:
    """Return where a run's logs go. A comparison's runs lie at <it>/runs/<method>/<seed>."""
    comparison = run.parent.parent.parent
    if (comparison / MANIFEST).is_file():
        return Path(comparison.name, run.parent.name, run.name)
    return Path(run.name)
