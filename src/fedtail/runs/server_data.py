"""The samples that a server holds itself, for methods that train on them.

`--server-data` gives labelled samples, and `--server-unlabelled` samples whose labels are not
read. Each is any source that `--data` takes, with the same columns or the same kind of images. It
is read with the same options, and scaled as the clients' samples are. Of a source with sides of its
own, only the training side is used. The labelled samples must have every class that clients train
on, and no class that the data lacks.

A benchmark can take both sets from its own data. `data.server_per_class` sets so many training
samples of each class aside before the long tail is cut, and at most half of a class. What
`--imbalance` then cuts is the unlabelled set. No client has any of these, under any method.

A simulation leaves out a server's sample that equals a test or validation sample, or shares its
patient or group. `--group-column none` keeps the equal ones. A real server cannot see its sites'
samples, so its operator must make sure of this.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from fedtail.config.schema import Data
from fedtail.data.dataset import TEST, TRAIN, VALIDATION, Array, Dataset, Form
from fedtail.data.feed import Feed, storable
from fedtail.data.names import positions
from fedtail.data.patients.grouping import with_groups
from fedtail.data.patients.ids import NO_ID
from fedtail.data.read import sources
from fedtail.data.read.reading import Reading
from fedtail.data.split.assignment import Split
from fedtail.errors import FedtailError, listing
from fedtail.events import Notice, NoticeKind
from fedtail.methods.views import ServerSamples
from fedtail.runs.setup import Setup, training_device
from fedtail.store.sample_hashes import keyed_hashes


@dataclass(frozen=True)
class Selection:
    """Some of a data set's samples."""

    #: As training sees it.
    dataset: Dataset
    #: A keyed hash of each of its samples, as they were read.
    hashes: Array
    rows: Array


@dataclass(frozen=True)
class ServerData:
    """A server's samples before they are scaled."""

    labelled: Selection | None = None
    unlabelled: Selection | None = None

    @property
    def selections(self) -> list[Selection]:
        """Those of the two sets that it has, with the labelled one first."""
        return [each for each in (self.labelled, self.unlabelled) if each is not None]


def read_server_data(
    options: Data,
    form: Form,
    group_column: str | None,
    objects: Mapping[str, Any],
    trainable: Callable[[Dataset], Dataset],
) -> ServerData:
    """Return the server's files, in the `form` of the clients' samples."""

    def read(source: str | None, labelled: bool) -> Selection | None:
        if source is None:
            return None
        reading = Reading(options, form, labelled, known_group=group_column, finds_ids=True)
        # A cached table may have been read without its ids.
        reading = replace(reading, cached=form.kind != "table")
        dataset = sources.read(objects.get(source, source), reading)
        dataset = with_groups(dataset, options, group_column)
        rows = np.arange(len(dataset.labels))
        if dataset.sides is not None:
            rows = rows[dataset.sides == TRAIN]
        return Selection(trainable(dataset), keyed_hashes(dataset), rows)

    return ServerData(read(options.server_source, True), read(options.server_unlabelled, False))


def simulated_server_data(
    from_files: ServerData, split: Split, hashes: Array, options: Data
) -> tuple[ServerData, list[Notice]]:
    """Return the files' samples or the split's, less any that would give held-out ones away.

    `hashes` are those of the split's samples.
    """
    labelled, unlabelled = from_files.labelled, from_files.unlabelled
    if options.server_per_class:
        labelled = Selection(split.dataset, hashes, split.at_server)
        unlabelled = unlabelled or Selection(split.dataset, hashes, split.cut)
    given = ServerData(labelled, unlabelled)
    kept = ServerData(*(_apart(each, split, hashes, options) for each in given.selections))
    counts = [len(each.rows) for each in kept.selections]
    text = f"The server holds {counts[0]:,} labelled samples and {sum(counts[1:]):,} unlabelled."
    notices = [Notice(text, NoticeKind.ROUTINE)]
    left_out = sum(len(each.rows) for each in given.selections) - sum(counts)
    if left_out:
        text = (
            f"Left out {left_out:,} of the server's samples that are copies of held-out samples, "
            "or share a patient or group with one."
        )
        notices.append(Notice(text))
    return kept, notices


def _apart(selection: Selection, split: Split, hashes: Array, options: Data) -> Selection:
    """Return the samples that share no patient, group or content with a held-out one."""
    server, clients = selection.dataset, split.dataset
    keys = [(server.patients, clients.patients), (server.groups, clients.groups)]
    if not options.declines_groups:
        keys.append((selection.hashes, hashes))
    is_held_out = np.isin(split.sides, (TEST, VALIDATION))
    rows = selection.rows
    for server_keys, clients_keys in keys:
        if server_keys is not None and clients_keys is not None:
            held_out_keys = clients_keys[is_held_out & (clients_keys != NO_ID)]
            rows = rows[~np.isin(server_keys[rows], held_out_keys)]
    return replace(selection, rows=rows)


def with_server_samples(setup: Setup, data: ServerData) -> Setup:
    """Return the run with these samples at its server, scaled as the clients' samples are."""
    assert data.labelled is not None
    schema = setup.schema
    labels = _labels(data.labelled, setup)
    stored = [
        storable(
            schema.preprocessing, each.dataset.inputs[each.rows], each.dataset.columns, schema.dtype
        )
        for each in data.selections
    ]
    inputs = np.concatenate(stored)
    feed = Feed(schema.preprocessing, inputs, torch.device("cpu"), schema.dtype)
    device = training_device(setup.config, setup.method)
    samples = ServerSamples(torch.from_numpy(labels), len(inputs), device, feed.batch)
    return replace(setup, learner=setup.learner.model_copy(update={"server_samples": samples}))


def _labels(labelled: Selection, setup: Setup) -> Array:
    """Return each sample's position among the run's classes, or refuse classes that differ."""
    classes, dataset = setup.schema.target.classes, labelled.dataset
    given = dataset.labels[labelled.rows]
    labels: Array = np.array(positions(dataset.classes, classes), np.int64)[given]
    unknown = [dataset.classes[label] for label in np.unique(given[labels < 0])]
    if unknown:
        raise FedtailError(
            f"--server-data has classes that the clients' data lacks: {listing(unknown)}. Leave "
            f"those samples out, or spell their labels as the clients do: {listing(classes)}."
        )
    is_lacking = (np.bincount(labels, minlength=len(classes)) == 0) & (setup.census.totals > 0)
    if is_lacking.any():
        lacking = np.array(classes, object)[is_lacking]
        raise FedtailError(
            f"The server has no labelled sample of {listing(lacking)}, so its training would "
            "unlearn those classes. Give --server-data some of every class, other than copies of "
            "held-out samples."
        )
    return labels
