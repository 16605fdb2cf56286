"""Symmetric matrices of summed products, of which only the upper triangle is computed and sent."""

import torch
from torch import Tensor


def triangle_size(width: int) -> int:
    """Return the number of values in the upper triangle of a matrix, with its diagonal."""
    return width * (width + 1) // 2


def add_upper_products(total: Tensor, left: Tensor, right: Tensor, block: int = 256) -> None:
    """Add leftᵀ·right to `total`, skipping the blocks below the diagonal."""
    for start in range(0, len(total), block):
        band = slice(start, start + block)
        total[band, start:].addmm_(left[:, band].T, right[:, start:])


def packed(matrices: Tensor) -> Tensor:
    """Return the upper triangle of the last two dimensions, row after row."""
    return matrices[..., _is_upper(matrices)]


def unpacked(triangle: Tensor, width: int) -> Tensor:
    """Return the symmetric matrix that has this upper triangle."""
    matrix = triangle.new_empty(width, width)
    is_upper = _is_upper(matrix)
    matrix[is_upper] = triangle
    return torch.where(is_upper, matrix, matrix.T)


def _is_upper(matrices: Tensor) -> Tensor:
    return matrices.new_ones(matrices.shape[-2:], dtype=torch.bool).triu()
