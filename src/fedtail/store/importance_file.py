"""`importance.json`: what each class's test samples lose when an input is shuffled."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from fedtail import files
from fedtail.data.dataset import Array
from fedtail.errors import FedtailError
from fedtail.migrate import FORMAT
from fedtail.store import run_folder


class Loss(BaseModel, frozen=True):
    """The mean fall in the probability that a class's samples get for their class."""

    mean: float
    #: Half the width of its 95% interval, if the class has samples from two groups or more.
    margin: float | None


class Importance(BaseModel, frozen=True):
    format: int = FORMAT
    #: A digest of the model file that it was measured for.
    model: str
    #: By class, and then by input from the most important on.
    losses: dict[str, dict[str, Loss]]
    #: What the clients summed, which also adds up over folds.
    sums: list[list[list[float]]]


def write_importance(folder: Path, losses: dict[str, dict[str, Loss]], sums: Array) -> None:
    """Replace the folder's file."""
    importance = Importance(
        model=run_folder.model_digest(folder), losses=losses, sums=sums.tolist()
    )
    files.write_json(folder / run_folder.IMPORTANCE, importance.model_dump(mode="json"))


def read_importance(folder: Path) -> Importance | None:
    """Return what has been measured for the folder's present model, or None."""
    path = folder / run_folder.IMPORTANCE
    if not (path.exists() and (folder / run_folder.MODEL).exists()):
        return None
    try:
        stored = Importance.model_validate(run_folder.read_record(path, ["losses"]))
    except ValidationError as error:
        raise FedtailError(f"{path} is damaged: {error.errors()[0]['msg']}.") from None
    return stored if stored.model == run_folder.model_digest(folder) else None
