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
