"""The eigendecomposition of covariances whose features are mostly constant."""

import numpy as np
import pytest
import torch

from fedtail import FedtailError
from fedtail.direct.eigenvectors import eigendecomposition


# With seed 11, torch 2.13's own eigh does not converge.
@pytest.mark.parametrize("seed", range(8, 14))
def test_the_products_of_a_few_notes_features_are_decomposed(seed):
    rng = np.random.default_rng(seed)
    notes = np.zeros((8, 200))
    notes[:, :16] = rng.normal(size=(8, 16))
    notes[:, rng.choice(np.arange(16, 200), 8, replace=False)] = rng.random((8, 8)) < 0.3
    matrix = torch.from_numpy(notes.T @ notes)
    values, vectors = eigendecomposition(matrix)
    largest = sorted(np.linalg.svd(notes, compute_uv=False) ** 2)
    assert values.tolist() == pytest.approx([0] * 192 + largest, abs=1e-9)
    torch.testing.assert_close(vectors * values @ vectors.T, matrix)
    torch.testing.assert_close(vectors.T @ vectors, torch.eye(200, dtype=torch.float64))


def test_zero_rows_take_their_place_among_negative_and_positive_eigenvalues():
    matrix = torch.tensor([[1.0, 0, 2], [0, 0, 0], [2, 0, 1]])
    values, vectors = eigendecomposition(matrix)
    assert values.tolist() == pytest.approx([-1, 0, 3])
    assert vectors[:, 1].tolist() == [0, 1, 0]
    assert eigendecomposition(torch.zeros(2, 2))[0].tolist() == [0, 0]


def test_an_overflow_stops_with_its_cause():
    with pytest.raises(FedtailError, match="overflowed"):
        eigendecomposition(torch.full((2, 2), torch.inf))
