"""Functions that write recordings without running a node."""

import numpy as np

from chipnode.protocol.chips import build_chip_message
from chipnode.recording import reader
from chipnode.recording.entry import RecordingEntry
from chipnode.recording.writer import EncodedEntry, RotatingMcapWriter

NOON_NS = 1_905_249_600 * 10**9


def make_entry(seq, sensor="radar", side=8, at_s=None, pixels=None, decisions=(), **keys):
    pixels = np.full((side, side), seq % 251, np.uint8) if pixels is None else pixels
    arrival_ns = NOON_NS + round((seq if at_s is None else at_s) * 1e9)
    return RecordingEntry.from_message(build_chip_message(pixels, sensor, seq, **keys), arrival_ns, decisions)


def write_recording(path, entries, per_chunk=1, split_mb=256, cap_mb=None):
    writer = RotatingMcapWriter(path, split_mb, cap_mb)
    for start in range(0, len(entries), per_chunk):
        writer.write_chunk([EncodedEntry.from_entry(entry) for entry in entries[start : start + per_chunk]])
    writer.close()
    return reader.list_recording_files(path)
