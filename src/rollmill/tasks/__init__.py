"""Users' files as tasks, with their schema text."""
