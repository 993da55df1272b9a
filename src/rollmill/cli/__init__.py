"""The `rollmill` command."""
