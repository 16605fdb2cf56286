import os
import tempfile

import pytest
from hypothesis import settings

# Set before huggingface_hub is imported, so that no test can reach the real hub.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")
_cache = tempfile.TemporaryDirectory(prefix="fedtail-tests-")
os.environ["FEDTAIL_CACHE"] = _cache.name

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _without_waiting_for_the_disk(monkeypatch):
    """No test cuts the power, and forcing each file to disk can take longer than a small run."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(autouse=True)
def _seeded():
    import torch

    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _without_reports(request, monkeypatch):
    """Drawing takes longer than a small run, so only the tests that look at a report get one."""
    if "reports" not in request.fixturenames:
        monkeypatch.setattr("fedtail.api.training.write_report", lambda *_, **__: None)


@pytest.fixture
def reports():
    """Asking for this fixture turns reports on."""


@pytest.fixture
def patient_clock(monkeypatch):
    """Time passes only while the server waits, so a slow machine causes no time-out."""

    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            self.now += 0.001

    monkeypatch.setattr("fedtail.deployment.roster.time", Clock())
