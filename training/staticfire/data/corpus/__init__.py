"""Prepared data: token shards, the held-out split, and the rows that a step reads."""
