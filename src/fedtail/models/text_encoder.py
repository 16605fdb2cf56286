"""Frozen sentence encoders from Hugging Face, or from a folder in that layout."""

import json
import math
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor
from torch.nn import functional as F

from fedtail.data.dataset import Array
from fedtail.errors import FedtailError, first_line
from fedtail.models.model_folders import ModelFiles, revision_of, weights_digest
from fedtail.models.pixel_scaling import quiet_transformers

USUAL_TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"

_SENTENCE_SETTINGS, _POOLING_SETTINGS = "sentence_bert_config.json", "1_Pooling/config.json"
_TOKENIZER_FILES = ("tokenizer*", "special_tokens_map.json", "vocab.*", "merges.txt", "*.model")
_FILES = ModelFiles(
    "--text-model FOLDER", optional=(*_TOKENIZER_FILES, _SENTENCE_SETTINGS, _POOLING_SETTINGS)
)
#: A piece has at most this many tokens, since attention costs their square.
_LONGEST_PIECE = 256
_PASS_TOKENS = 2048


class TextModel(BaseModel, frozen=True):
    """Which encoder, and how it wants its texts. It is saved with the model."""

    name: str
    revision: str | None
    #: A hash of its weights.
    digest: str
    #: The number of its features.
    width: int
    #: The most tokens in a piece, with the marks that the tokenizer adds.
    piece_tokens: int
    #: Whether the first token's vector stands for a piece, and not the mean over its tokens.
    first_token: bool


def find_text_model(name: str) -> TextModel:
    """Return an encoder's description. It is downloaded, unless it is here already."""
    if Path(name).expanduser().is_dir():
        name = str(Path(name).expanduser().resolve())
    folder = _FILES.folder(name)
    try:
        config = _settings(folder / "config.json")
        sentence = _settings(folder / _SENTENCE_SETTINGS)
        pooling = _settings(folder / _POOLING_SETTINGS)
    except ValueError as error:
        raise FedtailError(f"The configuration of {name} is damaged: {error}") from None
    if "vocab_size" not in config or config.get("is_encoder_decoder"):
        raise FedtailError(f"{name} is not a text encoder. Try {USUAL_TEXT_MODEL}.")
    # RoBERTa keeps its first two positions for padding.
    positions = config.get("max_position_embeddings", math.inf) - 2
    return TextModel(
        name=name,
        revision=revision_of(name, folder),
        digest=weights_digest(folder),
        width=quiet_transformers().AutoConfig.from_pretrained(folder).hidden_size,
        piece_tokens=min(sentence.get("max_seq_length", math.inf), positions, _LONGEST_PIECE),
        first_token=bool(pooling.get("pooling_mode_cls_token")),
    )


def _settings(path: Path) -> dict[str, Any]:
    """Return what a file of settings says, which is nothing if it is absent."""
    settings: dict[str, Any] = json.loads(path.read_bytes()) if path.is_file() else {}
    return settings


def embedded(model: TextModel, texts: Sequence[str], device: torch.device) -> Array:
    """Return a vector of length one for each text, or zeros for one that has no tokens.

    A long text is cut into pieces of equal length, and its vector is the mean of theirs. Pieces of
    one length share a pass, so none is padded.
    """
    tokenizer, network = _loaded(model)
    network.to(device)
    by_length: dict[int, list[tuple[int, list[int]]]] = {}
    for row, pieces in enumerate(_pieces(tokenizer, texts, model.piece_tokens)):
        for piece in pieces:
            by_length.setdefault(len(piece), []).append((row, piece))
    sums = torch.zeros(len(texts), model.width)
    for length, numbered in sorted(by_length.items()):
        size = max(1, _PASS_TOKENS // length)
        for start in range(0, len(numbered), size):
            rows, tokens = zip(*numbered[start : start + size], strict=True)
            vectors = _pooled(model, network, torch.tensor(tokens, device=device))
            sums.index_add_(0, torch.tensor(rows), vectors.cpu())
    return F.normalize(sums, dim=1).numpy()


def _pieces(tokenizer: Any, texts: Sequence[str], most_tokens: int) -> list[list[list[int]]]:
    """Return each text's pieces, each between the marks that the tokenizer puts around a text."""
    marked = tokenizer("a", return_special_tokens_mask=True)
    is_mark = marked["special_tokens_mask"]
    opening = marked["input_ids"][: is_mark.index(0)]
    closing = marked["input_ids"][len(opening) + is_mark.count(0) :]
    room = most_tokens - len(opening) - len(closing)
    plain = tokenizer(list(texts), add_special_tokens=False, split_special_tokens=True)
    found = []
    for tokens in plain["input_ids"]:
        parts = np.array_split(tokens, math.ceil(len(tokens) / room)) if tokens else []
        found.append([[*opening, *part.tolist(), *closing] for part in parts])
    return found


@torch.no_grad()
def _pooled(model: TextModel, network: Any, tokens: Tensor) -> Tensor:
    """Return a vector of length one for each piece."""
    outputs = network(input_ids=tokens, attention_mask=torch.ones_like(tokens))
    hidden = outputs.last_hidden_state
    return F.normalize(hidden[:, 0] if model.first_token else hidden.mean(dim=1), dim=1)


@lru_cache(maxsize=1)
def _loaded(model: TextModel) -> tuple[Any, Any]:
    """Return the tokenizer and the network."""
    transformers = quiet_transformers()
    folder = _FILES.unchanged_folder(model.name, model.revision, model.digest)
    try:
        # Whether this is cached must not change the random numbers that follow.
        with torch.random.fork_rng(devices=[]):
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            network = transformers.AutoModel.from_pretrained(
                folder, trust_remote_code=False, use_safetensors=True
            )
    except Exception as error:  # transformers raises many kinds.
        raise FedtailError(
            f"Cannot use {model.name} as a text encoder: {first_line(error)}"
        ) from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise FedtailError(f"{model.name} lacks the files of its tokenizer.")
    return tokenizer, network.float().eval()
