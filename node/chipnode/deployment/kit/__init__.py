"""The kit: an archive that installs a node on an offline host."""
