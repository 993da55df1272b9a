"""The text that describes a database to a model."""
