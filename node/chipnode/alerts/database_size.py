"""The size of an SQLite database, which the journal and the history both limit."""

import sqlite3


def measure_used_bytes(database: sqlite3.Connection) -> int:
    """Return the size of the pages in use. SQLite reuses free pages before it extends the file."""
    page_count, free_count, page_size = (
        int(database.execute(f"PRAGMA {name}").fetchone()[0]) for name in ("page_count", "freelist_count", "page_size")
    )
    return (page_count - free_count) * page_size
