"""Events, and delivery threads, for the tests of the journal and the sinks."""

from contextlib import contextmanager

import numpy as np

from chipnode.alerts.delivery import DeliveryWorker
from chipnode.alerts.events import Event
from chipnode.alerts.journal.journal import EventJournal
from chipnode.imaging.thumbnails import encode_thumbnail

SPECIAL_CHARACTER_NAME = 'a/b+#"\n{{ 1 }}é'
THUMBNAIL = encode_thumbnail(np.eye(8))


def make_events(count, first_index=0, **fields):
    """Return `count` events with consecutive ids: by default, the `start` events of distinct objects."""
    defaults = {
        "event": "start",
        "track": SPECIAL_CHARACTER_NAME,
        "label": SPECIAL_CHARACTER_NAME,
        "picture": THUMBNAIL,
    }
    return [
        Event(**{"id": str(index), "object": str(index), "time_ns": index} | defaults | fields)
        for index in range(first_index, first_index + count)
    ]


def get_ids(received_events):
    return [event["id"] for event in received_events]


@contextmanager
def run_workers(*sinks, directory=None, **options):
    """Yield a journal whose events are delivered to `sinks`. On exit, wait for the backlog unless delivery fails."""
    journal = EventJournal(directory, {sink.id: sink.name for sink in sinks}, **options)
    workers = [DeliveryWorker(sink, journal) for sink in sinks]
    for worker in workers:
        worker.start()
    try:
        yield journal
    finally:
        for worker in workers:
            worker.stop_requested.set()
            worker.join()
        journal.close()
    assert [worker.error for worker in workers] == [None] * len(workers)
