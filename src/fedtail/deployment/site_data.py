"""A site's own samples: reading and splitting them, and the summaries that leave."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedtail.config.deployment_options import SiteOptions
from fedtail.config.options import separated
from fedtail.config.schema import NOTATION, Config
from fedtail.data import names
from fedtail.data.cache import remembered
from fedtail.data.dataset import TEST, TRAIN, UNUSED, VALIDATION, Array, Dataset, Form
from fedtail.data.description import describe
from fedtail.data.join import at_site
from fedtail.data.preprocessing import summarise
from fedtail.data.read import paths, sources
from fedtail.data.read.images.decode import survey
from fedtail.data.read.images.labelled import LabelledImages
from fedtail.data.read.images.listed import listed_album
from fedtail.data.read.reading import Reading
from fedtail.data.read.tables.columns import summed
from fedtail.data.read.tables.reader import profiles
from fedtail.data.split import holdout
from fedtail.data.split.assignment import Split
from fedtail.deployment.identity import log
from fedtail.deployment.terms import CLASS_COUNTS
from fedtail.events import silent
from fedtail.hardware import choose_device
from fedtail.models.frozen import check_encodable, with_features
from fedtail.models.network import Network


def _wanted(site: SiteOptions, config: Config, form: Form | None = None) -> Reading:
    own = {name: value for name in NOTATION if (value := getattr(site, name)) is not None}
    own |= {"source": site.data, "test_source": site.test_data}
    return Reading(config.data.model_copy(update=own), form)


def outline(site: SiteOptions, config: Config) -> dict[str, Any]:
    """The shape of the data: its columns' profiles, its images' sizes, or its fixed form."""
    wanted = _wanted(site, config)
    found = paths.find(sources.locate(site.data), wanted)
    if isinstance(found, Dataset):
        return {"form": asdict(found.form)}
    if not isinstance(found, LabelledImages):
        tables = paths.table_roles(found, wanted)
        if len(found) > 1 or not (album := listed_album(tables[min(tables)], found[0], wanted)):
            own = summed({name: profiles(table, wanted) for name, table in tables.items()})[0]
            return {"columns": {name: asdict(profile) for name, profile in own.items()}}
        found = album
    return {"images": asdict(survey(found.pictures))}


def own_split(site: SiteOptions, config: Config, network: Network, form: Form, run: str) -> Split:
    """The samples as training sees them. They are read once a run, and then come from the cache."""

    def read() -> Dataset:
        wanted = _wanted(site, config, form)
        dataset = sources.read(site.data, replace(wanted, cached=False))
        dataset = at_site(sources.with_test_data(dataset, wanted, {}), site.name)
        for line in (*describe(dataset), *dataset.notices):
            log(Path(site.out), line)
        if network.pretrained is not None:
            check_encodable(dataset, network.pretrained.name)
            if network.frozen:
                device = choose_device(site.device, "float32")
                dataset = with_features(dataset, network.pretrained, device, silent)
        return replace(dataset, sides=_sides(dataset, site, config), identity=None)

    dataset = remembered(["site", run, site.name, site.data], read)
    assert dataset.sides is not None
    return Split(
        dataset, [site.name], np.zeros(len(dataset.labels), np.int64), dataset.sides, "natural"
    )


def _sides(dataset: Dataset, site: SiteOptions, config: Config) -> Array:
    options = config.data
    sides = (
        np.full(len(dataset.labels), TRAIN, np.int8)
        if dataset.sides is None
        else dataset.sides.copy()
    )
    shares = {TEST: options.test_share, VALIDATION: options.validation}
    if options.test_clients:
        tested = names.key(site.name) in map(
            names.key, separated(options.test_clients, site.name.__eq__)
        )
        sides[:], shares[TEST] = TEST if tested else np.where(sides == TEST, UNUSED, sides), 0
    for side, share in shares.items():
        if not (site.hold_out and share) or (sides == side).any():
            continue
        if dataset.groups is None:
            holdout.stratified(dataset, sides, side, share, config.seed)
        else:
            # No group may stay for the sake of a rare class, since other sites could not know.
            sides[
                (sides == TRAIN) & holdout.group_falls(dataset.groups, side, share, config.seed)
            ] = side
    for line in holdout.keep_groups_apart(dataset, sides):
        log(Path(site.out), line)
    return sides


def digest_of(split: Split, site: SiteOptions) -> dict[str, Any]:
    """What the server needs for the class list, the category lists and the scaling."""
    dataset, rows = split.dataset, np.flatnonzero(split.sides == TRAIN)
    held = {
        name: np.bincount(
            dataset.labels[split.sides == side], minlength=len(dataset.classes)
        ).tolist()
        for name, side in (("validation", VALIDATION), ("test", TEST))
    }
    told = {"classes": list(dataset.classes), "size": len(rows), **held}
    if CLASS_COUNTS in site.allow:
        told[CLASS_COUNTS] = split.counts[0].tolist()
    if len(rows):
        own = summarise(dataset, rows)
        told["values"] = own.rows
        told["moments"] = torch.tensor(np.stack([own.count, own.mean, own.scatter, own.graded]))
        told["categories"] = [
            [
                name
                for code, name in enumerate(column.categories or ())
                if (index, code) in own.categories
            ]
            for index, column in enumerate(dataset.columns)
        ]
    return told
