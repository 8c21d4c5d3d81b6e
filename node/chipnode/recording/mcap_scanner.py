"""A constant-memory scanner for the records of an MCAP file, which may be truncated or corrupt.

The mcap library's readers start from the footer, or stop at the first corrupt byte. This scanner searches for each
chunk header and validates the chunk's CRC, so corruption loses only the affected chunk. The library's parse errors have
no common base class, so any exception from it is treated as corruption.
"""

import contextlib
import io
import re
import struct
from collections.abc import Generator, Iterator
from typing import NamedTuple

from mcap.data_stream import ReadDataStream
from mcap.opcode import Opcode
from mcap.reader import SeekingReader
from mcap.records import Channel, Chunk, McapRecord, Message, Statistics
from mcap.stream_reader import breakup_chunk
from mcap.writer import MCAP0_MAGIC

MAX_RECORD_BYTES = 256 << 20

_CHUNK_HEADER = re.compile(
    rb"\x06(.{4}\0{4}).{16}(.{4}\0{4}).{4}(?:\0{4}|\x03\0{3}lz4|\x04\0{3}zstd)(.{4}\0{4})", re.DOTALL
)
"""Opcode, record length, start and end times, uncompressed size, CRC, compression, and data length."""
_RECORD_PREFIX = struct.Struct("<BQ")
"""The opcode and the length with which every record starts."""
_SEARCH_BYTES = 1 << 16
_OVERLAP_BYTES = 64
_UNCHUNKED_OPCODES = {*Opcode} - {Opcode.CHUNK, Opcode.DATA_END}


class RecordPosition(NamedTuple):
    """The position of a record in its MCAP file, for random access."""

    offset: int
    """The byte offset of the record's chunk, or of the record itself if it is in none."""
    record_index: int
    """The record's index within its chunk."""


def read_statistics(file: io.BufferedReader) -> Statistics | None:
    """Return the statistics record from the summary of `file`, or `None` if it is absent or unreadable."""
    with contextlib.suppress(Exception):
        summary = SeekingReader(file, record_size_limit=MAX_RECORD_BYTES).get_summary()
        return summary.statistics if summary else None
    return None


def is_finalized(file: io.BufferedReader) -> bool:
    """Return whether `file` ends with the MCAP magic. Every finished file does, even one without a summary."""
    file_bytes = file.seek(0, io.SEEK_END)
    file.seek(max(file_bytes - len(MCAP0_MAGIC), len(MCAP0_MAGIC)))
    return file.read() == MCAP0_MAGIC


def find_last_data_offset(file: io.BufferedReader) -> int:
    """Return the byte offset of the last chunk or message that `file` starts, even if truncated; 0 if it has none."""
    position = len(MCAP0_MAGIC)
    last_offset = 0
    file_bytes = file.seek(0, io.SEEK_END)
    while position < file_bytes:
        file.seek(position)
        opcode, length = _RECORD_PREFIX.unpack(file.read(_RECORD_PREFIX.size).ljust(_RECORD_PREFIX.size, b"\0"))
        if opcode in (Opcode.CHUNK, Opcode.MESSAGE):
            last_offset = position
        elif opcode not in _UNCHUNKED_OPCODES:
            break
        position += _RECORD_PREFIX.size + length
    return last_offset


def iter_records(
    file: io.BufferedReader, position: int = len(MCAP0_MAGIC)
) -> Iterator[tuple[RecordPosition, McapRecord]]:
    """Yield the records of every intact chunk, and the channels and messages outside chunks.

    Args:
        file: The MCAP file, which must be seekable.
        position: The byte offset at which to start scanning.

    Yields:
        Each record's position, and the record.
    """
    position = yield from _iter_unchunked_records(file, position)
    while (start_offset := _find_chunk(file, position)) is not None:
        file.seek(start_offset + _RECORD_PREFIX.size)
        try:
            records = breakup_chunk(Chunk.read(ReadDataStream(file)), validate_crc=True)
        except Exception:
            position = start_offset + 1
            continue
        end_offset = file.tell()
        for record_index, record in enumerate(records):
            yield RecordPosition(start_offset, record_index), record
        position = yield from _iter_unchunked_records(file, end_offset)


def _iter_unchunked_records(
    file: io.BufferedReader, position: int
) -> Generator[tuple[RecordPosition, McapRecord], None, int]:
    """Yield the unchunked channels and messages before the next chunk or corrupt byte. Other tools may write no chunks.

    Returns:
        The offset after the last yielded record. The length of a skipped record may be corrupt, so it is not trusted.
    """
    trusted_offset = position
    while True:
        file.seek(position)
        try:
            opcode, length = _RECORD_PREFIX.unpack(file.read(_RECORD_PREFIX.size))
            if opcode not in _UNCHUNKED_OPCODES or length > MAX_RECORD_BYTES:
                return trusted_offset
            record = _read_unchunked_record(file, opcode, length)
        except Exception:
            return trusted_offset
        start_offset = position
        position += _RECORD_PREFIX.size + length
        if record:
            trusted_offset = position
            yield RecordPosition(start_offset, 0), record


def _read_unchunked_record(file: io.BufferedReader, opcode: int, length: int) -> McapRecord | None:
    if opcode not in (Opcode.CHANNEL, Opcode.MESSAGE):
        return None
    if len(content := file.read(length)) < length:
        raise EOFError
    stream = ReadDataStream(io.BytesIO(content))
    record: McapRecord = Channel.read(stream) if opcode == Opcode.CHANNEL else Message.read(stream, length)
    return record


def _find_chunk(file: io.BufferedReader, position: int) -> int | None:
    """Return the offset of the next chunk header with consistent lengths from `position` on, or `None`."""
    while True:
        file.seek(position)
        block = file.read(_SEARCH_BYTES)
        offset = 0
        while header := _CHUNK_HEADER.search(block, offset):
            record_length, uncompressed_size, data_length = (
                int.from_bytes(field, "little") for field in header.groups()
            )
            if (
                record_length == len(header[0]) - _RECORD_PREFIX.size + data_length
                and max(uncompressed_size, data_length) <= MAX_RECORD_BYTES
            ):
                return position + header.start()
            offset = header.start() + 1
        if len(block) < _SEARCH_BYTES:
            return None
        position += _SEARCH_BYTES - _OVERLAP_BYTES
