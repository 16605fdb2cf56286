"""The direction head, which scores a row by its projection onto each class's direction.

With Σ as in the discriminant head, the mean m of the class means, and d_c = μ_c − m, the scores are

    s_c(φ) = d_cᵀΣ⁻¹(φ − m)/√(d_cᵀΣ⁻¹d_c).

A few samples estimate the direction of a class's mean better than its distance from m, and a
pretrained encoder puts all classes at about the same distance. So this head ignores the distances.

Leaving out a row changes μ_y and Σ as it does for the discriminant head, and m is kept.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from fedtail.direct.discriminant_head import UNSEEN
from fedtail.direct.feature_moments import Spectrum

_SHORTEST = 1e-12


def solve(spectrum: Spectrum, penalty: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weights and biases, on the spectrum's coordinates."""
    middle = _middle(spectrum)
    offsets = spectrum.means - middle
    weight = offsets / (spectrum.values + penalty)
    weight = weight * torch.rsqrt((weight * offsets).sum(dim=1, keepdim=True).clamp_min(_SHORTEST))
    return weight, torch.where(spectrum.counts > 0, -weight @ middle, UNSEEN)


def leave_one_out(
    spectrum: Spectrum, penalty: Tensor, coordinates: Tensor, labels: Tensor
) -> Tensor:
    """Return each row's scores from the head that is fitted without it."""
    precision = 1 / (spectrum.values + penalty)
    middle = _middle(spectrum)
    # These are x = φ − m, u = φ − μ_y and d. A name such as xu then stands for xᵀΣ⁻¹u.
    x, u, d = coordinates - middle, coordinates - spectrum.means[labels], spectrum.means - middle
    xu = ((x * u) @ precision)[:, None]
    uu = (u.square() @ precision)[:, None]
    xd = x @ (d * precision).T
    ud = u @ (d * precision).T
    dd = d.square() @ precision

    sizes = spectrum.counts[labels, None]
    is_label = F.one_hot(labels, len(d)).to(x.dtype)
    moved = is_label / (sizes - 1).clamp_min(1)
    xd = xd - moved * xu
    dd = dd - 2 * moved * ud + moved.square() * uu
    ud = ud - moved * uu

    removed = sizes / (sizes - 1).clamp_min(1) / spectrum.counts.sum()
    gain = removed / (1 - removed * uu).clamp_min(1e-6)
    scores = (xd + gain * xu * ud) * torch.rsqrt((dd + gain * ud.square()).clamp_min(_SHORTEST))
    return torch.where(spectrum.counts - is_label > 0, scores, UNSEEN)


def _middle(spectrum: Spectrum) -> Tensor:
    """Return the mean of the means of the classes that have rows."""
    return spectrum.means.sum(dim=0) / (spectrum.counts > 0).sum().clamp_min(1)
