"""Invented samples of each kind for `direct`."""

import torch


def blobs(counts, columns=4, apart=2.0, seed=0, dtype=torch.float32):
    """Give Gaussian classes of these sizes, class c being shifted along column c."""
    labels = torch.repeat_interleave(torch.tensor(counts))
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(len(labels), columns, generator=generator, dtype=dtype)
    inputs[torch.arange(len(labels)), labels % columns] += apart
    return inputs, labels


def waves(counts, shape, seed=0):
    """Give noisy signals or images whose class is their frequency along the last dimension."""
    labels = torch.repeat_interleave(torch.tensor(counts))
    generator = torch.Generator().manual_seed(seed)
    phases = 6.3 * torch.rand(len(labels), 1, generator=generator)
    lines = torch.sin(0.7 * (1 + labels[:, None]) * torch.arange(shape[-1]) + phases)
    noise = 0.3 * torch.randn(len(labels), *shape, generator=generator)
    return noise + lines.view(len(labels), *[1] * (len(shape) - 1), -1), labels


def visits_of_patients(visits, seed):
    """Give 90 patients' similar rows, so many each, with their labels, sites and any groups."""
    centres, labels = blobs([70, 20], apart=1.0, seed=seed)
    inputs = centres.repeat(visits, 1) + 0.01 * blobs([90 * visits], seed=9)[0]
    patients = torch.arange(90).repeat(visits)
    owners = torch.arange(90 * visits) // 7 % 3
    return inputs, labels.repeat(visits), owners, patients if visits > 1 else None


def fewest_patients(places, patients):
    """Return the number of different patients in the emptiest of the places that have any."""
    pairs = torch.stack([places, patients]).unique(dim=1)
    return int(pairs[0].unique(return_counts=True)[1].min())
