"""A table's texts and images as blocks of features, after its own columns."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from fedtail import files
from fedtail.config.schema import Data, FeaturePrecision
from fedtail.data.dataset import Array, Column, Dataset, Form, hash_arrays
from fedtail.data.row_hashes import table_hashes
from fedtail.errors import FedtailError
from fedtail.events import Monitor
from fedtail.models import frozen
from fedtail.models.fixed.plain_filters import PlainFilters
from fedtail.models.network import Network
from fedtail.models.pretrained import Pretrained, build_encoder
from fedtail.models.text_encoder import USUAL_TEXT_MODEL, TextModel, files_digest, find_text_model
from fedtail.models.word_counts import USUAL_WORD_BUCKETS, word_counts


def pretrained_digests(
    options: Data, network: Network, teacher: Pretrained | None
) -> dict[str, str]:
    """Return a hash of each of a run's pretrained models, by which sites can compare theirs."""
    digests = {}
    if network.pretrained is not None:
        digests["backbone"] = files.digest(frozen.identity_of(network.pretrained))
    if teacher is not None:
        digests["teacher"] = files.digest(frozen.identity_of(teacher))
    if options.text:
        digests["text encoder"] = files_digest(options.text_model or USUAL_TEXT_MODEL)
    return digests


@dataclass(frozen=True)
class Encoders:
    """What turns a table's texts and images into features."""

    text: TextModel | None
    word_buckets: int
    #: A frozen backbone. Without one, images pass through plain filters.
    backbone: Pretrained | None
    #: Whether single letters count as words, and scripts without spaces are split.
    all_words: bool = False

    @classmethod
    def of(cls, options: Data, network: Network) -> "Encoders":
        """Return the encoders that a run's options name."""
        if network.pretrained is not None and not network.frozen:
            raise FedtailError("Only a frozen backbone's features can join a table's or a text's.")
        if not options.text:
            return cls(None, 0, network.pretrained)
        text = find_text_model(options.text_model or USUAL_TEXT_MODEL)
        buckets = USUAL_WORD_BUCKETS if options.word_buckets is None else options.word_buckets
        return cls(text, buckets, network.pretrained, all_words=True)

    def image_encoder(self, image: Form) -> tuple[nn.Module, int]:
        """Return what encodes images of this form, and the number of its features."""
        if self.backbone is not None:
            return build_encoder(self.backbone)
        filters = PlainFilters(image.channels)
        return filters, filters.width

    def form_in_training(self, form: Form) -> Form:
        """Return the form of the table that `joined` gives."""
        columns = list(form.columns)
        for name in form.texts:
            assert self.text is not None
            columns += [Column(name, type="text")] * self.text.width
            columns += [Column(name, type="words")] * self.word_buckets
        if form.image is not None:
            _, width = self.image_encoder(form.image)
            columns += [Column(form.image_column or "", type="image")] * width
        return replace(form, shape=(len(columns),), columns=columns, texts=(), image=None)

    def joined(
        self,
        dataset: Dataset,
        device: torch.device,
        monitor: Monitor | None,
        precision: FeaturePrecision = "float32",
    ) -> Dataset:
        """Return the samples as a table alone. With a `monitor`, features go through the cache."""
        blocks = [dataset.inputs] if dataset.columns else []
        for texts in dataset.texts.values():
            blocks += self._of_texts(texts, device, monitor, precision)
        if dataset.images is not None:
            blocks.append(self._of_images(dataset, device, monitor, precision))
        table = replace(
            dataset,
            inputs=np.concatenate(blocks, axis=1),
            columns=self.form_in_training(dataset.form).columns,
            texts={},
            images=None,
        )
        if monitor is None:
            return table
        return replace(
            table,
            identity=self._identity(dataset),
            hashes_as_read=table_hashes(dataset),
            feature_precision=precision,
        )

    def _identity(self, dataset: Dataset) -> str:
        """Return a hash of what the features come from, since machines round them differently."""
        models = [frozen.identity_of(model) for model in (self.text, self.backbone) if model]
        return hash_arrays([dataset.fingerprint, models, self.word_buckets])

    def _of_texts(
        self,
        texts: Array,
        device: torch.device,
        monitor: Monitor | None,
        precision: FeaturePrecision,
    ) -> list[Array]:
        """Return the encoder's features and any word counts. Equal texts are encoded once."""
        model = self.text
        assert model is not None
        places: dict[str, int] = {}
        rows = np.array([places.setdefault(text, len(places)) for text in texts], np.int64)
        distinct = list(places)
        vectors = frozen.text_features(distinct, model, device, monitor, precision)
        if not self.word_buckets:
            return [vectors[rows]]
        return [vectors[rows], word_counts(distinct, self.word_buckets, self.all_words)[rows]]

    def _of_images(
        self,
        dataset: Dataset,
        device: torch.device,
        monitor: Monitor | None,
        precision: FeaturePrecision,
    ) -> Array:
        images, form = dataset.images, dataset.form.image
        assert images is not None
        assert form is not None
        if self.backbone is None:
            return frozen.encoded(self.image_encoder(form)[0].to(device), images, form)
        return frozen.backbone_features(images, form, self.backbone, device, monitor, precision)
