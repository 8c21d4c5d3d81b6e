"""The wire format: message types, topics, decoding and validation. docs/reference/wire.md is its specification."""
