"""MCAP recordings: writing, reading, replay and extraction. See docs/how-to/record-and-replay.md."""
