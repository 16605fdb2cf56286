"""Pretrained image backbones from Hugging Face, or from a folder in that layout."""

import copy
import hashlib
import json
from functools import lru_cache
from pathlib import Path

import torch
from pydantic import BaseModel
from torch import Tensor, nn
from torch.nn import functional as F

from fedtail.downloads import download_repository
from fedtail.errors import FedtailError, first_line, missing_extra
from fedtail.files import file_digest
from fedtail.models.classifier import channels_first

_NEEDED = ("config.json", "model*.safetensors")
_OPTIONAL = ("preprocessor_config.json", "model.safetensors.index.json")
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_DEVIATION = (0.229, 0.224, 0.225)


class Pretrained(BaseModel, frozen=True):
    """Which backbone, and how it wants its images. It is saved with the model."""

    name: str
    revision: str | None
    #: A hash of its weights.
    digest: str
    #: The text of its `config.json`.
    config: str
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    resolution: int


class Encoder(nn.Module):
    """Maps images with values from 0 to 1, grey or colour and of any size, to features."""

    channels_last = False
    #: Its learning rate as a share of the head's.
    rate_share = 1.0
    mean: Tensor
    deviation: Tensor

    def __init__(self, network: nn.Module, pretrained: Pretrained) -> None:
        super().__init__()
        self.network = network
        self._size = (pretrained.resolution, pretrained.resolution)
        for name, values in (("mean", pretrained.mean), ("deviation", pretrained.deviation)):
            self.register_buffer(name, torch.tensor(values)[:, None, None], persistent=False)
        # A pooler with weights is often untrained in an image checkpoint.
        pooler = getattr(network, "pooler", None)
        if pooler is not None and any(isinstance(layer, nn.Linear) for layer in pooler.modules()):
            network.pooler = None  # type: ignore[assignment]

    def forward(self, images: Tensor) -> Tensor:
        images = channels_first(images)
        if images.shape[2:] != self._size:
            images = F.interpolate(images, self._size, mode="bicubic").clamp(0, 1)
        outputs = self.network(pixel_values=(images - self.mean) / self.deviation)
        features: Tensor | None = getattr(outputs, "pooler_output", None)
        if features is None:
            hidden = outputs.last_hidden_state
            features = hidden[:, 0] if hidden.ndim == 3 else hidden.mean(dim=(2, 3))
        if self.training:  # The same values, with a gradient that is scaled on its way back.
            features = features.detach() + self.rate_share * (features - features.detach())
        return features.flatten(1)


def find_pretrained(name: str, resolution: int | None, revision: str | None = None) -> Pretrained:
    """Return a backbone's description. It is downloaded, unless it is here already."""
    folder = _folder(name, revision)
    state = hashlib.sha256()
    for path in sorted(folder.glob("model*.safetensors")):
        state.update(bytes.fromhex(file_digest(path)))
    try:
        config = (folder / "config.json").read_text(encoding="utf-8")
        processor = {}
        processor_file = folder / "preprocessor_config.json"
        if processor_file.exists():
            processor = json.loads(processor_file.read_text(encoding="utf-8"))
        size = processor.get("crop_size") or processor.get("size")
        if not size:
            size = json.loads(config).get("image_size")
    except ValueError as error:
        raise FedtailError(f"The configuration of {name} is damaged: {error}") from None
    if isinstance(size, dict):
        size = min(filter(None, size.values()))
    return Pretrained(
        name=name,
        revision=None if Path(name).is_absolute() else folder.name,
        digest=state.hexdigest()[:32],
        config=config,
        mean=processor.get("image_mean", _IMAGENET_MEAN),
        deviation=processor.get("image_std", _IMAGENET_DEVIATION),
        resolution=resolution or size or 224,
    )


def build_encoder(pretrained: Pretrained, weights: bool = True) -> tuple[Encoder, int]:
    """Return the encoder and the size of its features. Only `weights` need any files."""
    try:
        encoder = Encoder(copy.deepcopy(_network(pretrained, weights)), pretrained).eval()
        with torch.no_grad():
            return encoder, encoder(torch.zeros(1, 3, 8, 8)).shape[1]
    except FedtailError:
        raise
    except Exception as error:  # transformers raises many kinds.
        raise FedtailError(
            f"Cannot use {pretrained.name} as an image backbone at {pretrained.resolution} pixels: "
            f"{type(error).__name__}: {first_line(error)}"
        ) from error


@lru_cache(maxsize=1)
def _network(pretrained: Pretrained, weights: bool) -> nn.Module:
    """Return the backbone as transformers builds it. Callers share it, so they must copy it."""
    try:
        import transformers
    except ImportError:
        raise missing_extra("A pretrained backbone", "pretrained", "transformers") from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # Whether this is cached must not change the random numbers that follow.
    with torch.random.fork_rng(devices=[]):
        if weights:
            if (
                find_pretrained(pretrained.name, None, pretrained.revision).digest
                != pretrained.digest
            ):
                raise FedtailError(
                    f"The weights of {pretrained.name} are not those it was trained with."
                )
            folder = _folder(pretrained.name, pretrained.revision)
            model = transformers.AutoModel.from_pretrained(
                folder, trust_remote_code=False, use_safetensors=True
            )
        else:
            config = transformers.AutoConfig.for_model(**json.loads(pretrained.config))
            model = transformers.AutoModel.from_config(config, trust_remote_code=False)
    network: nn.Module = getattr(model, "vision_model", model)
    return network.float()


def _folder(name: str, revision: str | None) -> Path:
    """Return the folder that holds a backbone's files: the one named, or its download."""
    folder = Path(name)
    if not folder.is_absolute():
        try:
            folder = download_repository(name, "model", revision, _NEEDED, _OPTIONAL)
        except Exception as error:  # The client raises its HTTP library's own errors.
            raise FedtailError(
                f"Could not download {name} from Hugging Face: {first_line(error)}\n"
                "Check the name, or pass a folder that holds the model, with --model FOLDER."
            ) from None
    if not all(any(folder.glob(pattern)) for pattern in _NEEDED):
        raise FedtailError(f"{name} lacks config.json or model.safetensors.")
    return folder
