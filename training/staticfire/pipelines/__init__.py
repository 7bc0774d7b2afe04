"""Pipelines: several stages from one file, under one budget. docs/pipelines.md describes them."""
