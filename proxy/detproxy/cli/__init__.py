"""The `detproxy` command, one file for each subcommand."""
