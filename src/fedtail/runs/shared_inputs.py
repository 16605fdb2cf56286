"""What the runs of one command share: each data source, model and set of features, made once."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from fedtail import files
from fedtail.config.declared import DeclaredSchema, read_schema
from fedtail.config.schema import Config, FeaturePrecision, Model
from fedtail.data import declaring
from fedtail.data.dataset import Dataset, Form, hash_arrays
from fedtail.data.described_classes import with_described_classes
from fedtail.data.description import describe
from fedtail.data.patients.by_site import groups_by_site
from fedtail.data.patients.grouping import with_groups, with_patients_as_units
from fedtail.data.patients.rare_text import (
    without_identifying_columns,
    without_rare_categories,
    without_rare_labels,
)
from fedtail.data.read import sources
from fedtail.data.read.reading import USUAL_SIDE, Reading
from fedtail.errors import FedtailError
from fedtail.events import Monitor, Notice, NoticeKind
from fedtail.hardware import choose_device, threads
from fedtail.models.catalogue import PERCEPTRONS
from fedtail.models.feature_precision import settled_precision
from fedtail.models.frozen import check_encodable, with_features
from fedtail.models.joined_features import Encoders
from fedtail.models.network import Network, find_network
from fedtail.runs.server_data import ServerData, read_server_data

#: The side to which larger images are scaled down for a user's own model.
_USERS_MODEL_SIDE = 224
_PLAIN_FILTERS = (
    "Joined images pass through plain filters, which see less than a model for images alone. For "
    "better features, add a frozen backbone, such as --model facebook/dinov2-small."
)


def largest_side(network: Network) -> int:
    """Return the side to which larger images are scaled down for this network."""
    if network.pretrained is not None:
        return network.pretrained.resolution
    return USUAL_SIDE if network.factory is None else _USERS_MODEL_SIDE


def joins_images(config: Config, network: Network) -> bool:
    """Return whether the images that a table lists may join its other columns, as features."""
    takes_features = network.frozen or config.model.name in PERCEPTRONS
    is_plain = config.training.augment == "none" and config.privacy.epsilon is None
    return takes_features and is_plain


def drafted_schema(dataset: Dataset) -> DeclaredSchema:
    """Return a schema that suits these samples, and names no text that too few patients have."""
    return without_rare_categories(declaring.drafted(dataset), dataset)


def with_patients(dataset: Dataset, config: Config) -> Dataset:
    """Return the data with its groups, and without the columns that identify people."""
    options = config.data
    grouped = without_rare_labels(with_groups(dataset, options))
    if config.privacy.epsilon is not None:
        # A private run's schema is drafted from its patients, but no row may decide its groups.
        return without_identifying_columns(replace(dataset, patients=grouped.patients), options)
    if options.leaves_sites_out:
        by_site = groups_by_site(dataset, options)
        grouped = replace(grouped, groups=by_site, groups_over_sites=grouped.groups)
    # The fingerprint stays that of the data as it was read, whatever is then found in it.
    return replace(without_identifying_columns(grouped, options), identity=dataset.fingerprint)


def encoding_device(config: Config) -> tuple[torch.device, FeaturePrecision]:
    """Return where a run's features are computed, and in which precision."""
    device = choose_device(config.running.device, "float32", heavy=True)
    return device, settled_precision(config.running.feature_precision, device)


class SharedInputs:
    def __init__(self, objects: Mapping[str, Any], monitor: Monitor) -> None:
        self._objects, self._monitor = objects, monitor
        self._networks: dict[Model, Network] = {}
        self._datasets: dict[object, Dataset] = {}
        self._server_files: dict[object, ServerData] = {}

    def network(self, options: Model) -> Network:
        """Return the network that these options name."""
        if options not in self._networks:
            self._networks[options] = find_network(options, self._objects)
        return self._networks[options]

    def read_as_declared(self, config: Config) -> tuple[Dataset, DeclaredSchema | None]:
        """Return a run's data and schema. With no schema, a private run drafts one.

        The other runs of a comparison follow a declared one too, so that all have the same split.
        """
        privacy = config.privacy
        if privacy.declared is not None:
            schema = read_schema(privacy.declared)
            source = self.read(config, declaring.form_of(schema))
        elif privacy.epsilon is not None:
            source = self.read(config)
            schema = drafted_schema(source)
        else:
            return self.read(config), None
        key = id(source), schema.text
        if key not in self._datasets:
            conformed = declaring.conformed(source, schema, bool(config.data.exact_names))
            self._datasets[key] = with_patients_as_units(conformed, config.data)
        return self._datasets[key], schema

    def read(self, config: Config, form: Form | None = None) -> Dataset:
        """Return a run's data, with images at the size that its model asks for."""
        options = config.data
        network = self.network(config.model)
        side, joins = largest_side(network), joins_images(config, network)
        reading = Reading(options, form, joins_images=joins)
        purpose = [
            side,
            bool(options.folds),
            options.leaves_sites_out,
            config.privacy.epsilon is None,
            options.class_names,
        ]
        key = files.digest([options.source, options.test_source, reading.identity(), purpose])
        if key not in self._datasets:
            dataset = sources.load(options, self._objects, side, form, joins)
            if form is None:
                dataset = with_described_classes(with_patients(dataset, config), config)
            self._datasets[key] = dataset
            for line in describe(dataset):
                self._monitor(Notice(line, NoticeKind.ROUTINE))
            for notice in dataset.notices:
                self._monitor(notice)
        return self._datasets[key]

    def server_files(
        self, form: Form, group_column: str | None, network: Network, config: Config
    ) -> ServerData:
        """Return the samples in the server's own files, given the form of the clients' samples."""

        def trainable(source: Dataset) -> Dataset:
            for notice in source.notices:
                self._monitor(notice.prefixed("At the server: "))
            # Features are remembered by their source's id, so the source must stay alive.
            self._datasets[id(source)] = source
            return self.trainable(source, network, config)

        key = repr(form), config.data, network.options
        if key not in self._server_files:
            self._server_files[key] = read_server_data(
                config.data, form, group_column, self._objects, trainable
            )
        return self._server_files[key]

    def identified_with(self, server_files: ServerData, dataset: Dataset) -> Dataset:
        """Return the data set with a fingerprint that also covers the server's files."""
        at_server = [each.dataset.fingerprint for each in server_files.selections]
        if not at_server:
            return dataset
        identity = hash_arrays([dataset.fingerprint, *at_server])
        return self._datasets.setdefault(
            (id(dataset), identity), replace(dataset, identity=identity)
        )

    def trainable(self, source: Dataset, network: Network, config: Config) -> Dataset:
        """Return the data as the trained part of the network sees it."""
        backbone = network.pretrained
        if source.form.needs_encoding:
            return self._joined(source, network, config)
        if backbone is None:
            return source
        check_encodable(source, backbone.name)
        if not network.frozen:
            return source
        if config.training.augment != "none":
            raise FedtailError(
                "A frozen backbone's features are computed once, so they cannot be augmented. Add "
                "--set training.augment=none, or fine-tune with --adapters."
            )
        device, precision = encoding_device(config)
        key = id(source), backbone, precision
        if key not in self._datasets:
            with threads(config.running.workers):
                encoded = with_features(source, backbone, device, self._monitor, precision)
            self._datasets[key] = encoded
        return self._datasets[key]

    def _joined(self, source: Dataset, network: Network, config: Config) -> Dataset:
        """Return a table with the features of its texts and images."""
        if network.pretrained is not None and source.images is None:
            raise FedtailError(
                f"--model {network.pretrained.name} is for images, and this data has none. Give a "
                "text encoder as --text-model."
            )
        device, precision = encoding_device(config)
        models = network.pretrained, network.frozen, config.data.text_model
        key = id(source), models, config.data.word_buckets, precision
        if key not in self._datasets:
            encoders = Encoders.of(config.data, network)
            if source.images is not None and network.pretrained is None:
                self._monitor(Notice(_PLAIN_FILTERS))
            with threads(config.running.workers):
                self._datasets[key] = encoders.joined(source, device, self._monitor, precision)
        return self._datasets[key]
