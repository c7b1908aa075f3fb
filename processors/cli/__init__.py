"""The `jev-dataset` command."""
