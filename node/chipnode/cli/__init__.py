"""The command-line interface: commands, shared options, config files and output formatting."""
