"""Sentence embeddings of free text, from a frozen encoder on Hugging Face or in a folder.

The encoder's own pooling, dense layers, normalisation and default prompt are used, as in
sentence-transformers. A plain transformer gives the mean of its tokens, or its last token if it is
a causal language model. An E5 model, which has `e5-small`, `e5-base` or `e5-large` in its name or
path, gets the prefix `query: `.

A text that is too long for the encoder (256 tokens for the default one) is cut into equal pieces.
Its embedding is the mean of the pieces' embeddings, scaled to their mean length. A cell may have
100,000 characters. An empty cell gives zeros. Training warns if most cells are empty or all of one
site's are, and prediction warns of each row that lacks a text which most training rows had.

The encoder needs safetensors weights, and its own code is never run. The model file records the
encoder's name and hash, and holds no text or vocabulary. If the encoder's folder moves, pass the
new folder as `fedtail.load(path, network=…)`.

A real site must list the encoder under `code` in its site file. It should list the column under
`text`, so that no run can read the texts as categories. `deploy init` writes both. A site refuses
to train if its encoder has other weights than the server's.
"""

import math
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor
from torch.nn import functional as F

from fedtail.config.schema import FeaturePrecision
from fedtail.data.dataset import Array
from fedtail.errors import FedtailError, first_line, missing_extra
from fedtail.models.feature_precision import computing_in
from fedtail.models.model_folders import (
    TOKENIZER_FILES,
    ModelFiles,
    check_no_random_weights,
    digest_of,
    read_settings,
    revision_of,
    weights_digest,
)
from fedtail.models.pixel_scaling import quiet_transformers

USUAL_TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"

_MODULES, _SENTENCE_SETTINGS = "modules.json", "sentence_bert_config.json"
_PROMPTS = "config_sentence_transformers.json"
#: The folders of the modules after the first have names such as 1_Pooling and 2_Dense.
_MODULE_FILES = (_MODULES, _SENTENCE_SETTINGS, "[0-9]_*/config.json", "[0-9]_*/model.safetensors")
#: The E5 models ask for a prefix in their model cards only.
_E5, _E5_PREFIX = re.compile(r"\be5-(small|base|large)(?!-instruct)", re.IGNORECASE), "query: "
#: The most tokens in a piece for an encoder that takes more, since attention costs their square.
_LONGEST_PIECE = 8192
_PASS_TOKENS = 2048


class TextModel(BaseModel, frozen=True):
    """Which encoder, and how it wants its texts. It is saved with the model."""

    name: str
    revision: str | None
    #: A hash of its transformer's weights.
    digest: str
    #: The number of its features.
    width: int
    #: The most tokens in a piece, with the prompt and the marks that the tokenizer adds.
    piece_tokens: int
    #: A hash of the modules that its folder lists: pooling, dense layers and normalising. If it is
    #: None, they are replaced by the pooling of `first_token`, and then normalising.
    modules: str | None = None
    #: Whether the first token's vector stands for a piece, and not the mean over its tokens.
    first_token: bool = False
    #: What goes in front of each text.
    prompt: str = ""


def _expected_files(folder: Path) -> list[str]:
    """Return the files that sentence-transformers saves for such an encoder."""
    names = ["tokenizer.json", "tokenizer_config.json", _MODULES, _SENTENCE_SETTINGS, _PROMPTS]
    return [*names, *_files_of_modules(folder)]


def _files_of_modules(folder: Path) -> Iterator[str]:
    """Yield the files without which the listed pooling and dense layers cannot be built."""
    for module in read_settings(folder / _MODULES):
        kind = module["type"].rpartition(".")[2]
        if kind in ("Pooling", "Dense"):
            yield f"{module['path']}/config.json"
        if kind in ("Dense", "LayerNorm", "WeightedLayerPooling"):
            yield f"{module['path']}/model.safetensors"


_FILES = ModelFiles("--text-model", (*TOKENIZER_FILES, *_MODULE_FILES, _PROMPTS), _expected_files)
_TRANSFORMER_FILES = ModelFiles(
    "--text-model", TOKENIZER_FILES, lambda _: ["tokenizer_config.json"]
)


def find_text_model(name: str) -> TextModel:
    """Return an encoder's description. It is downloaded, unless it is here already."""
    name = _FILES.located(name)
    folder = _FILES.folder(name)
    config = read_settings(folder / "config.json")
    has_modules = (folder / _MODULES).is_file()
    if "vocab_size" not in config or (config.get("is_encoder_decoder") and not has_modules):
        raise FedtailError(f"{name} is not a text encoder. Try {USUAL_TEXT_MODEL}.")
    digest, modules = weights_digest(folder), _modules_digest(folder)
    pipeline = _pipeline(name, folder, None, (digest, modules))
    prompt = pipeline.prompts.get(pipeline.default_prompt_name) or ""
    if not prompt and _E5.search(f"{name} {config.get('_name_or_path')}"):
        prompt = _E5_PREFIX
    return TextModel(
        name=name,
        revision=revision_of(name, folder),
        digest=digest,
        width=pipeline.get_embedding_dimension(),
        piece_tokens=_most_tokens(pipeline),
        modules=modules,
        prompt=prompt,
    )


def files_digest(name: str) -> str:
    """Return a hash of an encoder's weights and modules, without loading it."""
    folder = _FILES.folder(_FILES.located(name))
    return weights_digest(folder) + _modules_digest(folder)


def _modules_digest(folder: Path) -> str:
    return digest_of(path for pattern in _MODULE_FILES for path in sorted(folder.glob(pattern)))


def _most_tokens(pipeline: Any) -> int:
    """Return how many tokens an encoder takes at once."""
    most = min(pipeline.max_seq_length, _LONGEST_PIECE)
    embeddings = getattr(pipeline.transformers_model, "embeddings", None)
    positions = getattr(embeddings, "position_embeddings", None)
    if isinstance(positions, torch.nn.Embedding) and positions.padding_idx is not None:
        # RoBERTa and its kin count positions from after the padding token's.
        most = min(most, positions.num_embeddings - positions.padding_idx - 1)
    return int(most)


def embedded(
    model: TextModel,
    texts: Sequence[str],
    device: torch.device,
    precision: FeaturePrecision = "float32",
) -> Array:
    """Return the encoder's vector for each text, or zeros for one that has no tokens.

    The encoder would drop the end of a text that is too long for it, so that is cut into pieces.
    """
    pipeline = _loaded(model).to(device)
    with computing_in(precision, device):
        return _vectors(model, pipeline, texts).numpy()


def _vectors(model: TextModel, pipeline: Any, texts: Sequence[str]) -> Tensor:
    """Return what `embedded` does, in float32 on the CPU whatever the encoder computes in."""
    tokenizer = pipeline.tokenizer
    plain = tokenizer(list(texts), add_special_tokens=False, split_special_tokens=True)["input_ids"]
    prompted = tokenizer([model.prompt + text for text in texts])["input_ids"]
    whole, in_pieces = [], []
    for row in (row for row, tokens in enumerate(plain) if tokens):
        if model.modules is not None and len(prompted[row]) <= model.piece_tokens:
            whole.append(row)
        else:
            in_pieces.append(row)

    vectors = torch.zeros(len(texts), model.width)
    for places in _passes([len(prompted[row]) for row in whole]):
        rows = [whole[place] for place in places]
        # The steps of `pipeline.encode`, without its set-up for each of these many small passes.
        features = pipeline.preprocess(
            [texts[row] for row in rows],
            prompt=model.prompt,
            # Some tokenizers have no token to pad with.
            processing_kwargs={"text": {"padding": tokenizer.pad_token is not None}},
        )
        vectors[rows] = _forward(model, pipeline, features)
    if in_pieces:
        vectors[in_pieces] = _means_of_pieces(model, pipeline, [plain[row] for row in in_pieces])
    return vectors


@torch.inference_mode()
def _forward(model: TextModel, pipeline: Any, features: dict[str, Any]) -> Tensor:
    """Return the vectors of one pass of tokenized texts, cut to the width that the encoder asks."""
    placed = {
        name: value.to(pipeline.device) if isinstance(value, Tensor) else value
        for name, value in features.items()
    }
    vectors: Tensor = pipeline(placed)["sentence_embedding"]
    return vectors[:, : model.width].to("cpu", torch.float32)


def _means_of_pieces(model: TextModel, pipeline: Any, texts: Sequence[list[int]]) -> Tensor:
    """Return for each text's tokens the mean of their equal pieces' vectors, at the mean length."""
    opening, closing = _tokens_around(pipeline.tokenizer, model.prompt)
    room = model.piece_tokens - len(opening) - len(closing)
    counts = [math.ceil(len(tokens) / room) for tokens in texts]
    pieces = [
        [*opening, *part.tolist(), *closing]
        for tokens, count in zip(texts, counts, strict=True)
        for part in np.array_split(tokens, count)
    ]
    vectors = torch.zeros(len(pieces), model.width)
    for places in _passes(list(map(len, pieces))):
        tokens = torch.tensor([pieces[place] for place in places])
        features: dict[str, Any] = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        if model.prompt:
            features["prompt_length"] = len(opening)
        vectors[places] = _forward(model, pipeline, features)
    means = [
        F.normalize(of_text.sum(dim=0), dim=0) * of_text.norm(dim=1).mean()
        for of_text in vectors.split(counts)
    ]
    return torch.stack(means)


def _tokens_around(tokenizer: Any, prompt: str) -> tuple[list[int], list[int]]:
    """Return the tokens that go before a text, with the prompt, and those that go after it."""
    marked = tokenizer("a", return_special_tokens_mask=True)
    is_mark = marked["special_tokens_mask"]
    opening = marked["input_ids"][: is_mark.index(0)]
    closing = marked["input_ids"][len(opening) + is_mark.count(0) :]
    return opening + tokenizer(prompt, add_special_tokens=False)["input_ids"], closing


def _passes(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Yield the positions of the inputs for each pass. They have one length, so none is padded."""
    by_length: dict[int, list[int]] = {}
    for position, length in enumerate(lengths):
        by_length.setdefault(length, []).append(position)
    for length, positions in sorted(by_length.items()):
        size = max(1, _PASS_TOKENS // length)
        for start in range(0, len(positions), size):
            yield positions[start : start + size]


@lru_cache(maxsize=1)
def _loaded(model: TextModel) -> Any:
    """Return the encoder that a description was made of, unless its files have changed."""
    if model.modules is None:
        folder = _TRANSFORMER_FILES.unchanged_folder(model.name, model.revision, model.digest)
        pooling = "cls" if model.first_token else "mean"
        return _pipeline(model.name, folder, pooling, (model.digest,))
    folder = _FILES.unchanged_folder(model.name, model.revision, model.digest)
    if _modules_digest(folder) != model.modules:
        raise FedtailError(
            f"The pooling or dense layers of {model.name} are not those it was trained with."
        )
    return _pipeline(model.name, folder, None, (model.digest, model.modules))


@lru_cache(maxsize=1)
def _pipeline(name: str, folder: Path, pooling: str | None, _digests: tuple[str, ...]) -> Any:
    """Return a `SentenceTransformer`. The files' digests tell the cache when they change."""
    quiet_transformers()
    try:
        import sentence_transformers
    except ImportError:
        raise missing_extra("Free text", "pretrained", "sentence-transformers") from None
    try:
        # Whether this is cached must not change the random numbers that follow.
        with torch.random.fork_rng(devices=[]):
            pipeline = _built(sentence_transformers, name, folder, pooling)
            network = pipeline.transformers_model
            _, loading = type(network).from_pretrained(
                folder, output_loading_info=True, use_safetensors=True
            )
    except FedtailError:
        raise
    except Exception as error:  # The libraries raise many kinds.
        raise FedtailError(f"Cannot use {name} as a text encoder: {first_line(error)}") from error
    check_no_random_weights(name, loading["missing_keys"])
    if len(pipeline.tokenizer) <= len(pipeline.tokenizer.all_special_ids):
        raise FedtailError(f"{name} lacks the files of its tokenizer.")
    if not set(pipeline.modalities) <= {"text", "message"}:
        # It would open any text that looks like the path or the address of an image.
        raise FedtailError(f"{name} takes more than text. Try {USUAL_TEXT_MODEL}.")
    return pipeline.float().eval()


def _built(library: Any, name: str, folder: Path, pooling: str | None) -> Any:
    """Return the folder's own modules, or its transformer with the pooling that is named."""
    layers = library.sentence_transformer.modules
    safely = {"use_safetensors": True}
    if pooling is not None:
        transformer = layers.Transformer(str(folder), model_kwargs=safely)
        pool = layers.Pooling(transformer.get_embedding_dimension(), pooling)
        return library.SentenceTransformer(
            modules=[transformer, pool, layers.Normalize()], device="cpu", local_files_only=True
        )
    for needed in _files_of_modules(folder):
        if not (folder / needed).is_file():
            raise FedtailError(f"{name} lacks {needed}, which its {_MODULES} asks for.")
    if (folder / "1_Pooling").is_dir() and not (folder / _MODULES).is_file():
        raise FedtailError(f"{name} lacks {_MODULES}, without which its pooling would be ignored.")
    return library.SentenceTransformer(
        str(folder), device="cpu", local_files_only=True, model_kwargs=safely
    )
