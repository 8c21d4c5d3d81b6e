"""Writing, reading, playing and extracting recordings, including corrupt and truncated ones."""

import csv
import errno
import json
import re
import shutil
import threading
import tracemalloc
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
from mcap.reader import make_reader
from mcap.records import Message
from mcap.writer import CompressionType, IndexType, Writer

from chipnode import ChipnodeError, read_chip
from chipnode.files import datasets
from chipnode.protocol.chips import DTYPES
from chipnode.protocol.messages import DecisionMessage
from chipnode.recording import background_writer, extraction, ordering, playback, reader, sampling, writer
from chipnode.recording.entry import FORMAT_NAME
from chipnode.recording.selection import EntrySelection, parse_time_ns
from chipnode.recording.writer import EncodedEntry, RotatingMcapWriter
from tests.harness import wait_until
from tests.recordings import NOON_NS, make_entry, write_recording


def read_seqs_and_warnings(path, selection=None):
    warnings = []
    entries = (selection or EntrySelection()).iter_entries(reader.list_recording_files(path), warnings.append)
    return [entry.seq for entry in entries], warnings


def get_chunk_ranges(path):
    with path.open("rb") as file:
        indexes = make_reader(file).get_summary().chunk_indexes
    return [range(index.chunk_start_offset, index.chunk_start_offset + index.chunk_length) for index in indexes]


def test_reader_keeps_complete_chunks_of_truncated_file(tmp_path):
    [path] = write_recording(tmp_path, [make_entry(seq) for seq in range(6)], per_chunk=2)
    content = path.read_bytes()
    chunk_ranges = get_chunk_ranges(path)
    assert read_seqs_and_warnings(path) == ([*range(6)], [])
    for size in [*range(chunk_ranges[0].start), *range(chunk_ranges[0].start, len(content), 5)]:
        path.write_bytes(content[:size])
        seqs, warnings = read_seqs_and_warnings(path)
        assert seqs == [*range(2 * sum(chunk_range.stop <= size for chunk_range in chunk_ranges))], size
        assert str(path) in warnings[-1], size


def test_reader_warns_about_missing_last_byte(tmp_path):
    [path] = write_recording(tmp_path, [make_entry(0)])
    path.write_bytes(path.read_bytes()[:-1])
    seqs, warnings = read_seqs_and_warnings(path)
    assert seqs == [0]
    assert re.search(rf"{re.escape(str(path))}\D* 1 ", warnings[0])
    assert not isinstance(warnings[0], reader.DataLossMessage)


def test_reader_loses_at_most_one_chunk_per_corrupt_byte(tmp_path):
    entries = [make_entry(seq) for seq in range(6)]
    [path] = write_recording(tmp_path, entries, per_chunk=2)
    content = path.read_bytes()
    chunk_ranges = get_chunk_ranges(path)
    header_offsets = [position for chunk_range in chunk_ranges for position in chunk_range[:60]]
    for position, xor_mask in product([*header_offsets, *range(0, len(content), 7)], (0x01, 0xFF)):
        path.write_bytes(content[:position] + bytes([content[position] ^ xor_mask]) + content[position + 1 :])
        warnings = []
        actual_entries = list(reader.read_entries(reader.list_recording_files(path)[0], warnings.append))
        intact_entries = [entry for entry in entries if position not in chunk_ranges[entry.seq // 2]]
        assert actual_entries in (entries, intact_entries), position
        if actual_entries != entries:
            assert isinstance(warnings[0], reader.DataLossMessage), position
            assert re.search(r" 2 \D* 4 ", warnings[0]), position


def test_reader_finds_chunk_after_long_corrupt_range(tmp_path):
    [path] = write_recording(tmp_path, [make_entry(0), make_entry(1)])
    content = path.read_bytes()
    second_chunk_offset = get_chunk_ranges(path)[1].start
    for padding_bytes in range(65_300, 65_600, 7):
        path.write_bytes(content[:second_chunk_offset] + b"\x06" * padding_bytes + content[second_chunk_offset:])
        assert read_seqs_and_warnings(path)[0] == [0, 1]


def rewrite_mcap(path, version="1", **options):
    """Rewrite `path` as another MCAP tool might: with `options`, other channel ids, a foreign topic and attachments."""
    with path.open("rb") as file:
        messages: list[Message] = [message for _, _, message in make_reader(file).iter_messages()]
    writer = Writer(str(path), **options)
    writer.start()
    writer.add_message(writer.register_channel("/imu", "json", 0), NOON_NS, b"{}", NOON_NS)
    channel = writer.register_channel("chip/radar/", "msgpack", 0, {FORMAT_NAME: version})
    for message in messages:
        writer.add_message(channel, message.log_time, message.data, message.publish_time)
        writer.add_attachment(NOON_NS, NOON_NS, "notes", "text/plain", b"between the messages")
    writer.finish()


@pytest.mark.parametrize(
    "options",
    [
        {"compression": CompressionType.ZSTD},
        {"compression": CompressionType.LZ4},
        {"use_chunking": False},
        {"use_chunking": False, "use_statistics": False, "repeat_channels": False, "index_types": IndexType.NONE},
    ],
)
def test_reader_accepts_file_rewritten_by_other_tools(tmp_path, options):
    [path] = write_recording(tmp_path, entries := [make_entry(seq) for seq in range(3)])
    rewrite_mcap(path, **options)
    assert read_seqs_and_warnings(path) == ([0, 1, 2], [])
    assert [
        reader.read_entry_at(path, position) for position, _ in reader.read_entries_with_positions(path, pytest.fail)
    ] == entries


def test_reader_keeps_complete_messages_of_truncated_unchunked_file(tmp_path):
    [path] = write_recording(tmp_path, entries := [make_entry(seq) for seq in range(3)])
    rewrite_mcap(path, use_chunking=False)
    content = path.read_bytes()
    end_offsets = [content.index(payload := EncodedEntry.from_entry(entry).payload) + len(payload) for entry in entries]
    for size in range(0, len(content), 7):
        path.write_bytes(content[:size])
        seqs, warnings = read_seqs_and_warnings(path)
        assert seqs == [*range(sum(end_offset <= size for end_offset in end_offsets))]
        assert str(path) in warnings[-1]


def test_reader_rejects_newer_format_version(tmp_path):
    [path] = write_recording(tmp_path, [make_entry(0)])
    rewrite_mcap(path, version="2")
    with pytest.raises(ChipnodeError, match="'2'"):
        read_seqs_and_warnings(path)


def test_writer_rotates_files_by_size(tmp_path):
    files = write_recording(tmp_path, [make_entry(seq, side=100) for seq in range(100)], split_mb=0.1)
    assert len(files) > 10
    assert max(path.stat().st_size for path in files) < 0.102e6
    assert read_seqs_and_warnings(tmp_path) == ([*range(100)], [])


def test_writer_cap_deletes_only_own_oldest_files_across_runs(tmp_path):
    directory = tmp_path / "recording"
    [renamed_file] = write_recording(directory, [make_entry(0)])
    foreign_files = [renamed_file.rename(directory / "keep.mcap"), directory / "notes.txt"]
    foreign_files[1].write_text("content")
    foreign_files += [
        path.rename(directory / path.name) for path in write_recording(tmp_path / "other", [make_entry(1)])
    ]
    for first_seq in (100, 200):
        write_recording(directory, [make_entry(first_seq + seq, side=100) for seq in range(100)], cap_mb=0.4)
    assert all(path.exists() for path in foreign_files)
    assert 0.25e6 < sum(path.stat().st_size for path in directory.glob("*.mcap") if path not in foreign_files) <= 0.4e6
    seqs = sorted(read_seqs_and_warnings(directory)[0])
    assert seqs == [0, 1, *range(seqs[2], 300)]
    assert seqs[2] > 250


@pytest.mark.parametrize(("total_bytes", "reserve_bytes"), [(10**7, 5 * 10**5), (10**12, 10**9)])
def test_writer_keeps_disk_reserve_without_deleting_files(tmp_path, monkeypatch, total_bytes, reserve_bytes):
    available_bytes = 105_000

    def get_disk_usage(path):
        return SimpleNamespace(
            total=total_bytes,
            free=reserve_bytes + available_bytes - sum(file.stat().st_size for file in path.iterdir()),
        )

    monkeypatch.setattr(shutil, "disk_usage", get_disk_usage)
    queue_writer = background_writer.BackgroundWriter(RotatingMcapWriter(tmp_path, split_mb=0.04))
    for seq in range(30):
        queue_writer.enqueue(EncodedEntry.from_entry(make_entry(seq, side=100)))
    wait_until(lambda: queue_writer.recorded_count + queue_writer.unrecorded_count == 30)
    assert 0 <= get_disk_usage(tmp_path).free - reserve_bytes < 11_000
    assert f" {reserve_bytes / 1e6:.0f} MB" in queue_writer.problem
    initial_count = queue_writer.recorded_count
    available_bytes *= 2
    queue_writer.enqueue(EncodedEntry.from_entry(make_entry(30)))
    queue_writer.close()
    assert read_seqs_and_warnings(tmp_path) == ([*range(initial_count), 30], [])


def test_writer_locks_directory(tmp_path):
    first_writer = RotatingMcapWriter(tmp_path, 256)
    with pytest.raises(ChipnodeError, match=re.escape(str(tmp_path))):
        RotatingMcapWriter(tmp_path, 256)
    first_writer.close()
    RotatingMcapWriter(tmp_path, 256).close()


def test_writer_starts_new_file_after_deletion(tmp_path):
    writer = RotatingMcapWriter(tmp_path, 256)
    writer.write_chunk([EncodedEntry.from_entry(make_entry(0))])
    reader.list_recording_files(tmp_path)[0].unlink()
    writer.write_chunk([EncodedEntry.from_entry(make_entry(1))])
    writer.close()
    assert read_seqs_and_warnings(tmp_path) == ([1], [])


def test_writer_rotates_file_at_channel_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_MAX_CHANNELS", 3)
    assert len(write_recording(tmp_path, [make_entry(seq, f"s{seq}") for seq in range(7)])) == 3


class BlockedWriter(RotatingMcapWriter):
    def __init__(self, path):
        super().__init__(path, 256)
        self.unblocked = threading.Event()

    def write_chunk(self, chunk):
        self.unblocked.wait()
        super().write_chunk(chunk)


def test_background_writer_counts_overflow_when_disk_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(background_writer, "MAX_QUEUED_BYTES", 110_000)
    queue_writer = background_writer.BackgroundWriter(blocked_writer := BlockedWriter(tmp_path))
    for seq in range(50):
        queue_writer.enqueue(EncodedEntry.from_entry(make_entry(seq, side=100)))
    assert queue_writer.unrecorded_count == 40
    assert queue_writer.problem.startswith("40 ")
    assert str(tmp_path) in queue_writer.problem
    blocked_writer.unblocked.set()
    wait_until(lambda: queue_writer.recorded_count == 10)
    queue_writer.enqueue(EncodedEntry.from_entry(make_entry(50)))
    queue_writer.close()
    assert (queue_writer.recorded_count, queue_writer.unrecorded_count) == (11, 40)
    assert read_seqs_and_warnings(tmp_path)[0] == [*range(10), 50]


def test_background_writer_close_times_out_when_disk_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(background_writer, "CLOSE_TIMEOUT_S", 0.01)
    queue_writer = background_writer.BackgroundWriter(blocked_writer := BlockedWriter(tmp_path))
    queue_writer.enqueue(EncodedEntry.from_entry(make_entry(0)))
    queue_writer.close()
    assert queue_writer.unrecorded_count == 1
    blocked_writer.unblocked.set()


def test_loss_alarm_clears_one_minute_after_last_loss(tmp_path, monkeypatch):
    def raise_disk_full(self, chunk):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(RotatingMcapWriter, "write_chunk", raise_disk_full)
    queue_writer = background_writer.BackgroundWriter(RotatingMcapWriter(tmp_path, 256))
    alarm = background_writer.LossAlarm(queue_writer)
    assert not alarm.is_raised(1)
    queue_writer.enqueue(EncodedEntry.from_entry(make_entry(0)))
    queue_writer.close()
    assert [alarm.is_raised(now) for now in (2, 61, 63)] == [True, True, False]
    assert "No space left" in queue_writer.problem


def make_decided_entry(seq, at_s, latency_s):
    return make_entry(seq, at_s=at_s, decisions=[DecisionMessage("late", latency_ms=latency_s * 1000)])


def test_iter_entries_sorts_by_arrival(tmp_path):
    write_recording(
        tmp_path,
        [make_decided_entry(seq, seq, 6 + write_index - seq) for write_index, seq in enumerate((3, 2, 0, 1, 5, 4))],
    )
    assert read_seqs_and_warnings(tmp_path)[0] == [*range(6)]


@pytest.mark.parametrize("step_s", [1.2, 3600])
def test_iter_entries_keeps_order_across_backward_clock_step(tmp_path, step_s):
    times = [seq / 10 - step_s * (seq // 20) for seq in range(60)]
    write_recording(tmp_path / "feed", [make_entry(seq, at_s=at_s) for seq, at_s in enumerate(times)], per_chunk=10)
    # Simulate a node that decides each pair of chips in reverse order.
    write_recording(
        tmp_path / "node",
        [make_decided_entry(seq ^ 1, times[seq ^ 1], 0.15 * (seq % 2)) for seq in range(60)],
        per_chunk=10,
    )
    assert read_seqs_and_warnings(tmp_path / "feed") == read_seqs_and_warnings(tmp_path / "node") == ([*range(60)], [])


def test_iter_entries_filters_by_sensor_and_time(tmp_path):
    names = ["bow", "stern-1", "stern-2"]
    files = write_recording(tmp_path, [make_entry(seq, names[seq % 3], side=100) for seq in range(12)], split_mb=0.04)
    assert read_seqs_and_warnings(tmp_path, EntrySelection(("bow",)))[0] == [0, 3, 6, 9]
    start_ns = parse_time_ns("4", files)
    end_ns = parse_time_ns("2030-05-17T14:00:08+02:00", files)
    assert read_seqs_and_warnings(tmp_path, EntrySelection(("stern*",), start_ns, end_ns)) == ([4, 5, 7], [])
    assert parse_time_ns("2030-05-17 12:00", files) == NOON_NS
    for text in ("noon", "nan", "inf"):
        with pytest.raises(ChipnodeError, match=repr(text)):
            parse_time_ns(text, files)


def test_iter_entries_uses_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(ordering, "SORT_BUFFER_BYTES", 1 << 20)
    files = write_recording(tmp_path, [make_entry(seq, side=128) for seq in range(2000)], per_chunk=20)
    tracemalloc.start()
    entry_count = sum(1 for _ in EntrySelection().iter_entries(files, print))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert entry_count == 2000
    assert peak_bytes < files[0].stat().st_size / 8


class FakeClockAndPublisher:
    """A fake of both the `time` module and the publisher, which records when each message is sent."""

    def __init__(self):
        self.now = 100.0
        self.sent_times = []

    def monotonic(self):
        return self.now

    def time_ns(self):
        return round(self.now * 1e9)

    def sleep(self, seconds):
        self.now += seconds

    def forward(self, message):
        self.sent_times.append((self.now - 100, message.time_ns))


@pytest.mark.parametrize("speed", [0.5, 1, 4, float("inf")])
def test_player_scales_timing_caps_pauses_and_keeps_capture_intervals(monkeypatch, speed):
    monkeypatch.setattr(playback, "time", clock := FakeClockAndPublisher())
    entries = [make_entry(seq, at_s=at_s, time_ns=5 + seq * 10**9) for seq, at_s in enumerate([0, 1, 3600, 3602])]
    player = playback.RecordingPlayer(clock, speed, max_pause_s=10)
    player.play_entries(entries)
    player.play_entries(entries[:1])
    times, timestamps = zip(*clock.sent_times, strict=True)
    assert times == pytest.approx([seconds / speed for seconds in (0, 1, 11, 13, 15)])
    # Each pass starts at the present, which is 100 s on the fake clock when the first one starts.
    assert timestamps == pytest.approx([(100 + offset_s) * 1e9 for offset_s in (0, 1, 2, 3, times[4])])


def extract_rows(entries, output_directory, labelled=()):
    extraction.extract_chips(sampling.DecisionFilter().filter_chips(entries), output_directory, labelled)
    with (output_directory / extraction.CHIP_LIST_NAME).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_extract_chips_is_lossless_for_every_dtype(tmp_path):
    noise = np.random.default_rng(0).bytes(5 * 4 * 8)
    chips = [np.frombuffer(noise, dtype, 5 * 4).reshape(5, 4) for dtype in DTYPES.values()]
    extract_rows([make_entry(0, pixels=chip) for chip in chips], tmp_path)
    for chip, listed_chip in zip(chips, datasets.list_chips(tmp_path / extraction.CHIP_LIST_NAME), strict=True):
        assert read_chip(listed_chip.path).dtype == chip.dtype
        np.testing.assert_array_equal(read_chip(listed_chip.path), chip)


def test_extract_chips_escapes_names_in_paths_and_cells(tmp_path):
    names = ["../../up", "=cmd|' /C calc'!A0", " @SUM(A1)", "-2+3", "\t=1", 'a,"b"\n=c', "nul\0", "é" * 256]
    decision_lists = [[DecisionMessage("recognized", name, name)] for name in names]
    entries = [
        make_entry(0, name, track=name, decisions=decisions)
        for name, decisions in zip(names, decision_lists, strict=True)
    ]
    rows = extract_rows(
        entries, output_directory := tmp_path / "a" / "out", [datasets.ListedChip(tmp_path / "old.png", "=old")]
    )
    assert len(rows) == len(names) + 1
    assert {path.parent for path in tmp_path.rglob("*.png")} == {output_directory}
    assert not any(cell.lstrip().startswith(tuple("=+-@")) for row in rows for cell in row.values())
    assert rows[1]["sensor"] == f"'{names[1]}"
    listed_chips = datasets.list_chips(output_directory / extraction.CHIP_LIST_NAME)[:-1]
    assert all(chip.path.is_file() and not chip.label for chip in listed_chips)
    assert len({chip.group for chip in listed_chips}) == len(names)


def test_extract_chips_stores_box_and_meta_as_json(tmp_path):
    [row] = extract_rows([make_entry(0, box=[1, 2.5, 8, 8], meta={"note": "é\n", "raw": b"\xff", 7: None})], tmp_path)
    assert json.loads(row["box"]) == [1, 2.5, 8, 8]
    assert json.loads(row["meta"]) == {"note": "é\n", "raw": "/w==", "7": None}
    assert len(datasets.list_chips(tmp_path / extraction.CHIP_LIST_NAME)) == 1


@pytest.mark.parametrize(
    ("limit", "expected_seqs"),
    [
        (2, [0, 102]),
        (4, [0, 100, 102, 110]),
        (14, [0, 25, 50, 75, 100, 101, 102, 104, 106, 108, 110, 111, 112, 113]),
        (500, range(120)),
    ],
)
def test_sample_evenly_spreads_limit_across_and_within_tracks(limit, expected_seqs):
    tracks = ["long"] * 100 + ["short"] * 2 + [7] * 8 + [None] * 10
    chips = list(
        sampling.DecisionFilter().filter_chips(make_entry(seq, track=track) for seq, track in enumerate(tracks))
    )
    assert [chip.message.seq for chip in sampling.sample_evenly(chips, chips, limit)] == list(expected_seqs)


def test_read_entry_at_returns_entry_by_position(tmp_path):
    [path] = write_recording(tmp_path, [make_entry(seq, f"sensor {seq % 2}") for seq in range(7)], per_chunk=3)
    positions = [position for position, _ in reader.read_entries_with_positions(path, len)]
    assert [reader.read_entry_at(path, position).seq for position in positions] == [*range(7)]
    path.write_bytes(path.read_bytes()[: positions[-1].offset])
    with pytest.raises(ChipnodeError, match=re.escape(str(path))):
        reader.read_entry_at(path, positions[-1])
