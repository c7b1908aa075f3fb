"""The `jev-dataset` command, one module a subcommand."""
