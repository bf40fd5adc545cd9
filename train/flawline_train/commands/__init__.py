"""Subcommands of the `flawline` program, registered in pyproject.toml."""
