"""Rows that hold conversations, of which a model learns the answers."""
