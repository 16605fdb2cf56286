"""A finished model as a plan names it. The server and each site work that out from its file."""

from pathlib import Path

from fedtail import files
from fedtail.config.mends import FORMS
from fedtail.config.schema import Data
from fedtail.config.validation import with_changes
from fedtail.deployment.plan import PlannedModel
from fedtail.models.catalogue import BUILT_IN
from fedtail.store import model_file
from fedtail.store.model_file import ModelMetadata


def model_path(folder: Path, position: int) -> Path:
    """Return where an evaluation's folder has its copy of a model, at the server or at a site."""
    return folder / f"model-{position + 1}.safetensors"


def planned_model(path: Path) -> PlannedModel:
    """Return what a model's file says of it. Nothing that the file names is imported."""
    metadata, _ = model_file.load(path)
    corrections = [f"{name} {item}" for name in FORMS for item in metadata.reading.get(name) or ()]
    return PlannedModel(
        digest=files.file_digest(path),
        method=metadata.method,
        classes=metadata.classes,
        columns=metadata.input_columns or (),
        corrections=tuple(corrections),
        group_column=metadata.group_column,
        code=_outside_code(metadata),
    )


def _outside_code(metadata: ModelMetadata) -> tuple[str, ...]:
    """Return the parts, networks and encoders that loading the model would import or download."""
    names = [metadata.model_from, metadata.head_from, metadata.companion_from]
    if metadata.model is not None and metadata.model.name not in BUILT_IN:
        names.append(metadata.model.name)
    pretrained = [metadata.pretrained]
    if metadata.joined is not None:
        encoders = metadata.joined.encoders
        names.append(None if encoders.text is None else encoders.text.name)
        pretrained.append(encoders.backbone)
    names += [backbone.name for backbone in pretrained if backbone is not None]
    return tuple(sorted(set(filter(None, names))))


def options_for(metadata: ModelMetadata, planned: Data) -> Data:
    """Return how rows are read for a model: as in its training, unless the plan says otherwise."""
    stated = planned.model_dump(exclude_defaults=True)
    as_trained = {name: value for name, value in metadata.reading.items() if name not in stated}
    return with_changes(
        planned, "data", as_trained | {"label": planned.label, "client_column": None}
    )
