"""One module a command. Each imports its layer only when run, so that `--help` answers at once."""
