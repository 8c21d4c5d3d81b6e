"""An index of a recording's cards, in a temporary SQLite file to bound memory. Pixels stay in the recording."""

import json
import math
import sqlite3
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import get_args

from msgspec import Struct, msgpack

from chipnode.recording.entry import RecordedChip
from chipnode.recording.extraction import format_arrival_time
from chipnode.recording.mcap_scanner import RecordPosition
from chipnode.recording.reader import WarningCallback, read_entries_with_positions, read_entry_at
from chipnode.recording.track_results import TrackResultBuilder
from chipnode.utils.errors import ChipnodeError
from chipnode.utils.progress import iter_with_progress
from chipnode.web.review.cards import Card, CardBuilder, CardOutcome, ChipLocation, compute_chip_id
from chipnode.web.review.catalog import RecordingCatalog

PAGE_SIZE = 20
"""The maximum number of cards per response."""

_OUTCOME_RANKS = {outcome: rank for rank, outcome in enumerate(get_args(CardOutcome))}
_SCHEMA = """
    CREATE TABLE cards (
        rank, first_ns, key UNIQUE, last_ns, sensors, card, PRIMARY KEY (rank, first_ns, key)
    ) WITHOUT ROWID
"""
# The WHERE clause for a `CardFilter`. `:excluded_keys` is a JSON list of card keys.
_FILTER_SQL = """
    (:rank IS NULL OR rank = :rank) AND last_ns >= :start_ns AND first_ns < :end_ns
    AND (:sensor IS NULL OR :sensor IN (SELECT value FROM json_each(sensors)))
    AND key NOT IN (SELECT value FROM json_each(:excluded_keys))
"""


class CardFilter(Struct):
    """A filter on cards. A card matches if its time range overlaps [`start_ms`, `end_ms`), in Unix milliseconds."""

    sensor: str | None = None
    outcome: CardOutcome | None = None
    start_ms: float = 0
    end_ms: float = math.inf


class CardIndex:
    """An index of a recording's cards, built in one pass, with random access to their chips.

    Args:
        files: The recording's MCAP files, in order.
        on_warning: Called with a message about any data that is skipped.
        saved_keys: The card key of each saved chip, by chip id. A card that contains such a chip takes that key, so
            it keeps its label after the recorder has deleted the file with its first chips.
        default_modalities: The values of `--modality`.

    Raises:
        ChipnodeError: The temporary database cannot be written.
    """

    def __init__(
        self,
        files: Sequence[Path],
        on_warning: WarningCallback,
        saved_keys: Mapping[str, str] = {},
        default_modalities: Sequence[str] = (),
    ) -> None:
        self.catalog = RecordingCatalog(default_modalities)
        self._saved_keys = saved_keys
        self._saved_key_by_card: dict[str, str] = {}
        self._files = files
        self._database = sqlite3.connect("")
        rows = (
            (
                _OUTCOME_RANKS[card.outcome],
                card.first_ns,
                card.key,
                card.last_ns,
                json.dumps(card.sensors),
                msgpack.encode(card),
            )
            for card in self._build_cards(on_warning)
        )
        try:
            self._database.execute(_SCHEMA)
            self.card_count = self._database.executemany(
                "INSERT OR IGNORE INTO cards VALUES (?,?,?,?,?,?)", rows
            ).rowcount
            labelled_keys = {*saved_keys.values()}
            self._database.executemany(
                "UPDATE OR IGNORE cards SET key = ? WHERE key = ?",
                [(saved_key, key) for key, saved_key in self._saved_key_by_card.items() if key not in labelled_keys],
            )
        except sqlite3.OperationalError as error:
            self.close()
            raise ChipnodeError(
                f"cannot index the recording: {error}; set TMPDIR to a directory with free space"
            ) from None

    def close(self) -> None:
        """Close the temporary database, which deletes it."""
        self._database.close()

    def count_cards(self, card_filter: CardFilter, excluded_keys: Collection[str]) -> int:
        """Return the number of cards that match `card_filter` and whose keys are not in `excluded_keys`."""
        query = f"SELECT count(*) FROM cards WHERE {_FILTER_SQL}"
        return int(self._database.execute(query, _build_sql_parameters(card_filter, excluded_keys)).fetchone()[0])

    def count_keys(self, keys: Collection[str]) -> int:
        """Return the number of `keys` that belong to a card of this recording."""
        query = "SELECT count(*) FROM cards WHERE key IN (SELECT value FROM json_each(?))"
        return int(self._database.execute(query, (json.dumps(list(keys)),)).fetchone()[0])

    def get_page(self, card_filter: CardFilter, excluded_keys: Collection[str], after_key: str | None) -> list[Card]:
        """Return the next `PAGE_SIZE` cards at most, sorted by outcome (unrecognized first) and then by time.

        Args:
            card_filter: The filter that the cards must match.
            excluded_keys: The keys of cards to omit.
            after_key: The key of the previous page's last card, or `None` for the first page.
        """
        order_sql = "rank, first_ns, key"
        cursor_sql = f"({order_sql}) > (SELECT {order_sql} FROM cards WHERE key = :after)" if after_key else "1"
        query = (
            f"SELECT key, card FROM cards WHERE {cursor_sql} AND {_FILTER_SQL} ORDER BY {order_sql} LIMIT {PAGE_SIZE}"
        )
        rows = self._database.execute(query, _build_sql_parameters(card_filter, excluded_keys) | {"after": after_key})
        return [self._decode_card(*row) for row in rows]

    def get_card(self, key: str) -> Card:
        """Return the card with this `key`.

        Raises:
            ChipnodeError: No card has that key.
        """
        if not (row := self._database.execute("SELECT card FROM cards WHERE key = ?", (key,)).fetchone()):
            raise ChipnodeError(f"the recording has no card with key {key!r}; reload the page")
        return self._decode_card(key, row[0])

    def is_available(self, location: ChipLocation) -> bool:
        """Return whether the file of the chip at `location` still exists. A recorder deletes its oldest files."""
        return self._files[location.file_index].exists()

    def read_chip(self, location: ChipLocation) -> RecordedChip:
        """Read the chip at `location` from the recording."""
        return read_entry_at(
            self._files[location.file_index], RecordPosition(location.offset, location.record_index)
        ).get_chip(location.row_index)

    def _decode_card(self, key: str, encoded_card: bytes) -> Card:
        card = msgpack.decode(encoded_card, type=Card)
        card.key = key
        card.modality = card.modality or self.catalog.modalities.resolve_sensor(card.sensors[0])
        return card

    def _build_cards(self, on_warning: WarningCallback) -> Iterator[Card]:
        builder = CardBuilder()
        result_builder = TrackResultBuilder()
        for file_index, path in enumerate(iter_with_progress(self._files, "Reading the recording")):
            for position, entry in read_entries_with_positions(path, on_warning):
                if entry.data is None:
                    continue
                chips = [*entry.iter_chips()]
                time = format_arrival_time(entry.arrival_ns) if self._saved_keys else ""
                for row_index, (chip, result) in enumerate(zip(chips, result_builder.add_chips(chips), strict=True)):
                    location = ChipLocation(file_index, *position, row_index)
                    key = builder.add_chip(chip, location, self.catalog.add_chip(chip), result)
                    if (
                        key
                        and time
                        and (saved_key := self._saved_keys.get(compute_chip_id(entry.sensor, chip.message.seq, time)))
                    ):
                        self._saved_key_by_card.setdefault(key, saved_key)
                yield from builder.drain_closed_cards()
        yield from builder.finish()
        if builder.unusable_count:
            on_warning(f"skipping {builder.unusable_count} chips that are blank or not finite")


def _build_sql_parameters(card_filter: CardFilter, excluded_keys: Collection[str]) -> dict[str, object]:
    return {
        "rank": _OUTCOME_RANKS.get(card_filter.outcome),
        "sensor": card_filter.sensor,
        "start_ns": card_filter.start_ms * 1e6,
        "end_ns": card_filter.end_ms * 1e6,
        "excluded_keys": json.dumps(list(excluded_keys)),
    }
