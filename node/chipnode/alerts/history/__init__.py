"""The history of events: a database, bounded in bytes, that `alerts` writes and any number of consoles read."""
