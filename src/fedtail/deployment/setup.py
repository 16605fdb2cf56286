"""Before round one: agreeing on the columns, the classes and the scaling, from sites' summaries."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel

from fedtail.config.schema import Config, Data
from fedtail.data import limits
from fedtail.data.dataset import Form
from fedtail.data.join import united
from fedtail.data.names import Finder, ordered_names
from fedtail.data.preprocessing import Moments, Preprocessing
from fedtail.data.read.images.decode import Survey, common_form
from fedtail.data.read.reading import Reading
from fedtail.data.read.tables.columns import Profile, decide
from fedtail.data.split.census import Census
from fedtail.deployment.checks import counted, like
from fedtail.deployment.roster import RejectedError
from fedtail.deployment.terms import CLASS_COUNTS
from fedtail.errors import FedtailError, listing
from fedtail.models.frozen import feature_columns
from fedtail.models.network import Network
from fedtail.runs.server_setup import fit_preprocessing
from fedtail.runs.shared_inputs import largest_side

_MOST_SAMPLES = 10**9


class SetupRecord(BaseModel, frozen=True):
    """What the sites told. The server keeps it, so that it can resume without asking again."""

    run: str
    form: Form
    preprocessing: Preprocessing
    classes: tuple[str, ...]
    #: Training samples by site and class, and held-out samples by site and split.
    counts: dict[str, list[int]]
    held: dict[str, dict[str, int]]
    #: All samples by class, and the test ones.
    totals: list[int]
    tested: list[int]
    notices: list[str]

    def census(self) -> Census:
        held = (sum(own.get(s, 0) for own in self.held.values()) for s in ("validation", "test"))
        return Census(
            self.classes, list(self.counts), np.array([*self.counts.values()]), "natural", *held
        )


def checked_outline(_: str, reply: dict[str, Any]) -> Form | Survey | dict[str, Profile]:
    if "form" in reply:
        return Form.of(reply["form"])
    if "images" in reply:
        return Survey(**reply["images"])
    return {
        str(name): Profile(**{key: counted(n, 0, _MOST_SAMPLES, "cells") for key, n in own.items()})
        for name, own in reply["columns"].items()
    }


def agreed_form(
    outlines: Mapping[str, Any], options: Data, network: Network
) -> tuple[Form, list[str]]:
    """The form that every site's samples will take, and notices."""
    kinds = {
        name: "a table"
        if isinstance(own, dict)
        else "image files"
        if isinstance(own, Survey)
        else f"{own.kind}s of shape {own.shape}"
        for name, own in outlines.items()
    }
    first = next(iter(outlines.values()))
    if len(set(kinds.values())) > 1:
        raise FedtailError(
            f"The sites' data differs: {listing(f'{n} has {k}' for n, k in kinds.items())}."
        )
    if isinstance(first, Form):
        return first, []
    if isinstance(first, Survey):
        return common_form(
            outlines.values(), Reading(options, largest_side=largest_side(network))
        ), []
    columns, notices = decide(outlines, options)
    for column in columns:
        if lacking := [name for name, own in outlines.items() if not Finder(own)(column.name)]:
            raise FedtailError(
                f"The column {column.name!r} is missing at {listing(lacking)}. Add it there, empty "
                "if need be, or leave it out everywhere with data.ignore."
            )
    return Form("table", (len(columns),), columns, pixels=False), notices


def checked_digest(_: str, reply: dict[str, Any]) -> dict[str, Any]:
    size, classes = counted(reply["size"], 0, _MOST_SAMPLES, "samples"), reply["classes"]
    counted(len(set(map(str.strip, classes))), len(classes), limits.CLASSES, "classes")
    for key in ("validation", "test", *[CLASS_COUNTS] * (CLASS_COUNTS in reply)):
        counted(len(reply[key]), len(classes), len(classes), "classes")
        total = sum(counted(own, 0, _MOST_SAMPLES, "samples") for own in reply[key])
        if key == CLASS_COUNTS:
            counted(total, size, size, "samples in its classes")
    if size:
        moments = reply["moments"]
        like(moments, torch.zeros(4, moments.shape[1], dtype=torch.float64), "summary", size)
        if moments[[0, 2, 3]].min() < 0 or moments[0].max() > counted(
            reply["values"], size, 2**62, "values"
        ):
            raise RejectedError("its summary cannot be that of its samples")
    return reply


def findings(
    run: str,
    form: Form,
    digests: Mapping[str, dict[str, Any]],
    config: Config,
    network: Network,
    notices: list[str],
) -> SetupRecord:
    exact, sites = bool(config.data.exact_names), ordered_names(digests)
    classes, positions = united([digests[name]["classes"] for name in sites], exact)
    if len(classes) < 2:
        raise FedtailError(
            f"The sites have only the class {classes[0]!r}. Training needs two or more."
        )

    def by_class(key: str) -> Any:
        table = np.zeros((len(sites), len(classes)), np.int64)
        for row, name, own in zip(table, sites, positions, strict=True):
            row[own] = digests[name].get(key, 0)
        return table

    counts, validation, test = map(by_class, (CLASS_COUNTS, "validation", "test"))
    if guessed := [
        name for name in sites if CLASS_COUNTS not in digests[name] and digests[name]["size"]
    ]:
        notices = [
            *notices,
            f"Class counts are estimated from held-out samples for {listing(guessed)}.",
        ]
        for at in map(sites.index, guessed):
            shares = (
                validation[at] + test[at] + 0.5 * np.isin(range(len(classes)), positions[at])
            ).cumsum()
            counts[at] = np.diff(
                (shares / shares[-1] * digests[sites[at]]["size"]).round(), prepend=0
            )
    if not (training := [digests[name] for name in sites if digests[name]["size"]]):
        raise FedtailError("No site has any training samples.")
    seen = form
    if network.frozen:
        width = training[0]["moments"].shape[1]
        seen = Form("table", (width,), feature_columns(width), form.white, pixels=False)
    channels = seen.shape[-1 if seen.kind == "image" else 0]
    if odd := [
        name
        for name in sites
        if digests[name]["size"] and digests[name]["moments"].shape[1] != channels
    ]:
        raise FedtailError(
            f"The summary from {listing(odd)} does not have {channels} channels or columns."
        )
    seen, summaries = _summaries(seen, training, exact)
    return SetupRecord(
        run=run,
        form=form,
        preprocessing=fit_preprocessing(seen, summaries, network),
        classes=tuple(classes),
        counts=dict(zip(sites, counts.tolist(), strict=True)),
        held={
            n: {s: sum(digests[n][s]) for s in ("validation", "test") if any(digests[n][s])}
            for n in sites
        },
        totals=(counts + validation + test).sum(axis=0).tolist(),
        tested=test.sum(axis=0).tolist(),
        notices=notices,
    )


def _summaries(
    form: Form, digests: Sequence[dict[str, Any]], exact: bool
) -> tuple[Form, list[Moments]]:
    """The form with all sites' categories, and each site's summary."""
    columns, pairs = list(form.columns), set[tuple[int, int]]()
    for index, column in enumerate(columns):
        if column.categories is not None:
            every = united([list(map(str, own["categories"][index])) for own in digests], exact)[0]
            columns[index] = replace(column, categories=every)
            pairs |= {(index, code) for code in range(len(every))}
    summaries = []
    for own in digests:
        count, mean, scatter, graded = own["moments"].numpy()
        summaries.append(Moments(own["values"], count, mean, scatter, graded, frozenset(pairs)))
    return replace(form, columns=columns), summaries
