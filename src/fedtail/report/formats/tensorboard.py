"""A callback that writes scores for TensorBoard."""

from pathlib import Path
from typing import Any

from fedtail.errors import FedtailError, missing_extra
from fedtail.scoring.scores import HEADLINE
from fedtail.store.run_folder import MANIFEST

_RECALL = "recall_"


class TensorBoard:
    """Each run writes to a folder of its own, which is named after its run folder."""

    def __init__(self, folder: Path) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise missing_extra("--tensorboard", "tensorboard", "tensorboard") from None
        self._folder, self._open = folder.expanduser(), SummaryWriter
        self._writers: dict[Path, Any] = {}
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise FedtailError(
                f"Cannot write TensorBoard logs to {folder}: {error.strerror}."
            ) from None

    def __call__(self, scores: dict[str, Any]) -> None:
        path, split, step = scores["path"].resolve(), scores["split"], scores["round"]
        if path not in self._writers:
            # Purging hides the rounds that a resumed run is about to repeat.
            self._writers[path] = self._open(str(self._folder / _name(path)), purge_step=step)
        writer = self._writers[path]
        tags = {key: f"{split}/{key}" for key in HEADLINE}
        tags |= {
            k: f"{split} recall/{k.removeprefix(_RECALL)}" for k in scores if k.startswith(_RECALL)
        }
        for key, tag in tags.items():
            if scores[key] is not None:
                writer.add_scalar(tag, scores[key], step)
        writer.flush()
        if step == scores["rounds"] and split == "test":  # Test comes last.
            self._writers.pop(path).close()

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()


def _name(path: Path) -> Path:
    """A run of a comparison lies at <comparison>/runs/<method>/<seed>."""
    comparison = path.parent.parent.parent
    if (comparison / MANIFEST).is_file():
        return Path(comparison.name, path.parent.name, path.name)
    return Path(path.name)
