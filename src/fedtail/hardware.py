"""What a process shares: its device, cores and memory, and torch's threads and generator."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from fedtail.errors import FedtailError
from fedtail.seeds import derive

_GENERATOR_TURN = threading.RLock()
_RUN_TURN = threading.RLock()
#: The threads that torch has outside `repeatable`: one a core, unless the environment sets fewer.
USUAL_THREADS = torch.get_num_threads()


def cores() -> int:
    """Return the physical cores that this process may use, within any container's quota."""
    count = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        count = min(count, len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        count = min(count, max(1, round(int(quota) / int(period))))
    return count


def free_gpu_memory(device: torch.device) -> int:
    """Return the free bytes on a CUDA device. Any other has none of its own."""
    if device.type != "cuda":
        return 0
    return torch.cuda.mem_get_info(device.index or 0)[0]


def free_memory() -> int:
    """Return the bytes of memory that are available now."""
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


def choose_device(asked: str, precision: str, heavy: bool) -> torch.device:
    """Return the device to use. `auto` is CUDA for `heavy` work if there is one, or else the CPU.

    It is never MPS, where channels-last BatchNorm has wrong gradients (PyTorch issue 175189).
    """
    if asked == "auto":
        return torch.device("cuda" if heavy and torch.cuda.is_available() else "cpu")
    has_mps = torch.backends.mps.is_available()
    device = torch.device(asked)
    found = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(has_mps)}[device.type]
    if (device.index or 0) >= found:
        raise FedtailError(
            f"PyTorch {torch.__version__} finds no device {asked} here. Use --device cpu or auto."
        )
    if device.type == "mps" and precision == "float64":
        raise FedtailError("Apple's GPU has no float64. Use --device cpu.")
    return device


@contextmanager
def seeded(seed: int, *purpose: str | int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's global generator for one purpose, and put the CPU's back afterwards."""
    derived = derive(seed, *purpose)
    with _GENERATOR_TURN:
        before = torch.get_rng_state()
        torch.default_generator.manual_seed(derived)
        if device is not None and device.type != "cpu":
            torch.manual_seed(derived)
        try:
            yield
        finally:
            torch.set_rng_state(before)


@contextmanager
def one_run_at_a_time() -> Iterator[None]:
    """Make threads take turns to run, since torch's generator and settings are the process's."""
    with _RUN_TURN, torch.inference_mode(False):
        yield


@contextmanager
def repeatable() -> Iterator[None]:
    """Use one thread, since the order of a sum depends on how many share it.

    The caller's settings, and the generators of any GPU that it uses, are restored afterwards.
    """
    deterministic = torch.backends.cudnn.deterministic
    gpu_states = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    torch.backends.cudnn.deterministic = True
    try:
        with threads(1), torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.backends.cudnn.deterministic = deterministic
        torch.cuda.set_rng_state_all(gpu_states)
