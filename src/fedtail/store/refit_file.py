"""`refits.json`: what changes when a model is fitted again without each client."""

from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from fedtail import files
from fedtail.errors import FedtailError
from fedtail.migrate import FORMAT
from fedtail.store import run_folder


class Change(BaseModel, frozen=True):
    """A mean over one class's test samples: without the client, minus with it."""

    mean: float
    #: Its standard error, if the class has samples from two groups or more.
    error: float | None
    #: The number of independent test samples, or of groups, behind it.
    units: int


class ClassChanges(BaseModel, frozen=True):
    recall: Change
    #: In nats.
    log_likelihood: Change


class Refits(BaseModel, frozen=True):
    format: int = FORMAT
    #: A digest of the model file that the changes are measured from.
    model: str
    #: By client, and then by each class that has test samples.
    without: dict[str, dict[str, ClassChanges]] = Field(default_factory=dict)

    def save(self, folder: Path) -> None:
        files.write_json(folder / run_folder.REFITS, self.model_dump(mode="json"))


def read_refits(folder: Path) -> Refits:
    """Return the refits that a finished run has so far, which may be none."""
    model = run_folder.model_digest(folder)
    path = folder / run_folder.REFITS
    if not path.exists():
        return Refits(model=model)
    try:
        stored = Refits.model_validate(run_folder.read_record(path, ["without"]))
    except ValidationError as error:
        raise FedtailError(f"{path} is damaged: {error.errors()[0]['msg']}.") from None
    return stored if stored.model == model else Refits(model=model)
