"""The text half of an image-text model such as SigLIP or CLIP, which reads the classes' names."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fedtail.errors import FedtailError, first_line
from fedtail.models.model_folders import TOKENIZER_FILES, ModelFiles, check_no_random_weights
from fedtail.models.pixel_scaling import quiet_transformers
from fedtail.models.pretrained import Pretrained, load_checkpoint

_FILES = ModelFiles("--model", TOKENIZER_FILES, lambda _: ["tokenizer_config.json"])
#: The models whose image embedding is the backbone's features, or one linear map of them.
_MODEL_TYPES = ("clip", "siglip", "metaclip_2", "chinese_clip", "altclip")
_PASS_TEXTS = 16


@dataclass(frozen=True)
class NameVectors:
    """Some texts in the space that an image-text model shares between images and texts."""

    #: A unit vector for each text, as (text, dimension).
    vectors: Tensor
    #: What takes the backbone's features into that space, as (dimension, feature).
    projection: Tensor
    #: The model's own multiplier of a cosine.
    scale: float

    def logits(self, features: Tensor) -> Tensor:
        """Return the model's zero-shot logits for images that have these backbone features."""
        return self.scale * F.normalize(features @ self.projection.T, dim=1) @ self.vectors.T


def reads_texts(pretrained: Pretrained) -> bool:
    """Return whether a backbone is the image half of an image-text model."""
    return json.loads(pretrained.config).get("model_type") in _MODEL_TYPES


def caption(name: str, description: str | None) -> str:
    """Return the sentence that stands for a class, in the form of the captions that models saw."""
    if description is None:
        return f"a photo of a {name.replace('_', ' ')}."
    return f"a photo of {description.rstrip('.')}."


def name_vectors(pretrained: Pretrained, captions: Sequence[str]) -> NameVectors:
    """Return what an image-text model makes of these captions, in single precision."""
    model, tokenizer = _with_tokenizer(pretrained)
    # SigLIP reads a text from its last position, so it needs the padding that it was trained with.
    length = min(tokenizer.model_max_length, model.config.text_config.max_position_embeddings)
    vectors = []
    for start in range(0, len(captions), _PASS_TEXTS):
        tokens = tokenizer(
            list(captions[start : start + _PASS_TEXTS]),
            padding="max_length",
            truncation=True,
            max_length=length,
            split_special_tokens=True,
            return_tensors="pt",
        )
        with torch.no_grad():
            vectors.append(model.get_text_features(**tokens).pooler_output)
    unit_vectors = F.normalize(torch.cat(vectors), dim=1)
    projection = torch.eye(unit_vectors.shape[1])
    if hasattr(model, "visual_projection"):
        projection = model.visual_projection.weight.detach().clone()
    return NameVectors(unit_vectors, projection, model.logit_scale.exp().item())


def _with_tokenizer(pretrained: Pretrained) -> tuple[Any, Any]:
    """Return the whole model and its tokenizer."""
    transformers = quiet_transformers()
    folder = _FILES.unchanged_folder(pretrained.name, pretrained.revision, pretrained.digest)
    try:
        # Loading must not change the random numbers that follow.
        with torch.random.fork_rng(devices=[]):
            model, absent = load_checkpoint(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers raises many kinds.
        raise FedtailError(
            f"Cannot use {pretrained.name} to read the classes' names: {first_line(error)}"
        ) from error
    check_no_random_weights(pretrained.name, absent)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise FedtailError(
            f"{pretrained.name} lacks the files of its tokenizer, so it cannot read the classes' "
            "names. Save the tokenizer into the same folder, with save_pretrained."
        )
    return model.float().eval(), tokenizer
