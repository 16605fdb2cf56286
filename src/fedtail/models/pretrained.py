"""Pretrained image backbones from Hugging Face, or from a folder in that layout.

Colours are normalised as the backbone's own image processor does, but images are not cropped.
Models from timm need `pip install timm`. With a method that trains in rounds, `model.widths` adds
hidden layers on top of a frozen backbone.

- The normalisation and the image size come from `preprocessor_config.json`, or from timm's
  settings. A folder with neither is refused: save the image processor beside the model with
  `save_pretrained`.
- A complete download is used without the network. If Hugging Face's cache has only some of the
  files, the rest are fetched from the same commit, or the run stops and names them.
- A checkpoint is refused if it lacks weights that the features depend on.
"""

import copy
import inspect
import json
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor, nn
from torch.nn import functional as F

from fedtail.config.schema import Model
from fedtail.errors import FedtailError, first_line
from fedtail.models.classifier import channels_first
from fedtail.models.model_folders import (
    ModelFiles,
    check_no_random_weights,
    read_settings,
    revision_of,
    weights_digest,
)
from fedtail.models.pixel_scaling import PixelScaling, measured_scaling, quiet_transformers

#: A model of images and texts may keep its image processor's settings in the second.
_PROCESSOR, _JOINT_PROCESSOR = "preprocessor_config.json", "processor_config.json"
#: The entry by which a configuration is known to be timm's.
_TIMM = "pretrained_cfg"


def _expected_files(folder: Path) -> list[str]:
    """Return the file of a backbone's image processor, unless another file stands in for it."""
    if _TIMM in read_settings(folder / "config.json") or (folder / _JOINT_PROCESSOR).is_file():
        return []
    return [_PROCESSOR]


BACKBONE_FILES = ModelFiles("--model", (_PROCESSOR, _JOINT_PROCESSOR), _expected_files)
#: A saved model holds what its processor said, so it needs no more than the weights.
_WEIGHT_FILES = ModelFiles("--model")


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
    blue_first: bool = False
    #: Whether a transformer that has no class token gives the mean of its patches, and one that
    #: hides patches is shown them all.
    whole_image: bool = False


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
        self._blue_first = pretrained.blue_first
        self._keywords = _forward_keywords(network, pretrained)
        has_class_token = any("cls_token" in name for name, _ in network.named_parameters())
        self._averages_patches = pretrained.whole_image and not has_class_token

    def forward(self, images: Tensor) -> Tensor:
        images = channels_first(images)
        if images.shape[2:] != self._size:
            images = F.interpolate(images, self._size, mode="bicubic").clamp(0, 1)
        if self._blue_first:
            images = images.flip(1)
        pixels = (images - self.mean) / self.deviation
        keywords = self._keywords
        if "noise" in keywords:
            keywords = keywords | {"noise": keywords["noise"].to(pixels).expand(len(pixels), -1)}
        outputs = self.network(pixel_values=pixels, **keywords)
        features: Tensor | None = getattr(outputs, "pooler_output", None)
        if features is None:
            hidden = outputs.last_hidden_state
            if hidden.ndim == 4:
                features = hidden.mean(dim=(2, 3))
            else:
                features = hidden.mean(dim=1) if self._averages_patches else hidden[:, 0]
        if self.training:  # The same values, with a gradient that is scaled on its way back.
            features = features.detach() + self.rate_share * (features - features.detach())
        return features.flatten(1)


def _forward_keywords(network: Any, pretrained: Pretrained) -> dict[str, Any]:
    """Return what the network must be told to take the whole image at the chosen resolution."""
    accepted = inspect.signature(network.forward).parameters
    config = network.config
    keywords: dict[str, Any] = {}
    usual_size = getattr(config, "image_size", pretrained.resolution)
    if "interpolate_pos_encoding" in accepted and usual_size != pretrained.resolution:
        keywords["interpolate_pos_encoding"] = True
    if pretrained.whole_image and "noise" in accepted:
        # A masked autoencoder keeps a share of the patches, in the order of this noise.
        config.mask_ratio = 0.0
        keywords["noise"] = torch.arange((pretrained.resolution // config.patch_size) ** 2)
    return keywords


def find_pretrained(name: str, options: Model) -> Pretrained:
    """Return a backbone's description. It is downloaded, unless it is here already."""
    folder = BACKBONE_FILES.folder(name)
    config = read_settings(folder / "config.json")
    scaling = _pixel_scaling(name, folder, config)
    resolution = options.resolution or scaling.side or config.get("image_size")
    if not isinstance(resolution, int):
        raise FedtailError(
            f"{name} does not state the size of its images. Add --set model.resolution=PIXELS."
        )
    return Pretrained(
        name=name,
        revision=revision_of(name, folder),
        digest=weights_digest(folder),
        config=(folder / "config.json").read_text(encoding="utf-8"),
        mean=scaling.mean,
        deviation=scaling.deviation,
        blue_first=scaling.blue_first,
        resolution=resolution,
        whole_image=True,
    )


def _pixel_scaling(name: str, folder: Path, config: dict[str, Any]) -> PixelScaling:
    """Return how a backbone wants its images, as its own files say."""
    processor = read_settings(folder / _PROCESSOR)
    processor = processor or read_settings(folder / _JOINT_PROCESSOR).get("image_processor")
    if _TIMM in config and not processor:
        said = config[_TIMM]
        return PixelScaling(said["mean"], said["std"], False, said["input_size"][-1])
    if not processor:
        raise FedtailError(
            f"{name} lacks {_PROCESSOR}, which says how a backbone wants its colours and its size. "
            "Save its image processor into the same folder, with save_pretrained."
        )
    return measured_scaling(folder, json.dumps(processor))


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


def load_checkpoint(folder: Path) -> tuple[Any, list[str]]:
    """Return the model in a folder and the weights that it lacks. None of its own code is run."""
    model, loading = quiet_transformers().AutoModel.from_pretrained(
        folder, trust_remote_code=False, use_safetensors=True, output_loading_info=True
    )
    return model, list(loading["missing_keys"])


@lru_cache(maxsize=1)
def _network(pretrained: Pretrained, weights: bool) -> nn.Module:
    """Return the backbone as transformers builds it. Callers share it, so they must copy it."""
    transformers = quiet_transformers()
    settings = json.loads(pretrained.config)
    if _TIMM in settings and not transformers.utils.is_timm_available():
        raise FedtailError(f"{pretrained.name} is a model of timm's. Run: pip install timm")
    # Whether this is cached must not change the random numbers that follow.
    with torch.random.fork_rng(devices=[]):
        if weights:
            folder = _WEIGHT_FILES.unchanged_folder(
                pretrained.name, pretrained.revision, pretrained.digest
            )
            model, absent = load_checkpoint(folder)
            used = "vision_model." if hasattr(model, "vision_model") else ""
            missing = [key for key in absent if key.startswith(used)]
            check_no_random_weights(pretrained.name, missing)
        else:
            if _TIMM in settings:
                config = transformers.TimmWrapperConfig.from_dict(settings)
            else:
                config = transformers.AutoConfig.for_model(**settings)
            model = transformers.AutoModel.from_config(config, trust_remote_code=False)
    network: nn.Module = getattr(model, "vision_model", model)
    return network.float()
