"""`model.safetensors`: the model, with all that is needed to use it.

It is a safetensors file, and holds no code and no pickle. Tensors that each site keeps for itself
are stacked under `personal.`, and those of `with-direct` are under `companion.`. The metadata key
`fedtail` holds the fields below, as JSON.
"""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from pydantic import BaseModel, Field, ValidationError
from pydantic_core import from_json
from safetensors import SafetensorError, safe_open

from fedtail import checksums, files, migrate
from fedtail.config.mends import FORMS
from fedtail.config.schema import Data, FeaturePrecision, Model
from fedtail.data.dataset import Form
from fedtail.data.preprocessing import Preprocessing
from fedtail.data.targets import Target, target_of
from fedtail.errors import FedtailError, first_line
from fedtail.models.architecture import Architecture
from fedtail.models.classifier import EXTRAS, Tensors
from fedtail.models.input_form import InputForm
from fedtail.models.joined_features import Encoders
from fedtail.models.pretrained import Pretrained
from fedtail.scoring.calibration.recalibration import Recalibration
from fedtail.scoring.promises import HeldOutScores, Rate
from fedtail.store.run_folder import DIVERGED, FINISHED, MODEL, SUMMARY
from fedtail.store.summary import read_summary

#: Tensors that each client keeps are stacked under this prefix, in the order of `clients`.
PERSONAL = "personal."
_KEY = "fedtail"
READING = {
    "label",
    "label_separator",
    "empty_label",
    "client_column",
    "ignore",
    "exact_names",
    "layout",
    *FORMS,
}


class DamagedModelError(FedtailError):
    """A model file is not as it was written."""


class Joined(BaseModel, frozen=True):
    """The texts and images whose features follow a table's own columns."""

    texts: tuple[str, ...]
    image: Form | None
    image_column: str | None
    encoders: Encoders


class OwnOffsets(BaseModel, frozen=True):
    """What makes the shared model one site's own. Only that site's copy of the file has it."""

    site: str
    change: Recalibration


class Adaptation(BaseModel, frozen=True):
    """How the trained model was changed for a site that took no part."""

    #: All changes so far, about the training prevalence.
    change: Recalibration
    #: The mean risks of the site's rows, and the number of those.
    prevalence: tuple[float, ...]
    rows: int
    #: The operating points that hold unless others are given, each as the fields of an `Aim`.
    aims: tuple[tuple[int, Rate | None, float], ...] = ()


class ModelMetadata(BaseModel, frozen=True):
    """The file's metadata."""

    #: The hash of the whole file. It comes first, before any text of the user's.
    checksum: str | None = None
    #: The version of this format.
    format: int = migrate.MODEL_FORMAT
    #: The names of the classes, in the order of the logits.
    classes: tuple[str, ...]
    #: Whether a sample may have any number of the classes.
    multi_label: bool = False
    #: The names of the sites.
    clients: tuple[str, ...]
    #: How a sample becomes the model's inputs: the columns, categories and scaling.
    preprocessing: Preprocessing
    #: The model's modules, by name and arguments.
    architecture: Architecture
    #: The network that builds the backbone or the frozen features. None if the model needs none.
    model: Model | None = None
    #: Whether a user's network keeps a last layer that a sigmoid follows, in front of the head.
    keeps_squashed_head: bool = False
    #: The method's parts, joined by +.
    method: str
    #: Each part's options, in the method's order.
    parts: dict[str, dict[str, object]]
    #: The class shares that its logits assume, which its decision aims at. Each personal model has
    #: a row of its own.
    class_mix: tuple[tuple[float, ...], ...]
    #: Where there are both a global and personal models, the global one's class shares.
    global_mix: tuple[float, ...] | None = None
    #: The class shares of the training samples, at which risks are stated.
    training_mix: tuple[float, ...]
    #: With personal models, the class shares of each client's training samples.
    client_mixes: tuple[tuple[float, ...], ...] = ()
    #: The run's `scoring.group_shares`.
    group_shares: tuple[float, float] | None = None
    #: The user's own part that builds the head, if one does.
    head_from: str | None = None
    #: The user's own part that builds the whole model, if one does.
    model_from: str | None = None
    #: The user's own part that builds the companion, if one does.
    companion_from: str | None = None
    #: What those parts were told of the inputs.
    input_form: InputForm | None = None
    pretrained: Pretrained | None = None
    #: Under a frozen backbone, the form of the images. `preprocessing` is then for their features.
    images: Form | None = None
    #: The free text and images whose features join a table's columns.
    joined: Joined | None = None
    #: The precision in which a frozen backbone or text encoder computes its features. `auto` is
    #: bfloat16 where the processor has it, and float32 elsewhere.
    feature_precision: FeaturePrecision = "float32"
    #: Whether its DICOM images followed functional groups, padding and the presentation table.
    all_dicom_settings: bool = False
    #: The options under which the training data was read, as far as new data needs them.
    reading: dict[str, Any] = Field(default_factory=dict)
    #: The column whose rows were kept together in training.
    group_column: str | None = None
    #: Binned held-out scores, from which thresholds and calibrated risks come. None without score
    #: histograms, and where sites were excluded.
    held_out: HeldOutScores | None = None
    #: The classes that had no training sample, and are predicted from their descriptions alone.
    described_only: tuple[str, ...] = ()
    #: What corrects the risks of a trained network's global model, and not its decisions.
    risk_correction: Recalibration | None = None
    #: In a site's own copy of the model: its class offsets.
    own_offsets: OwnOffsets | None = None
    #: After `fedtail adapt`: the recalibration, and the operating points chosen.
    adaptation: Adaptation | None = None

    @property
    def target(self) -> Target:
        return target_of(self.classes, self.multi_label)

    @property
    def is_for_one_site(self) -> bool:
        """Whether its risks have been recalibrated for one site."""
        return self.own_offsets is not None or self.adaptation is not None

    @property
    def input_columns(self) -> tuple[str, ...] | None:
        """The columns of a table that the model reads. None for images and signals."""
        return tuple(self.preprocessing.spans) if self.preprocessing.columns else None

    @property
    def has_network_backbone(self) -> bool:
        """Whether the backbone is built by the network that `model` names."""
        return self.architecture.backbone is None and self.model_from is None


def reading_of(options: Data) -> dict[str, Any]:
    """Return the options of a run's data that its model needs to read new rows."""
    if options.rehearsed is not None:
        as_simulated: dict[str, Any] = from_json(options.rehearsed)
        return as_simulated
    return options.model_dump(mode="json", include=READING, exclude_defaults=True)


def save(path: Path, metadata: ModelMetadata, shared: Tensors, personal: Tensors) -> None:
    """Write a model, without the parameters that only training uses."""
    tensors = shared | {PERSONAL + name: stack for name, stack in personal.items()}
    dense = {
        name: tensor.detach().clone(memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
        if not name.removeprefix(PERSONAL).startswith(EXTRAS)
    }
    text = metadata.model_copy(update={"checksum": checksums.BLANK}).model_dump_json()
    files.write(path, checksums.sealed(safetensors.torch.save(dense, {_KEY: text})))


def split_personal(tensors: Tensors) -> tuple[Tensors, Tensors]:
    """Return a file's tensors as `save` was given them: the shared ones, and the personal ones."""
    shared = {name: tensor for name, tensor in tensors.items() if not name.startswith(PERSONAL)}
    stacks = {name.removeprefix(PERSONAL): tensors[name] for name in tensors if name not in shared}
    return shared, stacks


def load(given: str | Path) -> tuple[ModelMetadata, Tensors]:
    """Read a model file, or the one in a run folder."""
    path = Path(given).expanduser()
    if path.is_dir():
        if (path / SUMMARY).exists() and not (path / MODEL).exists():
            raise FedtailError(
                f"The run in {path} is {read_summary(path)['status']} and has no model."
            )
        path = path / MODEL
    if not path.is_file():
        raise FedtailError(f"There is no model at {path}. Give a run's folder or its {MODEL}.")
    try:
        with safe_open(path, "pt") as stored:
            header = from_json((stored.metadata() or {})[_KEY])
            if migrate.has_checksum(header, path):
                checksums.check(path.read_bytes())
            names = stored.keys()
            tensors = {name: stored.get_tensor(name).clone() for name in names}
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        return ModelMetadata.model_validate(migrate.model_metadata(header, shapes)), tensors
    except KeyError:
        raise FedtailError(f"{path} was not written by fedtail.") from None
    except (SafetensorError, ValidationError, ValueError) as error:
        raise DamagedModelError(
            f"{path} is damaged: {first_line(error).rstrip('.')}. Copy it again, or repeat the "
            "command that trained it, which makes it anew in the run's folder."
        ) from None


def is_done(folder: Path, status: str) -> bool:
    """Return whether a run has no work left. A model that is deleted or damaged is made again."""
    if status != FINISHED or not (folder / MODEL).is_file():
        return status == DIVERGED
    try:
        load(folder / MODEL)
    except DamagedModelError:
        return False
    return True
