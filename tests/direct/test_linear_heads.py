"""The linear heads, against scikit-learn and refitting by brute force."""

import numpy as np
import pytest
import torch
from array_sites import ArraySites
from invented_samples import blobs
from sklearn.linear_model import Ridge

from fedtail.direct import direction_head, discriminant_head, ridge_head
from fedtail.direct.feature_moments import decompose, describe_map, folds_of, sum_moments
from fedtail.direct.held_out_loss import plausibility, summed_losses
from fedtail.direct.linear_heads import (
    DIRECTION,
    DISCRIMINANT,
    RIDGE,
    fit_linear,
)
from fedtail.direct.row_samples import Population
from fedtail.models.fixed.feature_map import FeatureMap
from fedtail.sums.arguments import in_precision

PENALTY = torch.tensor(0.3, dtype=torch.float64)
INPUTS, LABELS = blobs([16, 8, 4], dtype=torch.float64)
BALANCED = 1 / LABELS.bincount().double()


def spectrum_of(weights, within, inputs=INPUTS, labels=LABELS):
    sites = ArraySites(inputs, labels, torch.arange(len(labels)) % 3)
    source = sites.population().sample(), describe_map(FeatureMap())
    moments = sites.run(sum_moments(*source, torch.arange(inputs.shape[1]), weights, 1))
    spectrum = decompose(moments.without(None), within, standardise=False)
    return spectrum, (inputs - spectrum.centre) @ spectrum.basis


def reference_ridge(kept):
    weights = BALANCED[LABELS] / 3
    return Ridge(0.3).fit(INPUTS[kept], np.eye(3)[LABELS[kept]], weights[kept].numpy())


def reference_discriminant(kept):
    """Give squared distances to the class means, and tr(Σ⁻¹S)."""
    inputs, labels = INPUTS[kept].numpy(), LABELS[kept].numpy()
    means = np.stack([inputs[labels == label].mean(axis=0) for label in range(3)])
    within = (inputs - means[labels]).T @ (inputs - means[labels]) / len(LABELS)
    precision = np.linalg.inv(within + 0.3 * np.eye(4))
    gaps = INPUTS.numpy()[:, None] - means
    return np.einsum("nci,ij,ncj->nc", gaps, precision, gaps), np.trace(precision @ within)


def centred(scores):
    scores = np.asarray(scores)
    return scores - scores.mean(axis=-1, keepdims=True)


def test_ridge_is_scikit_learns():
    spectrum, coordinates = spectrum_of(BALANCED, within=False)
    weight, bias = ridge_head.solve(spectrum, PENALTY)
    expected = reference_ridge(slice(None)).predict(INPUTS)
    np.testing.assert_allclose(coordinates @ weight.T + bias, expected, atol=1e-9)


def test_ridge_leaves_one_out_as_a_refit_does():
    spectrum, coordinates = spectrum_of(BALANCED, within=False)
    found = ridge_head.leave_one_out(spectrum, PENALTY, coordinates, LABELS)
    for row in range(len(LABELS)):
        refit = reference_ridge(torch.arange(len(LABELS)) != row)
        np.testing.assert_allclose(found[row], refit.predict(INPUTS)[row], atol=1e-9)


def test_discriminant_adds_back_the_noise_of_small_classes_means():
    spectrum, coordinates = spectrum_of(torch.ones(3), within=True)
    weight, bias = discriminant_head.solve(spectrum, PENALTY)
    distances, trace = reference_discriminant(slice(None))
    expected = (trace / (1 - trace / 28) / np.array([16, 8, 4]) - distances) / 2
    np.testing.assert_allclose(centred(coordinates @ weight.T + bias), centred(expected), atol=1e-9)


def test_discriminant_leaves_one_out_as_a_refit_does():
    spectrum, coordinates = spectrum_of(torch.ones(3), within=True)
    found = discriminant_head.leave_one_out(spectrum, PENALTY, coordinates, LABELS)
    _, trace = reference_discriminant(slice(None))
    for row in range(len(LABELS)):
        kept = torch.arange(len(LABELS)) != row
        distances, _ = reference_discriminant(kept)
        expected = (trace / (1 - trace / 28) / np.bincount(LABELS[kept]) - distances[row]) / 2
        np.testing.assert_allclose(centred(found[row]), centred(expected), atol=1e-9)


def reference_directions(kept):
    inputs, labels = INPUTS[kept].numpy(), LABELS[kept].numpy()
    middle = np.mean([INPUTS[label == LABELS].mean(dim=0) for label in range(3)], axis=0)
    means = np.stack([inputs[labels == label].mean(axis=0) for label in range(3)])
    within = (inputs - means[labels]).T @ (inputs - means[labels]) / len(LABELS)
    weight = np.linalg.solve(within + 0.3 * np.eye(4), (means - middle).T)
    return (INPUTS.numpy() - middle) @ weight / np.sqrt(np.diag((means - middle) @ weight))


def test_the_direction_head_is_its_formula_and_leaves_one_out_as_a_refit_does():
    spectrum, coordinates = spectrum_of(torch.ones(3), within=True)
    weight, bias = direction_head.solve(spectrum, PENALTY)
    np.testing.assert_allclose(coordinates @ weight.T + bias, reference_directions(slice(None)))
    found = direction_head.leave_one_out(spectrum, PENALTY, coordinates, LABELS)
    for row in range(len(LABELS)):
        refit = reference_directions(torch.arange(len(LABELS)) != row)
        np.testing.assert_allclose(found[row], refit[row], atol=1e-9)


def test_discriminant_does_not_count_a_class_down_for_being_small():
    inputs, labels = blobs([600, 5], columns=100, apart=0.0, dtype=torch.float64)
    spectrum, _ = spectrum_of(torch.ones(2), True, inputs, labels)
    weight, bias = discriminant_head.solve(spectrum, PENALTY)
    fresh, _ = blobs([2000], columns=100, apart=0.0, seed=1, dtype=torch.float64)
    scores = (fresh - spectrum.centre) @ spectrum.basis @ weight.T + bias
    # The classes are alike, so a fair head names each about half of the time.
    assert 0.3 < scores.argmax(dim=1).double().mean() < 0.7


@pytest.mark.parametrize("rule", [RIDGE, DISCRIMINANT, DIRECTION])
def test_copies_in_a_group_at_other_clients_do_not_flatter_held_out_scores(rule):
    noise, labels = blobs([30, 30], columns=80, apart=0.0)
    groups, owners = torch.arange(60).repeat(3), torch.arange(3).repeat_interleave(60)

    def held_out_accuracy(groups):
        sites = ArraySites(noise.repeat(3, 1), labels.repeat(3), owners, groups)
        population = sites.population()
        steps = fit_linear(rule, population, describe_map(FeatureMap()), torch.arange(80), True)
        head = in_precision(sites.run(steps).held_out, torch.float32)
        rows = sites.rows(population.sample())
        scores = head.scores(rows, rows.inputs)[0]
        assert (folds_of(rows.keys, 5).view(3, 60) == folds_of(rows.keys, 5)[:60]).all()
        return (scores.argmax(dim=1) == rows.labels).float().mean()

    assert held_out_accuracy(None) > 0.95
    assert held_out_accuracy(groups) < 0.7


def test_losses_of_candidates_by_hand():
    scores = torch.tensor([[3.0, 1.0], [1.0, 1.0]]).log()
    offsets = torch.tensor([1.0, 4.0]).log()
    candidates = torch.tensor([[1.0, 0.0], [2.0, 1.0]])
    labels, weights = torch.tensor([0, 1]), torch.tensor([1.0, 2.0])
    found = summed_losses([scores], offsets, candidates, labels, weights)
    chances = np.array([[3 / 4, 1 / 2], [9 / 13, 4 / 5]])
    np.testing.assert_allclose(found, -np.log(chances + 0.01) @ [1, 2], rtol=1e-5)


def test_tiny_classes_leave_the_choice_near_the_prior():
    def chance_of_the_better(counts):
        counts = torch.tensor(counts)
        population = Population(0, counts > 0, counts, torch.ones(2), torch.ones(2), grouped=False)
        return float(plausibility(torch.tensor([0.5, 0.52]), population, torch.zeros(2))[0])

    assert chance_of_the_better([2.0, 2.0]) == pytest.approx(1 / (1 + np.exp(-4 * 0.02)))
    assert chance_of_the_better([2.0, 5000.0]) < 0.55
    assert chance_of_the_better([5000.0, 5000.0]) > 0.999


def test_a_pair_of_copies_does_not_multiply_the_moments():
    inputs, labels = blobs([300, 100])

    def needs_folds(groups):
        return ArraySites(inputs, labels, groups=groups).population().needs_folds

    assert not needs_folds(torch.arange(400).clamp_min(1))
    assert needs_folds(torch.arange(400) // 2)
    # Only the rare class has repeated visits.
    assert needs_folds(torch.where(labels == 0, torch.arange(400), 400 + torch.arange(400) // 2))
