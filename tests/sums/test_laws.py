"""The three laws of every statistic, tried on the arguments that real fits give it.

Sums over any split equal the pooled one, masked totals equal plain ones, and replies have the
layout that is declared.
"""

import tempfile
from contextlib import chdir, closing
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from support import prepared

import fedtail.deployment.consent  # noqa: F401
from fedtail.agreement.columns import VALUE_BINS, CoarseHistograms, FineHistograms
from fedtail.agreement.counts import HOLDERS, SetUpStatistic
from fedtail.config.schema import Config, Data
from fedtail.data.split.assignment import Split
from fedtail.deployment import wire
from fedtail.evaluation.outcomes import score_for
from fedtail.evaluation.predictions import SentModel
from fedtail.evaluation.score import SITE_PAIRS, NoisyScore
from fedtail.evaluation.shuffle import Shuffle
from fedtail.hardware import repeatable
from fedtail.logistic.comparator import AgainstRegression
from fedtail.runs.prepare import nameable_before_dealing
from fedtail.scoring.within_sites import SitePairs
from fedtail.simulation.guarded_sites import simulated_federation
from fedtail.site_models import NetworkRisks, OwnModel, SiteSpread, TrainingDerivatives
from fedtail.sums.checks import check_reply
from fedtail.sums.federation import Federation
from fedtail.sums.policy import Disclosure, Policy
from fedtail.sums.raw_data import RawData
from fedtail.sums.site import Holdings, Site, answer
from fedtail.sums.statistic import Statistic
from fedtail.sums.transport import InProcess

SITES = ["a", "b", "c"]
#: These are the same under masks, but by their meaning they depend on how rows are spread.
OF_EACH_SITE = {
    "shuffle": "inputs are shuffled among one site's samples",
    "patient gradients": "a patient's rows are summed at one site before they are squared",
    "term sides": "a patient at two sites is counted at each",
    "against regression": "its AUROC counts the pairs at one site",
    "site spread": "each site's excess of cases is squared",
    "own model": "each site fits offsets of its own",
    "column summaries": "neighbouring values are those at one site",
}
#: Tests with real sites cover these: they count sites, or read a site's files or its own model.
AT_REAL_SITES = {
    *("Consents", "Outline", "CountPatients", "SmallClasses", "SubgroupValues"),
    *("SiteDoubts", "PatientSums"),
    *("ScoreRows", "ScoreSaved", "CompareModels", "CompareRanks"),
    *("Train", "Upload", "Personal"),
}


def table(rows=240):
    rng = np.random.default_rng(0)
    label = rng.choice(3, rows, p=[0.6, 0.25, 0.15])
    dose = np.where(rng.random(rows) < 0.05, 9999, rng.normal(5 + label, 1).round(2))
    kind = rng.choice(["x", "y"], rows)
    return pd.DataFrame({"dose": dose, "age": rng.normal(size=rows), "kind": kind}), label


def options_by_kind():
    rng = np.random.default_rng(1)
    frame, label = table()
    patients = frame.assign(y=label, patient=rng.integers(0, 150, len(frame)))
    labels = frame.assign(l1=(label == 1) * 1, l2=(frame["age"] > 1) * 1)
    signals = rng.normal(size=(90, 2, 32)).astype(np.float32), rng.integers(0, 3, 90)
    images = rng.integers(0, 255, (90, 8, 8), dtype=np.uint8), rng.integers(0, 3, 90)
    colour_images = rng.integers(0, 255, (45, 24, 24, 3), dtype=np.uint8), np.arange(45) % 3
    visitors = patients.assign(patient=patients["patient"] % 60, site=rng.choice(SITES, len(frame)))
    at_several_sites = {"group_column": "patient", "client_column": "site", "clients": None}
    small = {"method": "direct(features=16)"}
    return {
        "table": {"data": frame.assign(y=label), "label": "y", "subgroup": "kind", **small},
        "groups": {"data": patients, "label": "y", "group_column": "patient", **small},
        "labels": {"data": labels, "label": "l*", **small},
        "ridge": {"data": visitors, "label": "y", "method": "logistic", **at_several_sites},
        "firth": {"data": labels, "label": "l*", "method": "logistic"},
        "signals": {"data": signals, **small},
        "images": {"data": images, **small},
        "colour images": {"data": colour_images, **small},
        "private": {"data": frame.assign(y=label), "label": "y", "epsilon": 1, **small},
        "rounds": {"data": frame.assign(y=label), "label": "y", "method": "calibrate", "rounds": 1},
    }


@cache
def asked(kind):
    """Return a prepared run, and the last statistic of each class that it asks for."""
    statistics, totals = {}, Federation.totals

    def recording(federation, given, *arguments, **keywords):
        statistics.update({type(statistic): statistic for statistic in given})
        return totals(federation, given, *arguments, **keywords)

    options = {"clients": 3, "training": {"precision": "float64"}, **options_by_kind()[kind]}
    with (
        tempfile.TemporaryDirectory() as scratch,
        chdir(scratch),
        repeatable(),
        mock.patch.object(Federation, "totals", recording),
        mock.patch.object(Federation, "needs_layouts", True),
        mock.patch("fedtail.direct.features.patch_layers._LEAST_IMAGES", 1),
    ):
        ready = prepared(**options)
        schema = ready.setup.schema
        with closing(ready.sites(1, Path(scratch), lambda _: None)) as sites:
            federation = ready.federation(sites)
            fitted = ready.setup.learner.fit(federation, schema)
    model = SentModel(fitted.tensors)
    classes = len(schema.target)
    evidence = {"mix_ratio": torch.ones(classes), "bundles": schema.inputs.grouped}
    evidence |= {"site_pairs": SitePairs(), "subgroup_histograms": True}
    scoring = [
        score_for(federation, schema, model, final=True, subgroups=[*schema.subgroups], **evidence)
    ]
    if kind == "private":
        scoring = [NoisyScore(model, classes)]
    if fitted.held_out_risks is not None or kind == "rounds":
        stating = replace(model, risk_shift=torch.zeros(1, classes))
        risks = fitted.held_out_risks or NetworkRisks(
            stating, torch.zeros(classes), (0.2, 0, 0), 0.9
        )
        scoring += [
            SiteSpread(risks, classes),
            OwnModel(risks, torch.ones(classes).double(), stating),
        ]
    if kind == "rounds":
        soft_labels = replace(risks, slope=0.5)
        scoring += [TrainingDerivatives(risks), TrainingDerivatives(risks, soft_labels)]
    if kind == "table":
        scoring.append(Shuffle(model, torch.ones(classes), len(schema.preprocessing.spans), 0))
        coarse = CoarseHistograms(3, False)
        every_block = torch.arange(coarse.layout()[VALUE_BINS].shape[0])
        scoring += [coarse, FineHistograms(3, False, every_block)]
    if kind == "ridge":
        head = {name: tensor for name, tensor in model.tensors.items() if name.startswith("head.")}
        halved = {name: tensor / 2 for name, tensor in head.items()}
        scoring = [AgainstRegression(model, halved, SitePairs())]
    fitting = [one for one in statistics.values() if type(one).__name__ not in AT_REAL_SITES]
    return ready, [*fitting, *scoring]


def sites_with(ready, statistic, names):
    """Return these sites, with the run's rows dealt to them at random."""
    items = {item.name: item for item in statistic.items}
    policy = Policy(ready.simulator.policy.disclosure | Disclosure.of([type(statistic)], items))
    split, holdings = ready.split, ready.simulator.holdings
    owners = np.random.default_rng(len(names)).integers(0, len(names), len(split.sides))
    dealt = Split(split.dataset, names, owners, split.sides, "file")
    if isinstance(statistic, SetUpStatistic):
        nameable = nameable_before_dealing(split, ready.setup.config)
        raw = RawData(dealt, Data(source=""), nameable)
        return [Site(name, policy, _raw=raw) for name in names]
    samples = replace(holdings.samples, shards=dealt.shards, held_out=dealt.held_out)
    holdings = Holdings(holdings.schema, samples, learner=holdings.learner)
    return [Site(name, policy, holdings) for name in names]


def total_over(sites, statistic, config):
    names = [site.name for site in sites]
    federation = simulated_federation(InProcess(sites), names, sites[0].policy, config)
    return federation.total(statistic, names)


def assert_close(sums, expected, name):
    assert sums.keys() == expected.keys(), name
    for key, tensor in expected.items():
        tolerance = 1e-8 * (1 + float(tensor.abs().max())) if tensor.numel() else 0
        torch.testing.assert_close(sums[key], tensor, rtol=0, atol=tolerance, msg=f"{name}: {key}")


def for_everyone(statistic):
    return replace(statistic, except_at=()) if isinstance(statistic, SetUpStatistic) else statistic


@pytest.mark.parametrize("kind", options_by_kind())
def test_the_three_laws(kind):
    ready, statistics = asked(kind)
    plain: Config = ready.setup.config.changed("privacy", epsilon=None)
    for statistic in map(for_everyone, statistics):
        sites = sites_with(ready, statistic, SITES)
        total = total_over(sites, statistic, plain)

        masked = total_over(sites, statistic, plain.changed("privacy", secure=True))
        assert_close(masked.sums, total.sums, statistic.name)
        assert masked.names == total.names

        if statistic.name not in OF_EACH_SITE:
            pooled = total_over(sites_with(ready, statistic, ["all"]), statistic, plain)
            sums = {key: sums for key, sums in total.sums.items() if not key.endswith(HOLDERS)}
            sums.pop(SITE_PAIRS.name, None)  # Pairs are those at one site.
            assert_close(sums, {key: pooled.sums[key] for key in sums}, statistic.name)
            assert total.names.keys() == pooled.names.keys()

        part = wire.encoded(statistic)
        content = wire.encode(wire.Message.of(wire.Subject("0" * 8, 0, part.name), [part]))
        message = wire.decode(wire.Message, content)
        (arrived,) = message.opened({statistic.name: type(statistic)}, part.arguments.__getitem__)
        for site, reply in zip(sites, answer(arrived, sites), strict=True):
            check_reply(statistic, reply, site.sizes, site.policy.disclosure)


def test_every_statistic_is_tried():
    def with_names(kind):
        for subclass in kind.__subclasses__():
            if hasattr(subclass, "name") and subclass.__module__.startswith("fedtail."):
                yield subclass.__name__
            yield from with_names(subclass)

    tried = {type(one).__name__ for kind in options_by_kind() for one in asked(kind)[1]}
    assert set(with_names(Statistic)) - tried - AT_REAL_SITES == set()
