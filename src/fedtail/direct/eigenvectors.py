"""The eigendecomposition of a symmetric matrix, also where most of its eigenvalues are zero."""

# LAPACK first makes the matrix tridiagonal. If the rank is low, as in the covariance of a few
# notes' word counts, the rounding errors left in the null space shrink at each step until they
# underflow. Its test of convergence is relative to the diagonal, which is as small there, so it can
# fail.

import torch
from torch import Tensor

from fedtail.errors import RunStoppedError


def eigendecomposition(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return the eigenvalues in rising order, and the eigenvectors as columns."""
    if not matrix.isfinite().all():
        raise RunStoppedError("Sums over the inputs have overflowed. Rescale the largest inputs.")
    # A row of zeros is an eigenvector already, and leaving those out saves most of the work.
    used = matrix.any(dim=1).nonzero()[:, 0]
    values = matrix.new_zeros(len(matrix))
    vectors = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
    if len(used):
        block = matrix[used[:, None], used]
        # A shift of the diagonal moves the eigenvalues away from zero, and keeps the eigenvectors.
        shift = block.diagonal().abs().mean()
        block.diagonal().add_(shift)
        shifted_values, block_vectors = torch.linalg.eigh(block)
        values[used] = shifted_values - shift
        vectors[used[:, None], used] = block_vectors
    order = values.argsort(stable=True)
    return values[order], vectors[:, order]
