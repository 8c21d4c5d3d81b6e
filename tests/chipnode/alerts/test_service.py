"""`AlertService` with a real journal, on the simulated clock of a node."""

from types import SimpleNamespace

import pytest

from chipnode.alerts import service
from chipnode.alerts.filters import ObjectFilter
from chipnode.alerts.journal.journal import EventJournal
from chipnode.server.tracks import confirmed_tracks
from tests.chipnode.server.test_track_events import ENDPOINT, Site

RECEIVER_ID = "receiver"


class ServiceRunner:
    """A simulated node, whose messages pass through an `AlertService` to one receiver."""

    def __init__(self, directory, monkeypatch):
        self.site = Site()
        self.delivered_events = []
        self.is_receiver_up = True
        self._directory = directory
        monkeypatch.setattr(confirmed_tracks, "_THUMBNAIL_TIMEOUT_S", 0)
        monkeypatch.setattr(service, "time", SimpleNamespace(monotonic=lambda: self.site.now))
        self.start_service()

    def start_service(self):
        messages = self.site.messages
        subscriber = SimpleNamespace(endpoint=ENDPOINT, receive=lambda _: messages.pop(0) if messages else None)
        self.journal = EventJournal(self._directory, {RECEIVER_ID: "receiver"})
        self._service = service.AlertService(subscriber, [ENDPOINT], self.journal, [], ObjectFilter())
        self.site.reconnect()

    def observe_car(self, duration_s, **keys):
        for _ in range(duration_s):
            self.site.observe_for(1, "car", **keys)
            self._service._process_batch()
            while self.is_receiver_up and (pending := self.journal.wait_for_event(RECEIVER_ID, 0)):
                self.journal.mark_delivered(RECEIVER_ID, pending[0])
                self.delivered_events.append(pending[1])


@pytest.fixture
def runner(tmp_path, monkeypatch):
    runner = ServiceRunner(tmp_path, monkeypatch)
    yield runner
    runner.journal.close()


@pytest.mark.parametrize("service_restart_delay_s", [0, 70])
@pytest.mark.parametrize("new_track", ["a", "b"])
def test_service_restart_after_node_restart_repeats_no_start_of_old_object(runner, new_track, service_restart_delay_s):
    runner.observe_car(70, track="a")
    runner.site.restart_node()
    runner.observe_car(service_restart_delay_s, track=new_track, stream="second")
    runner.journal.close()
    runner.start_service()
    runner.observe_car(20, track=new_track, stream="second")
    assert [event.event for event in runner.delivered_events if event.object] == ["start"]


def test_service_does_not_change_pending_event(runner):
    runner.is_receiver_up = False
    runner.observe_car(2)
    pending = runner.journal.wait_for_event(RECEIVER_ID, 0)
    runner.observe_car(20, box=[1, 2, 3, 4])
    assert pending[1].event == "start"
    assert runner.journal.wait_for_event(RECEIVER_ID, 0) == pending
