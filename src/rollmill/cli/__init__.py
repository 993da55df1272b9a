"""The `rollmill` command. Each command imports its layer only when run, so that `--help` answers at once."""
