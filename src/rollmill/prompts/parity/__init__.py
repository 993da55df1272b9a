"""Checks that independent programs turn a conversation into the same tokens."""
