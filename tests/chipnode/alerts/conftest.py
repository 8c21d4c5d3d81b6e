import pytest


@pytest.fixture
def short_retry_delays(monkeypatch):
    monkeypatch.setattr("chipnode.alerts.delivery._MIN_RETRY_DELAY_S", 0.001)
    monkeypatch.setattr("chipnode.alerts.delivery._MAX_RETRY_DELAY_S", 0.01)
