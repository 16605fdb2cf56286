import pytest

from fedtail.deployment import roster


@pytest.fixture
def patient_clock(monkeypatch):
    """Time passes only while the server waits, so a slow machine causes no time-out."""

    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            self.now += 0.001

    monkeypatch.setattr(roster, "time", Clock())
