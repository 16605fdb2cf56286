"""The federation, its journal and its masks, on a statistic that can be worked out by hand."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from support import PATIENTS, assert_same_run, patients, run, summary

import fedtail
from fedtail.events import Exchanged
from fedtail.privacy.fixed_point import Layout, Slot
from fedtail.simulation.simulated_sites import SimulatedSites
from fedtail.sums import journal
from fedtail.sums.examples import example_schema
from fedtail.sums.federation import Federation
from fedtail.sums.policy import Disclosure, Policy
from fedtail.sums.site import Holdings, Samples, Site
from fedtail.sums.statistic import Entry, Item, Statistic
from fedtail.sums.steps import ask, carry_out, together
from fedtail.sums.transport import InProcess

DIRECT = {"data": patients(), "method": "direct(features=16)", **PATIENTS}


@dataclass(frozen=True)
class WeightedLabels(Statistic):
    name = "weighted labels"
    items = (Item("label_sum", "the summed weights of its labels"),)
    weights: torch.Tensor
    key: str = "label_sum"
    shape: tuple[int, ...] = ()

    def layout(self):
        return {"label_sum": Entry(self.shape)}

    def compute(self, site):
        return {self.key: self.weights[site.rows().labels].sum().double()}


def federation():
    """Two sites, with the labels 0, 1 and 1, 2, 2."""
    shards = {"a": np.arange(2), "b": np.arange(2, 5)}
    samples = Samples(np.zeros((5, 3), np.float32), np.array([0, 1, 1, 2, 2]), shards)
    holdings = Holdings(example_schema("table", multi_label=False), samples)
    disclosure = Disclosure.of([WeightedLabels])
    return Federation(
        InProcess([Site(n, Policy(disclosure), holdings) for n in shards]), disclosure
    )


def test_generators_share_exchanges_and_a_large_argument_is_counted_once():
    def twice(weights):
        first = yield from ask(WeightedLabels(weights))
        second = yield from ask(WeightedLabels(weights))
        return float(first["label_sum"] + second["label_sum"])

    def once():
        return float((yield from ask(WeightedLabels(torch.ones(3))))["label_sum"])

    sites = federation()
    steps = together(twice(torch.arange(100.0)), once())
    assert carry_out(steps, lambda statistics: sites.sum(*statistics)) == [12, 5]
    # Each site gets 400 bytes once, their digest of 32 twice, and 12 bytes. It sends 8 three times.
    assert (sites.journal.bytes_down, sites.journal.bytes_up) == (2 * (400 + 64 + 12), 2 * 24)
    assert (sites.journal.exchanges, sites.journal.items) == (2, {"label_sum"})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key": "labels"}, "'labels', which its statistic's `items` lack"),
        ({"shape": (2,)}, r"WeightedLabels.compute does not keep to its layout: .* shape \(\)"),
    ],
)
def test_a_statistic_that_breaks_its_declaration_is_named(changes, message):
    with pytest.raises(fedtail.FedtailError, match=message):
        federation().sum(WeightedLabels(torch.ones(3), **changes))


def test_a_statistic_that_the_learner_does_not_list_is_refused():
    sites = federation()
    sites.disclosure = Disclosure()
    with pytest.raises(fedtail.FedtailError, match=r"statistics\(\) does not list it"):
        sites.sum(WeightedLabels(torch.ones(3)))


def test_whole_numbers_of_32_bits_share_a_word_under_masks():
    layout = Layout([Slot(0, "counts", (5,), bits=0, paired=True)])
    shares = np.random.default_rng(0).integers(-(2**28), 2**28, (3, 5))
    total = np.zeros(layout.length, np.uint64)
    for share in shares:
        layout.add(total, layout.encode({(0, "counts"): share}, sites=3))
    assert layout.length == 3 + 1
    assert layout.decode(total, sites=3)[0, "counts"].tolist() == shares.sum(axis=0).tolist()
    with pytest.raises(fedtail.FedtailError, match="too large"):
        layout.encode({(0, "counts"): np.full(5, 2**29)}, sites=3)


@pytest.mark.slow
def test_a_fit_resumes_from_its_journal_and_shows_each_exchange(monkeypatch):
    monkeypatch.setattr(journal, "_LEAST_SECONDS", -np.inf)
    trips, events, exchange = [], [], SimulatedSites.exchange

    def counted(sites, *arguments):
        trips.append(1)
        if len(trips) == stop_at:
            raise KeyboardInterrupt
        return exchange(sites, *arguments)

    monkeypatch.setattr(SimulatedSites, "exchange", counted)
    monkeypatch.setattr("fedtail.api.watching._Watcher.__call__", lambda _, e: events.append(e))
    stop_at = None
    run(**DIRECT, out="whole")
    exchanges = summary("whole")["exchanges"]
    assert len(trips) == exchanges
    shown = [event.exchanges for event in events if isinstance(event, Exchanged)]
    assert shown == list(range(1, exchanges + 1))

    stop_at, trips[:] = 9, []
    with pytest.raises(KeyboardInterrupt):
        run(**DIRECT, out="stopped")
    stop_at, trips[:] = None, []
    run(**DIRECT, out="stopped")
    assert len(trips) == exchanges - 8
    assert_same_run("whole", "stopped")
    assert summary("stopped")["sent"] == summary("whole")["sent"]
    assert not Path("stopped/checkpoint/journal").exists()
