"""A small network that drafts tokens for a frozen model."""
