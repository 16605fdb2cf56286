"""Choosing the device and the number of workers."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from fedtail.errors import FedtailError


def choose_device(asked: str, precision: str) -> torch.device:
    """`auto` is CUDA if there is one, then Apple's GPU, then the CPU."""
    mps = torch.backends.mps.is_available()
    if asked == "auto":
        use_mps = mps and precision == "float32"
        return torch.device("cuda" if torch.cuda.is_available() else "mps" if use_mps else "cpu")
    device = torch.device(asked)
    found = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(mps)}[device.type]
    if (device.index or 0) >= found:
        raise FedtailError(
            f"PyTorch {torch.__version__} finds no device {asked} here. Use --device cpu or auto."
        )
    if device.type == "mps" and precision == "float64":
        raise FedtailError("Apple's GPU has no float64. Use --device cpu.")
    return device


def cores() -> int:
    """The physical cores that this process may use, within any container's quota."""
    count = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        count = min(count, len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        count = min(count, max(1, round(int(quota) / int(period))))
    return count


def free_memory() -> int:
    return int(psutil.virtual_memory().available)


def reuse_large_blocks() -> None:
    """Make glibc keep freed blocks, so that each step's tensors do not fault in fresh pages.

    It maps and unmaps every large block until it has seen a larger one freed, up to 32 MiB. Other
    allocators ignore this.
    """
    torch.empty(31 << 20, dtype=torch.uint8)


@contextmanager
def threads(count: int | None) -> Iterator[None]:
    """Limit torch's threads, if a count is given."""
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def repeatable() -> Iterator[None]:
    """One thread, since the order of a sum depends on how many share it. Restored afterwards."""
    deterministic = torch.backends.cudnn.deterministic
    torch.backends.cudnn.deterministic = True
    try:
        with threads(1), torch.enable_grad():
            yield
    finally:
        torch.backends.cudnn.deterministic = deterministic
