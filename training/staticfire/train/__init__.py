"""This package prepares a run, dry-runs it, and trains it under its time and cost limits."""
