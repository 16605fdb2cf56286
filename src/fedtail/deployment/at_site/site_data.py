"""A site's own samples: their outline, and reading and splitting them.

With `--group-column`, sites hold out patients by a hash of the id, so that they agree on a patient
whom they share. A rare class's held-out share then varies by chance.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import asdict, fields, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from fedtail.agreement.columns import COLUMN_SUMMARIES
from fedtail.config.declared import read_schema
from fedtail.config.deployment_options import SiteOptions
from fedtail.config.options import separated
from fedtail.config.schema import Config, Data
from fedtail.data.cache import forget, remembered
from fedtail.data.dataset import TEST, TRAIN, UNUSED, Array, Dataset, Form
from fedtail.data.declaring import conformed
from fedtail.data.description import describe
from fedtail.data.join import at_site
from fedtail.data.left_out import added
from fedtail.data.names import Finder
from fedtail.data.patients.grouping import with_groups, with_patients_as_units
from fedtail.data.patients.rare_text import (
    identifying_columns,
    nameable_categories,
    subgroup_counts,
)
from fedtail.data.read import paths, sources
from fedtail.data.read.declared_samples import read_declared
from fedtail.data.read.images.decode import LabelledImages, survey
from fedtail.data.read.images.listed import images_in_table
from fedtail.data.read.label_kind import are_several
from fedtail.data.read.mixed_inputs import images_to_join, without_paths
from fedtail.data.read.reading import Reading
from fedtail.data.read.tables.columns import OPTIONAL_COUNTS, Profile, summed
from fedtail.data.read.tables.mending import check_mends
from fedtail.data.read.tables.reader import profiles
from fedtail.data.read.tables.roles import Roles
from fedtail.data.read.user_files import UserFile
from fedtail.data.split.assignment import Split, make_split
from fedtail.data.split.folds import folds_of, without_sites
from fedtail.data.split.split_file import read_split
from fedtail.data.subgroups import ValueCounts, check_subgroups
from fedtail.deployment.at_site.conditions import without_classes
from fedtail.deployment.at_site.minimum_count import (
    with_few_kept_for_training,
    without_small_counts,
)
from fedtail.deployment.at_site.site_files import Dealt, read_dealt
from fedtail.deployment.records import log
from fedtail.errors import FedtailError, RefusalError, listing
from fedtail.events import Notice
from fedtail.files import make_folder
from fedtail.hardware import USUAL_THREADS
from fedtail.models.network import find_network
from fedtail.report.formats.terminal import ProgressBar
from fedtail.runs.shared_inputs import SharedInputs, joins_images
from fedtail.store.sample_hashes import keyed_hashes, write_hashes
from fedtail.sums.raw_data import Nameable, RawData
from fedtail.sums.site import Site

#: In an outline: that some sample has several labels, or none.
MULTI_LABEL = "several labels"


class SiteData(RawData):
    """A real site's files while the schema is agreed. They are read when first needed."""

    def __init__(self, site: SiteOptions, config: Config, read: Callable[[], Split]) -> None:
        self.options = config.data
        self._site = site
        self._config = config
        self._read = read
        self._moments = {}

    @cached_property
    def split(self) -> Split:
        return self._read()

    def outline(self) -> dict[str, Any]:
        """Return the shape of the data, as `outline` does."""
        return outline(self._site, self._config)

    def nameable(self, site: str) -> Nameable:
        """Return the categories that it may name. A column that identifies patients has none."""
        dealt = dealt_to(self._site).categories
        if dealt is not None:
            return dealt
        identifying = identifying_columns(self.dataset, self.options)
        nameable = nameable_categories(self.dataset, self.rows(site))
        return [
            [""] if column.name in identifying else categories
            for column, categories in zip(self.dataset.columns, nameable, strict=True)
        ]

    def subgroup_counts(self) -> ValueCounts:
        """Return its counts of the values that make subgroups, as far as it may name them."""
        dealt = dealt_to(self._site).subgroup_counts
        if dealt is not None:
            return dealt
        used = np.flatnonzero(self.split.sides != UNUSED)
        return subgroup_counts(self.dataset, used, self.options)


def site_data(site: Site) -> SiteData:
    """Return the files of a real site."""
    assert isinstance(site.raw, SiteData)
    return site.raw


def outline(site: SiteOptions, config: Config) -> dict[str, Any]:
    """Return the shape of the data, and whether its labels cannot be one class a sample."""
    reading = _reading(site, config)
    found = paths.find(sources.locate(site.data), reading)
    if isinstance(found, Dataset):
        labels = [found.labels]
        described = {"form": asdict(replace(found.form, multi_label=False))}
    elif isinstance(found, LabelledImages):
        labels = []
        described = {"images": asdict(survey(found.pictures))}
    else:
        tables = paths.table_roles(found, reading)
        labels = [table.fields["labels"] for table in tables.values()]
        described = _table_outline(site, config, tables, found, reading)
    if any(are_several(some, reading.options) for some in labels):
        return {**described, MULTI_LABEL: True}
    return described


def _table_outline(
    site: SiteOptions,
    config: Config,
    tables: dict[str, Roles],
    files: Sequence[UserFile],
    reading: Reading,
) -> dict[str, Any]:
    """Return the profiles of some tables' columns, and the sizes of any images that they list."""
    reading = replace(reading, joins_images=joins_images(config, find_network(config.model, {})))
    listed = images_to_join(tables, dict(zip(tables, files, strict=True)), reading)
    described: dict[str, Any] = {}
    if listed:
        described["image column"] = listed[min(listed)].column
        tables = {name: without_paths(table, listed[name]) for name, table in tables.items()}
        pictures = [images.pictures for images in listed.values()]
        described["images"] = asdict(survey(lambda: chain(*(some() for some in pictures))))
    elif len(tables) == 1:
        images = images_in_table(tables[min(tables)], files[0], reading)
        if images is not None:
            return {"images": asdict(survey(images.pictures))}
    columns, _ = summed({name: profiles(table, reading) for name, table in tables.items()})
    names = [name for table in tables.values() for name in table.cells.fields]
    check_mends(site.data_options(Data(source="")).mends, names, [site.name])
    if site.columns is not None:
        columns = _agreed_columns(site, config.data, columns, names)
    is_allowed = site.allow is None or COLUMN_SUMMARIES.name in site.allow
    withheld = () if is_allowed else OPTIONAL_COUNTS
    return {
        **described,
        "columns": {
            name: {kind: count for kind, count in asdict(profile).items() if kind not in withheld}
            for name, profile in columns.items()
        },
    }


def _agreed_columns(
    site: SiteOptions, options: Data, found: dict[str, Profile], in_table: list[str]
) -> dict[str, Profile]:
    """Return the profiles of the listed columns. Those that the run ignores get blank ones."""
    absent = [name for name in site.columns or () if not Finder(in_table)(name)]
    if absent:
        raise RefusalError(f"its table lacks {listing(absent)}, which its `columns` list has")
    is_listed = Finder(site.columns or ())
    agreed = {name: profile for name, profile in found.items() if is_listed(name)}
    for name in separated(options.ignore, is_listed):
        if not is_listed(name):
            agreed[name] = Profile(*[0] * len(fields(Profile)))
    return agreed


def site_split(
    site: SiteOptions, config: Config, form: Form, run: str, left_out: Collection[str] = ()
) -> Split:
    """Return the samples as training sees them, without the classes that are `left_out`.

    They are read once a run, and then cached.
    """
    identity = _in_cache(site, run)
    read = partial(_read_and_split, site, config, form, run)
    dataset = remembered(identity, read)
    if form.columns and dataset.form.own_columns != len(form.columns):
        # The server has left out columns that identify patients since they were read.
        forget(identity)
        dataset = remembered(identity, read)
    if site.min_count is not None:
        dataset = without_small_counts(dataset, site.min_count)
    dataset = without_classes(dataset, left_out)
    assert dataset.sides is not None
    owners = np.zeros(len(dataset.labels), np.int64)
    return Split(dataset, [site.name], owners, dataset.sides, "natural")


def has_fingerprint(dataset: Dataset, stored: str) -> bool:
    """Return whether a stored hash is that of these samples, as they were read or as encoded."""
    if stored == dataset.fingerprint:
        return True
    return stored == replace(dataset, hashes_as_read=None).fingerprint


def with_stored_sides(split: Split, path: Path) -> Split:
    """Return the split with the sides that the site stored when the run began.

    It stays as it is if the file uses other samples, as it does once `min_count` has been raised.
    """
    try:
        sides = read_split(path, split.dataset).sides
    except FedtailError:
        return split
    if ((sides == UNUSED) != (split.sides == UNUSED)).any():
        return split
    return replace(split, dataset=replace(split.dataset, sides=sides), sides=sides)


def read_samples(site: SiteOptions, config: Config, form: Form) -> Dataset:
    """Return all the site's samples. In a private run, that succeeds whatever its rows hold."""
    reading = _reading(site, config, form)
    schema = None if config.privacy.declared is None else read_schema(config.privacy.declared)
    if schema is None:
        source = sources.read(site.data, replace(reading, cached=False))
        source = sources.with_test_data(source, reading, {})
    else:
        source = read_declared(schema, reading.options, site.name)
    source = at_site(source, site.name)
    if site.groups is not None:
        source = replace(source, groups=read_groups(site.groups, len(source.labels)))
    if schema is None:
        return source
    if config.data.named_group is not None and source.groups is None:
        raise RefusalError("its data has no columns for --group-column to name")
    return conformed(source, schema, reading.exact, may_be_empty=True)


def _read_and_split(site: SiteOptions, config: Config, form: Form, run: str) -> Dataset:
    is_private = config.privacy.declared is not None
    source = read_samples(site, config, form)
    ids_are_shared = source.groups is not None
    dealt = dealt_to(site)
    holds_out = site.hold_out
    if site.dealt is not None:
        source = replace(source, subgroups=dealt.subgroups, patients=dealt.patients)
    check_subgroups(source.subgroups, config.data)
    if is_private:
        source = with_patients_as_units(source, config.data)
        holds_out = site.hold_out and site.test_data is None
    elif site.dealt is None:
        source = with_groups(source, site.data_options(config.data))

    here = config.changed("running", device=site.device, workers=USUAL_THREADS)
    with ProgressBar() as progress:
        inputs = SharedInputs({}, progress)
        dataset = inputs.trainable(source, inputs.network(config.model), here)
    split = make_split(
        dataset, config, sees_all=False, holds_out=holds_out, ids_are_shared=ids_are_shared
    )
    if config.data.is_fold_of_sites:
        split = without_sites(split, config.data.test_clients, sees_all=False)
    elif config.data.fold is not None and dealt.folds is not None:
        split = split.testing_on(dealt.folds == config.data.fold)
    elif config.data.fold is not None and site.hold_out:
        split = split.testing_on(folds_of(split, config, sees_all=False) == config.data.fold)
    has_own_sides = source.sides is not None and (source.sides != TRAIN).any()
    if site.min_count is not None and not (has_own_sides or config.data.test_clients):
        split = with_few_kept_for_training(split, site.min_count)
    if config.data.fold is None:
        _keep_hashes(Path(site.out, run), source, split)
    described = describe(source) if len(source.labels) else []
    for notice in (*map(Notice, described), *source.notices, *split.remarks):
        log(Path(site.out), notice.text, notice.with_cells)
    left_out = added(dataset.left_out, split.left_out)
    return replace(dataset, sides=split.sides, left_out=left_out, identity=None)


def _keep_hashes(folder: Path, source: Dataset, split: Split) -> None:
    """Write the hashes by which a later evaluation knows the rows that this run trains on."""
    make_folder(folder.parent)
    make_folder(folder)
    write_hashes(folder, keyed_hashes(source), split.sides == TRAIN, split.sides == TEST)


def dealt_to(site: SiteOptions) -> Dealt:
    """Return what a rehearsal's site is told of the simulation. A real site is told nothing."""
    return Dealt() if site.dealt is None else read_dealt(Path(site.dealt))


def drop_copies(site: SiteOptions, runs: Iterable[str]) -> None:
    """Delete these runs' decoded samples from the cache. A run that goes on reads them again."""
    for run in runs:
        forget(_in_cache(site, run))


def _in_cache(site: SiteOptions, run: str) -> list[str]:
    return ["site", run, site.name, site.data]


def read_groups(path: str, samples: int) -> Array:
    """Return the group of each sample, from the file that a site names under `groups`."""
    try:
        groups = np.load(path, allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise FedtailError(f"Cannot read the groups in {path}: {error}") from None
    if (
        not isinstance(groups, np.ndarray)
        or groups.shape != (samples,)
        or groups.dtype.kind not in "iu"
    ):
        raise FedtailError(f"{path} must hold one whole number for each of {samples:,} samples.")
    return groups.astype(np.uint64)


def _reading(site: SiteOptions, config: Config, form: Form | None = None) -> Reading:
    return Reading(site.data_options(config.data), form, site=site.name)
