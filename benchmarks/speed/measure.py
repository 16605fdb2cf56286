"""Timing a process tree, and describing the machine."""

import platform
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from fedtail.hardware import cores


def watch(command: list[str], environment: dict[str, str] | None, log: Path) -> dict[str, float]:
    """Run a command. Gives its seconds, and the peak memory of all its processes together."""
    began, peak = time.perf_counter(), 0
    with log.open("w") as output:
        process = psutil.Popen(command, env=environment, stdout=output, stderr=subprocess.STDOUT)
        while True:
            with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
                code = process.wait(0.5)
                break
            peak = max(peak, _memory(process))
    if code:
        raise SystemExit(f"{' '.join(command)} failed. Its output is in {log}.")
    return {"seconds": time.perf_counter() - began, "peak_mb": peak / 1e6}


def _memory(root: psutil.Process) -> int:
    """Resident memory, with the pages that processes share (libraries, data) counted once."""
    private, shared = 0, 0
    with suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                info = process.memory_info()
                common = getattr(info, "shared", 0)
                private, shared = private + info.rss - common, max(shared, common)
    return private + shared


def matrix_rate() -> float:
    """The best float32 operations a second on all cores, over PyTorch's two matrix libraries."""
    torch.set_num_threads(cores())
    square = torch.randn(2048, 2048)
    products = [lambda: square @ square]
    if torch.backends.mkldnn.is_available():
        packed = square.to_mkldnn()
        products.append(lambda: torch.nn.functional.linear(packed, packed))
    best = float("inf")
    for product in products * 6:
        began = time.perf_counter()
        product()
        best = min(best, time.perf_counter() - began)
    return 2 * 2048**3 / best


def machine() -> str:
    name = platform.processor()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line for line in lines if line.startswith("model name")).partition(": ")[2]
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{cores()} cores of {name} ({vectors}), torch {torch.__version__}"
