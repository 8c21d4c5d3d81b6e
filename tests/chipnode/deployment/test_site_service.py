import signal

import pytest

from chipnode.deployment.site.plan import ProcessPlan
from chipnode.deployment.site.service import STABLE_UPTIME_S, WATCHDOG_TIMEOUT_S, Service
from chipnode.utils.errors import ChipnodeError
from tests.harness import wait_until


@pytest.fixture
def alerts_service(tmp_path):
    settings = {"connect": [f"ipc://{tmp_path}/node"], "state": [str(tmp_path / "state")]}
    service = Service(ProcessPlan("alerts", "alerts", settings), tmp_path / "notify")
    yield service
    if service.process:
        service.process.close()


def tick_until(service, now, condition):
    wait_until(lambda: service.tick(now) or condition())


def test_service_doubles_restart_delay_until_uptime_is_stable(alerts_service):
    now = 0
    alerts_service.start(now)
    for uptime_s, expected_delay_s in (0, 0.5), (1, 1), (1, 2), (STABLE_UPTIME_S, 0.5):
        now += uptime_s
        alerts_service.process.popen.kill()
        tick_until(alerts_service, now, lambda: not alerts_service.process)
        now += expected_delay_s
        alerts_service.tick(now - 0.01)
        assert not alerts_service.process
        alerts_service.tick(now)
        assert alerts_service.process


def test_service_kills_frozen_process(alerts_service):
    alerts_service.start(0)
    process = alerts_service.process
    tick_until(alerts_service, 0, lambda: process.last_ping_at == 0)
    process.popen.send_signal(signal.SIGSTOP)
    alerts_service.tick(0)

    tick_until(alerts_service, WATCHDOG_TIMEOUT_S + 1, lambda: not alerts_service.process)

    assert process.popen.returncode == -signal.SIGKILL
    assert not alerts_service.is_done


def test_service_raises_if_first_process_rejects_its_settings(alerts_service):
    alerts_service.plan.settings["max-waiting"] = ["0"]
    alerts_service.start(0)
    with pytest.raises(ChipnodeError, match=r"\[alerts\].*status 2"):
        tick_until(alerts_service, 0, lambda: False)
