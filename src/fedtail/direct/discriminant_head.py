"""The discriminant head: equally common Gaussian classes that share a covariance.

With the within-class covariance S of N rows, and Σ = S + λI, the scores are

    s_c(φ) = −½·(φ − μ_c)ᵀΣ⁻¹(φ − μ_c) + ½·t/n_c.

The mean of n_c rows is off by a squared distance of t/n_c on average, which would count against
small classes, so the last term gives it back. Here t is tr(Σ⁻¹·the true covariance). Σ was fitted
to S, so t₀ = tr(Σ⁻¹S) is too small, and t = t₀/(1 − t₀/N), as in generalised cross-validation.

Leaving out a row of class y, at u = φ − μ_y, moves μ_y by −u/(n_y − 1) and takes k·uuᵀ from Σ, with
k = n_y/((n_y − 1)·N). The Sherman–Morrison formula gives the new distances; t is kept.

Rows may have weights w_c that add up to 1, in place of 1/N, so that rare classes shape S more. Then
k = w_y·n_y/(n_y − 1), and t solves t₀ = Σ_c n_c·w_c·t/(1 + w_c·t).
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from fedtail.direct.feature_moments import Spectrum

#: The score of a class with no rows to describe it.
UNSEEN = -1e4
_NEWTON_STEPS = 8


def solve(spectrum: Spectrum, penalty: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weights and biases, on the spectrum's coordinates."""
    weight = spectrum.means / (spectrum.values + penalty)
    lengths = (weight * spectrum.means).sum(dim=1)
    bias = (_noise(spectrum, penalty) / spectrum.counts.clamp_min(1) - lengths) / 2
    return weight, torch.where(spectrum.counts > 0, bias, UNSEEN)


def leave_one_out(
    spectrum: Spectrum, penalty: Tensor, coordinates: Tensor, labels: Tensor
) -> Tensor:
    """Return each row's scores from the head that is fitted without it."""
    precision = 1 / (spectrum.values + penalty)
    residuals = coordinates - spectrum.means[labels]
    weight = spectrum.means * precision
    squares = (spectrum.means * weight).sum(dim=1)
    apart = squares[labels, None] + squares - 2 * spectrum.means[labels] @ weight.T

    # With v_c = φ − μ_c = u + μ_y − μ_c, these are uᵀΣ⁻¹u, uᵀΣ⁻¹v_c and v_cᵀΣ⁻¹v_c.
    length = (residuals.square() @ precision)[:, None]
    along = residuals @ weight.T
    crossed = length + along.gather(1, labels[:, None]) - along
    distances = 2 * crossed - length + apart

    sizes = spectrum.counts[labels, None]
    stretch = sizes / (sizes - 1).clamp_min(1)
    removed = stretch / spectrum.counts.sum()
    if spectrum.row_weights is not None:
        removed = stretch * spectrum.row_weights[labels, None]
    distances = distances + removed * crossed.square() / (1 - removed * length).clamp_min(1e-6)
    is_label = F.one_hot(labels, len(weight)).bool()
    distances = torch.where(is_label, stretch.square() * distances, distances)
    remaining = spectrum.counts - is_label.to(distances.dtype)
    scores = (_noise(spectrum, penalty) / remaining.clamp_min(1) - distances) / 2
    scores = scores - scores.amax(dim=1, keepdim=True)
    return torch.where(remaining > 0, scores, UNSEEN)


def _noise(spectrum: Spectrum, penalty: Tensor) -> Tensor:
    """Return t, the mean squared distance of a new row from its class's true mean."""
    fitted = (spectrum.values / (spectrum.values + penalty)).sum()
    noise = fitted / (1 - fitted / spectrum.counts.sum().clamp_min(1))
    if spectrum.row_weights is None:
        return noise
    # The right side is concave in t, and unequal weights lower it. So Newton's steps rise from the
    # answer for equal weights, and never overshoot.
    for _ in range(_NEWTON_STEPS):
        kept = 1 / (1 + spectrum.row_weights * noise)
        slope = (spectrum.shares @ kept.square()).clamp_min(1e-12)
        noise = noise + (fitted - noise * (spectrum.shares @ kept)) / slope
    return noise
