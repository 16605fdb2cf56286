"""The ridge head: class-balanced least squares on one-hot targets.

With weights w_i that add up to 1 and give each class the share π_c, the weighted covariance A and
the class means μ_c about the weighted mean m, the scores are

    s_c(φ) = π_c + π_c·μ_cᵀ(A + λI)⁻¹(φ − m).

Leaving row i out gives (s_i − h_i·t_i)/(1 − h_i), with its one-hot target t_i and the leverage
h_i = w_i·(1 + (φ_i − m)ᵀ(A + λI)⁻¹(φ_i − m)). The other rows keep their weights.
"""

from torch import Tensor
from torch.nn import functional as F

from fedtail.direct.feature_moments import Spectrum


def solve(spectrum: Spectrum, penalty: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weights and biases, on the spectrum's coordinates."""
    weight = spectrum.shares[:, None] * spectrum.means / (spectrum.values + penalty)
    return weight, spectrum.shares


def leave_one_out(
    spectrum: Spectrum, penalty: Tensor, coordinates: Tensor, labels: Tensor
) -> Tensor:
    """Return each row's scores from the head that is fitted without it."""
    weight, bias = solve(spectrum, penalty)
    scores = F.linear(coordinates, weight, bias)
    lengths = coordinates.square() @ (1 / (spectrum.values + penalty))
    row_weights = (spectrum.shares / spectrum.counts.clamp_min(1))[labels]
    leverage = (row_weights * (1 + lengths))[:, None]
    targets = F.one_hot(labels, len(bias))
    return (scores - leverage * targets) / (1 - leverage).clamp_min(1e-6)
