"""Text-to-SQL on read-only SQLite."""
