"""Pretrained image backbones from Hugging Face, or from a folder in that layout."""

import copy
import hashlib
import json
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor, nn
from torch.nn import functional as F

from fedtail.errors import FedtailError, first_line, missing_extra
from fedtail.files import file_digest
from fedtail.models.classifier import channels_first

_FILES = ["config.json", "preprocessor_config.json", "model*.safetensors*"]
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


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

    def __init__(self, network: nn.Module, about: Pretrained) -> None:
        super().__init__()
        self.network, self._size = network, (about.resolution, about.resolution)
        for name in ("mean", "deviation"):
            self.register_buffer(name, torch.tensor(getattr(about, name))[:, None, None], False)
        # A pooler with weights is often untrained in an image checkpoint.
        if any(
            isinstance(m, nn.Linear)
            for m in (getattr(network, "pooler", None) or nn.Identity()).modules()
        ):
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
    """Downloads it, unless an earlier download is complete."""
    folder = _folder(name, revision)
    state = hashlib.sha256()
    for path in sorted(folder.glob("model*.safetensors")):
        state.update(bytes.fromhex(file_digest(path)))
    try:
        config = (folder / "config.json").read_text(encoding="utf-8")
        processor = folder / "preprocessor_config.json"
        wants = json.loads(processor.read_text(encoding="utf-8")) if processor.exists() else {}
        size = wants.get("crop_size") or wants.get("size") or json.loads(config).get("image_size")
    except ValueError as error:
        raise FedtailError(f"The configuration of {name} is damaged: {error}") from None
    size = min(filter(None, size.values())) if isinstance(size, dict) else size
    return Pretrained(
        name=name,
        revision=None if Path(name).is_absolute() else folder.name,
        digest=state.hexdigest()[:32],
        config=config,
        mean=wants.get("image_mean", _IMAGENET[0]),
        deviation=wants.get("image_std", _IMAGENET[1]),
        resolution=resolution or size or 224,
    )


def build_encoder(about: Pretrained, weights: bool = True) -> tuple[Encoder, int]:
    """The encoder and the size of its features. Without `weights`, nothing is read or fetched."""
    try:
        encoder = Encoder(copy.deepcopy(_network(about, weights)), about).eval()
        with torch.no_grad():
            return encoder, encoder(torch.zeros(1, 3, 8, 8)).shape[1]
    except FedtailError:
        raise
    except Exception as error:  # transformers raises many kinds.
        raise FedtailError(
            f"Cannot use {about.name} as an image backbone at {about.resolution} pixels: "
            f"{type(error).__name__}: {first_line(error)}"
        ) from error


@lru_cache(maxsize=1)
def _network(about: Pretrained, weights: bool) -> nn.Module:
    try:
        import transformers
    except ImportError:
        raise missing_extra("A pretrained backbone", "pretrained", "transformers") from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # Whether this is cached must not change the random numbers that follow.
    with torch.random.fork_rng(devices=[]):
        if weights:
            if find_pretrained(about.name, None, about.revision).digest != about.digest:
                raise FedtailError(
                    f"The weights of {about.name} are not those it was trained with."
                )
            folder = _folder(about.name, about.revision)
            model = transformers.AutoModel.from_pretrained(
                folder, trust_remote_code=False, use_safetensors=True
            )
        else:
            config = transformers.AutoConfig.for_model(**json.loads(about.config))
            model = transformers.AutoModel.from_config(config, trust_remote_code=False)
    network: nn.Module = getattr(model, "vision_model", model)
    return network.float()


def _folder(name: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    def complete(folder: Path) -> bool:
        return (folder / "config.json").is_file() and any(folder.glob("model*.safetensors"))

    folder = Path(name)
    if not folder.is_absolute():
        place: dict[str, Any] = {"revision": revision, "allow_patterns": _FILES}
        with suppress(OSError, ValueError):
            if complete(folder := Path(snapshot_download(name, local_files_only=True, **place))):
                return folder
        try:
            folder = Path(snapshot_download(name, **place))
        except Exception as error:  # The client raises its HTTP library's own errors.
            raise FedtailError(
                f"Could not download {name} from Hugging Face: {first_line(error)}\n"
                "Check the name, or pass a folder that holds the model, with --model FOLDER."
            ) from None
    if not complete(folder):
        raise FedtailError(f"{name} lacks config.json or model.safetensors.")
    return folder
