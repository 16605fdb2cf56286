"""Samples by hash, and quantile bins."""

import numpy as np
import pytest
import torch
from array_sites import ArraySites
from invented_samples import blobs, fewest_patients, visits_of_patients

from fedtail.direct.features.quantile_bins import fit_bins
from fedtail.models.fixed.table_map import BINS, NO_EDGE, bin_numbers


def bins_of(sites):
    numeric = torch.ones(sites.inputs.shape[1], dtype=torch.bool)
    return sites.run(fit_bins(sites.population(), numeric, 10**6))


def test_a_sample_thins_the_largest_classes_and_keeps_the_rare_one():
    sites = ArraySites(*blobs([6000, 3000, 100]))
    population = sites.population()
    np.testing.assert_allclose(population.rates(2100), [1 / 6, 1 / 3, 1])
    sampled = sites.rows(population.sample(2100)).labels.bincount()
    np.testing.assert_allclose(sampled, [1000, 1000, 100], rtol=0.1)


def test_a_class_of_few_distinct_rows_is_not_thinned():
    inputs, labels = blobs([4000, 4000])
    inputs[:4000] = inputs[:8].repeat(500, 1)
    rates = ArraySites(inputs, labels).population().rates(1000)
    np.testing.assert_allclose(rates, [1, 0.25], rtol=0.02)


@pytest.mark.parametrize("outlier", [0.0, 1e6])
def test_edges_are_numpys_quantiles(outlier):
    values = np.random.default_rng(0).lognormal(size=4000)
    values[0] += outlier
    inputs = torch.tensor((values - values.mean()) / values.std()).float()[:, None]
    bins = bins_of(ArraySites(inputs, torch.arange(4000) % 2, torch.arange(4000) % 3))
    levels = np.arange(1, BINS) / BINS
    assert (bins.edges[0, :-1].numpy() >= np.quantile(inputs, levels - 0.003)).all()
    assert (bins.edges[0, :-1].numpy() <= np.quantile(inputs, levels + 0.003)).all()


def test_a_column_of_few_values_is_cut_in_the_gaps_and_weighs_rare_classes_up():
    inputs = torch.tensor([[-1.0, 0.3]] * 18 + [[0.5, 0.3]] * 6 + [[2.0, 0.3]] * 6)
    bins = bins_of(ArraySites(inputs, torch.tensor([0] * 24 + [1] * 6)))
    np.testing.assert_allclose(bins.edges[0, :3], [-0.25, 1.25, NO_EDGE], atol=0.02)
    # A row weighs (1/30 + 1/48)/2 in the large class and (1/30 + 1/12)/2 in the small one.
    np.testing.assert_allclose(bins.shares[0, :3], [0.4875, 0.1625, 0.35], atol=1e-6)
    assert (bins.edges[1] == NO_EDGE).all()


@pytest.mark.parametrize("bins", [128, BINS])
def test_the_search_that_onnx_gets_is_searchsorted(bins, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: True)
    edges = torch.randn(3, bins, generator=torch.Generator().manual_seed(0)).sort().values
    edges[:, -1] = NO_EDGE
    inputs = torch.cat([blobs([200], columns=3)[0], edges.T[:-1]])
    assert torch.equal(
        bin_numbers(inputs, edges), torch.searchsorted(edges, inputs.T.contiguous()).T
    )


@pytest.mark.parametrize(("visits", "seed"), [(1, 0), (1, 1), (6, 2), (6, 3)])
def test_every_bin_holds_five_patients(visits, seed):
    sites = ArraySites(*visits_of_patients(visits, seed))
    bins = bin_numbers(sites.inputs, bins_of(sites).edges.float())
    patients = torch.arange(90).repeat(visits)
    assert all(fewest_patients(column, patients) >= 5 for column in bins.T)
    assert (bins.amax(dim=0) >= 8).all()


def test_a_patient_s_rows_of_a_class_are_estimated_from_sums():
    assert ArraySites(*visits_of_patients(1, 0)).population().patient_rows.tolist() == [1, 1]
    estimated = ArraySites(*visits_of_patients(6, 0)).population().patient_rows
    np.testing.assert_allclose(estimated, 6, atol=1)
