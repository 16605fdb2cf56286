import functools
import gc
import os
import tempfile

import pytest
import typer.main
from hypothesis import settings
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

# Set before huggingface_hub is imported, so that no test can reach the real hub.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")
_cache = tempfile.TemporaryDirectory(prefix="fedtail-tests-")
os.environ["FEDTAIL_CACHE"] = _cache.name

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Collect garbage less often, and never among the libraries' own objects."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True, scope="session")
def _one_parser():
    """Build the command's parser once, as a real command does, and not for each call."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(typer.main, "get_command", functools.cache(typer.main.get_command))
        yield


@pytest.fixture(autouse=True)
def _in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _without_waiting_for_the_disk(monkeypatch):
    """No test cuts the power, and forcing each file to disk can take longer than a small run."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(autouse=True, scope="session")
def _on_a_processor_without_bfloat16():
    """Features are compared with float32 references, whatever machine runs the tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch.cpu._is_avx512_bf16_supported", lambda: False)
        yield


@pytest.fixture(autouse=True)
def _seeded():
    import torch

    torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
def _without_reports(request, monkeypatch):
    """Drawing takes longer than a small run, so only the tests that look at a report get one."""
    if "reports" not in request.fixturenames:
        monkeypatch.setattr("fedtail.api.training.write_report", lambda *_, **__: None)


@pytest.fixture
def uncorrected(monkeypatch):
    """A trained network's risks are its own logits', for tests that work those out by hand."""
    monkeypatch.setattr("fedtail.runs.rounds.fit_correction", lambda *_: None)


@pytest.fixture
def reports():
    """Asking for this fixture turns reports on."""


@pytest.fixture(autouse=True)
def _without_rendering(request, monkeypatch):
    """Figures are built, but matplotlib lays them out and renders them only where a test asks."""
    if "rendering" not in request.fixturenames:
        monkeypatch.setattr(ConstrainedLayoutEngine, "execute", lambda *_: None)
        monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)


@pytest.fixture
def rendering():
    """Asking for this fixture gives figures their layout, and their files some content."""


@pytest.fixture
def patient_clock(monkeypatch):
    """Time passes only while the server waits, so a slow machine causes no time-out."""

    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            self.now += 0.001

    monkeypatch.setattr("fedtail.deployment.connected_sites.time", Clock())
