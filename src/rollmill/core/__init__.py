"""Configuration, records and ids: the vocabulary of every other layer."""
